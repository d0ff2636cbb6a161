"""The harness for tests on real processes."""
