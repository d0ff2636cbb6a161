"""The copies' settings for loader workers."""

import contextlib
import importlib
import multiprocessing
import os
import sys
import warnings
from typing import Any

from rankwise.process.threads import resize_pools


def setup_multi_processes(cfg: Any) -> None:
    """Set the start method and the numbers of threads for loader workers.

    With several workers, an unset OMP_NUM_THREADS becomes 1, and an unset MKL_NUM_THREADS follows it. This also
    applies to the libraries that are already loaded.

    Args:
        cfg: Its `get` may give `mp_start_method` ("fork"), `opencv_num_threads` (0) and `workers_per_gpu` (4).
    """
    if sys.platform != "win32":
        before, method = multiprocessing.get_start_method(allow_none=True), cfg.get("mp_start_method", "fork")
        multiprocessing.set_start_method(method, force=True)
        if before not in (None, method):
            warnings.warn(f"mp_start_method changes the start method from {before!r} to {method!r}.", stacklevel=2)
    with contextlib.suppress(ImportError):
        importlib.import_module("cv2").setNumThreads(cfg.get("opencv_num_threads", 0))
    workers = cfg.get("workers_per_gpu", 4)
    unset = [name for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS") if not os.environ.get(name)]
    if workers > 1 and unset:
        for name in unset:
            value = os.environ[name] = os.environ.get("OMP_NUM_THREADS") or "1"
            warnings.warn(
                f"Setting {name}={value}, as workers_per_gpu is {workers}. Set {name} yourself to choose.", stacklevel=2
            )
        resize_pools()
