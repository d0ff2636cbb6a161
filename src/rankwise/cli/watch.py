"""`rankwise watch`: this process becomes the command, so signals and the exit code need no passing on."""

import os
import signal
from collections.abc import Sequence

from rankwise.messages import notify, printable
from rankwise.watching import watch_children


def watch(command: Sequence[str]) -> int:
    """It returns only if the command cannot be started, with the code that a shell would give."""
    watch_children()
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores these, and the command would inherit that.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execvp(command[0], [*command])
    except OSError as error:
        advice = " Name its interpreter first, as in `rankwise watch python train.py`." * os.path.isfile(command[0])
        notify(f"{printable(command[0])} cannot be started: {error.strerror}.{advice}")
        return 127 if isinstance(error, FileNotFoundError) else 126
