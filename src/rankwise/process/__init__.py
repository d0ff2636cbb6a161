"""The output and the threads of this process."""
