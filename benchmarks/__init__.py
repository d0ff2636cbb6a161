"""What `make bench` runs. Every figure is a ratio within one run."""
