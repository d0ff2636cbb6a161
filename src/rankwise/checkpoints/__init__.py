"""Saving and restoring: one file, or a folder of steps in the format of torch.distributed.checkpoint."""
