"""Ranks that take turns, or stop together."""
