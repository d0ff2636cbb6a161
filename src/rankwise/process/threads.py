"""Sharing this node's cores among its ranks."""

import os

import torch

from rankwise import world


def configure_threads(*, workers: int = 0) -> int:
    threads = max(1, (os.cpu_count() or 1) // world.local_size() - workers)
    torch.set_num_threads(threads)
    return threads
