"""Enough of PMI-1 to pass an address under MPICH or Flux, with no MPI library.

The launcher hands each rank a socket, PMI_FD. A request is one line of key=value pairs, and so is its reply.
"""

import array
import atexit
import contextlib
import functools
import os
import socket
import stat
import sys
import time

from rankwise.errors import LaunchError
from rankwise.timeouts import Deadline

_LONGEST_VALUE = 1000
_SECONDS_FOR_OUTPUT = 10


def is_available() -> bool:
    try:
        return stat.S_ISSOCK(os.fstat(int(os.environ["PMI_FD"])).st_mode)
    except (KeyError, ValueError, OSError):  # A wrapper may have closed it.
        return False


def job_name() -> str | None:
    """A name that the launcher gave this job alone."""
    return None if _mpi_has_started() else _session().name


def share(value: str | None, seconds: float) -> str:
    """The `value` of rank 0, the only rank to pass one. Every rank must call this."""
    if _mpi_has_started():  # The socket is the library's now, but then the library can do the job.
        buffer = bytearray((value or "").encode().ljust(_LONGEST_VALUE))
        sys.modules["mpi4py.MPI"].COMM_WORLD.Bcast(buffer)
        return buffer.decode().strip()
    return _session().share(value, seconds)


def end_job_at_exit(aborts: bool) -> None:
    """Hydra lets the other ranks run on after one has failed. By exit, this one has shown its error."""
    has_session = _session.cache_info().currsize > 0
    if (aborts or has_session) and is_available() and not _mpi_has_started():
        with contextlib.suppress(LaunchError):
            _session().aborts = aborts


def _mpi_has_started() -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and bool(mpi.Is_initialized())


class _Session:
    def __init__(self) -> None:
        self._socket = socket.socket(fileno=os.dup(int(os.environ["PMI_FD"])))
        self._pid = os.getpid()
        self._shared = 0
        self.aborts = False
        self._ask("init pmi_version=1 pmi_subversion=1")
        atexit.register(self._finalize)
        self.name = self._ask("get_my_kvsname")["kvsname"]

    def share(self, value: str | None, seconds: float) -> str:
        self._shared += 1  # A key can be put only once.
        key = f"kvsname={self.name} key=rankwise-{self._shared}"
        if value is not None:
            self._ask(f"put {key} value={value[:_LONGEST_VALUE]}")
        self._ask("barrier_in", seconds)
        return self._ask(f"get {key}")["value"]

    def _ask(self, command: str, seconds: float = 30) -> dict[str, str]:
        line = b""
        try:
            self._socket.settimeout(max(seconds, 0.1))
            self._socket.sendall(f"cmd={command}\n".encode())
            while not line.endswith(b"\n") and (more := self._socket.recv(4096)):
                line += more
        except TimeoutError:
            raise LaunchError(
                f"Not every rank called rankwise.init() within {seconds:.0f} s; mpiexec does not tell which. "
                "With MASTER_ADDR set, rankwise can name them."
            ) from None
        except OSError as error:
            line = str(error).encode()
        finally:
            self._socket.setblocking(True)  # The flag is shared with an MPI library that starts later.
        reply = dict(pair.partition("=")[::2] for pair in line.decode().split())
        if "cmd" not in reply or reply.get("rc", "0") != "0":
            raise LaunchError(
                f"The launcher refused PMI's {command.split()[0]!r}: {line.decode().strip()!r}. "
                "Set MASTER_ADDR=<rank 0's host> for every rank, which needs no PMI."
            )
        return reply

    def _finalize(self) -> None:
        # Only at exit, since MPI_Init fails after it. If it is left out, Hydra kills the other ranks silently.
        if os.getpid() == self._pid and not _mpi_has_started():
            if self.aborts:
                _wait_until_error_is_read()
            with contextlib.suppress(LaunchError):
                self._ask("abort exitcode=1" if self.aborts else "finalize", 2)
        self._socket.close()


def _wait_until_error_is_read() -> None:
    """On an abort, Hydra drops the output that is still in its pipe."""
    import fcntl
    import termios

    deadline, unread = Deadline(_SECONDS_FOR_OUTPUT), array.array("i", [0])
    with contextlib.suppress(OSError):  # The program may have closed stderr.
        while stat.S_ISFIFO(os.fstat(2).st_mode) and deadline.left > 0:
            fcntl.ioctl(2, termios.FIONREAD, unread)
            if unread[0] == 0:
                return
            time.sleep(deadline.pause)


_session = functools.cache(_Session)
