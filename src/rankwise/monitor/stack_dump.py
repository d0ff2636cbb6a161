"""The stack of a rank whose Python threads cannot run, because something holds the GIL.

The coordinator sends urgent data on the heartbeat's socket. The kernel raises SIGURG, which programs ignore by
default, and faulthandler, which needs no GIL, writes the stack back to that socket.
"""

import faulthandler
import os
import signal
import socket
import sys

_connection: socket.socket | None = None


def enable(connection: socket.socket) -> None:
    """Does nothing if a socket is already chosen, or if the program uses SIGURG itself."""
    global _connection
    if sys.platform == "linux" and _connection is None and signal.getsignal(signal.SIGURG) == signal.SIG_DFL:
        import fcntl

        fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
        faulthandler.register(signal.SIGURG, connection.fileno(), all_threads=False)
        _connection = connection


def disable(connection: socket.socket) -> None:
    """For a socket that closes, or a later dump would go to whichever file gets its number."""
    global _connection
    if sys.platform == "linux" and connection is _connection:
        _connection = None
        if signal.getsignal(signal.SIGURG) == signal.SIG_DFL:
            faulthandler.unregister(signal.SIGURG)
