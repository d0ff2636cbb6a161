"""A warm interpreter that forks scripts, since importing torch costs seconds a process.

It must run no torch operation, whose threads would not survive a fork, and must not import rankwise.
"""

import ctypes
import gc
import importlib
import multiprocessing.process
import os
import signal
import sys
import tempfile
import types
from multiprocessing.connection import Connection

WARM = ("numpy", "torch", "cloudpickle", "psutil", "threadpoolctl", "tqdm")


def serve(connection):
    """Answer requests until pytest goes away. Only a forked child returns, with its script's `__main__`."""
    while True:
        try:
            request = connection.recv()
        except EOFError:
            os._exit(0)
        if isinstance(request, int):
            ended, status = os.waitpid(request, os.WNOHANG)
            connection.send(os.waitstatus_to_exitcode(status) if ended else None)
        elif os.fork() == 0:
            os.setsid()  # Before anyone learns the pid, so that its group can always be killed.
            connection.send(os.getpid())
            connection.close()
            return become(**request)


def become(argv, env, cwd, stdout, stderr):
    """Undo what this process would not have, had it been started as `python script.py`."""
    for descriptor, path in ((1, stdout), (2, stderr)):
        with open(path, "ab") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv, sys.orig_argv = argv, [sys.executable, *argv]
    sys.path[0] = os.path.dirname(argv[0])
    tempfile.tempdir = None
    multiprocessing.process.ORIGINAL_DIR = cwd
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    vars(sys.modules["torch"].cuda).pop("started_by", None)  # The simulated GPU would take this for a fork.
    # Python shuts down in full, but libtorch's static destructors are skipped: they cost more than most scripts.
    if hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    main.__file__, main.__builtins__ = argv[0], sys.modules["builtins"]
    return main


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits "ignore".
    for name in WARM:
        importlib.import_module(name)
    gc.freeze()  # Or each child's last collection copies every page.
    importlib.import_module("torch._dynamo")
    if "triton" not in sys.modules:  # It reports its frozen objects as leaks, at each exit.
        gc.freeze()
    main = serve(Connection(int(sys.argv[1])))
    # At the top level, so that the interpreter itself handles the exception, atexit and the exit code.
    try:
        with open(main.__file__, "rb") as script:
            code = compile(script.read(), main.__file__, "exec")
        exec(code, vars(main))
    except BaseException as error:
        error.__traceback__ = error.__traceback__.tb_next
        raise
