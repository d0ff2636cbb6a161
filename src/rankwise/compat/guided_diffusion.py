"""Drop-ins for the `dist_util.py` of guided-diffusion and consistency_models. They need no mpi4py."""

import importlib
import io
import os
from typing import Any

import torch

from rankwise.compat import _join, is_dist_avail_and_initialized
from rankwise.compat._collectives import sync_params
from rankwise.compat._queries import dev

__all__ = ["dev", "load_state_dict", "setup_dist", "sync_params"]


def setup_dist() -> None:
    """Join the job, or make a group of one, and select the device. Every rank must call this.

    If a default group exists already, it does nothing.
    """
    if not is_dist_avail_and_initialized():
        _join.join_with_group()


def load_state_dict(path: str | os.PathLike[str], **kwargs: Any) -> Any:
    """`torch.load` of a file, or with blobfile of a URL. Each rank that calls it reads the file itself."""
    if "://" not in os.fspath(path):
        return torch.load(path, **kwargs)
    with importlib.import_module("blobfile").BlobFile(path, "rb") as file:
        return torch.load(io.BytesIO(file.read()), **kwargs)
