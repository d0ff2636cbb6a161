"""The stack of a rank whose Python threads cannot run, because something holds the GIL.

The judge sends urgent data on the heartbeat's socket. The kernel raises SIGURG, which programs ignore by
default, and faulthandler, which needs no GIL, writes the stack back to that socket.
"""

import faulthandler
import os
import signal
import socket
import sys

_enabled = False


def enable(connection: socket.socket) -> None:
    """Does nothing if a socket is already chosen, or if the program uses SIGURG itself."""
    global _enabled
    if sys.platform == "linux" and not _enabled and signal.getsignal(signal.SIGURG) == signal.SIG_DFL:
        import fcntl

        fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
        faulthandler.register(signal.SIGURG, connection.fileno(), all_threads=False)
        _enabled = True


def disable() -> None:
    global _enabled
    if sys.platform == "linux" and _enabled:
        _enabled = False
        if signal.getsignal(signal.SIGURG) == signal.SIG_DFL:
            faulthandler.unregister(signal.SIGURG)
