"""A simulated GPU: it fills the empty `cuda` slot of a CPU build of torch, and adds a backend called nccl.

Tensors are really on `cuda:N`, mixing devices raises, backward runs on a thread of its own, and calls return before
they are done. All streams are one. Nothing that runs here has run on a GPU.

    SIMULATED_GPU_COUNT   how many devices there are (1)
    SIMULATED_GPU_FAULT   link      collectives that are launched while it is set never end
                          memory    nccl cannot allocate its buffers
                          destroy   destroying a group never ends
                          driver    the devices are counted, but CUDA cannot start
                          mig       one device more is counted than CUDA has
                          pin       host memory cannot be pinned
                          uuid      all devices report one UUID, as some AMD cards do
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

HERE = Path(__file__).parent
BUILDS = HERE.parents[2] / "build" / "simulated_gpu"
COMPILER = os.environ.get("CXX", "g++")


def why_unavailable():
    if torch.backends.cuda.is_built():
        return "the simulated GPU needs a CPU build of torch"
    if not torch.__version__.startswith("2.13.") or sys.platform != "linux":
        return "the simulated GPU is written for torch 2.13 on Linux"
    if not shutil.which(COMPILER) or not Path(sysconfig.get_path("include"), "Python.h").exists():
        return f"the simulated GPU needs {COMPILER} and Python's headers"
    return None


def environment(folder):
    """The variables that give a Python the simulated GPU. Its nccl keeps messages in `folder`."""
    return {"PYTHONPATH": f"{HERE / 'site'}:{build()}", "SIMULATED_GPU_FOLDER": str(folder)}


def build():
    """The folder with the library. Compiling takes half a minute, so it is kept for as long as its inputs stay."""
    root = Path(torch.__file__).parent
    command = [COMPILER, "-std=c++20", "-shared", "-fPIC", "-w", "-DUSE_DISTRIBUTED", str(HERE / "module.cpp")]
    command += [f"-I{root}/include", f"-I{sysconfig.get_path('include')}", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
    command += ["-ltorch_python", "-ltorch_cpu", "-lc10"]
    inputs = [*command, *(path.read_text() for path in sorted([*HERE.glob("*.h"), *HERE.glob("*.cpp")]))]
    folder = BUILDS / hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Against the other workers of the test run.
        if not (folder / "_simulated_gpu.so").exists():
            subprocess.run([*command, "-o", folder / "draft"], check=True)
            (folder / "draft").rename(folder / "_simulated_gpu.so")
    return folder
