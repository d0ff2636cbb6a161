"""Run inside a rank, before `init`: beside its stderr, it records whom its reports and its last error blame."""

import json
import logging
import os
import sys

FILE = os.readlink("/proc/self/fd/2") + ".blame"


def note(kind, ranks):
    with open(FILE, "a") as file:
        file.write(json.dumps([kind, ranks]) + "\n")


def on_report(record):
    if record.ranks:
        note("report", record.ranks)
    return True


def on_error(kind, error, trace, earlier=sys.excepthook):
    if kind.__name__ == "PeerError" and not error.cause.is_guess:
        note("error", error.ranks)
    earlier(kind, error, trace)


logging.getLogger("rankwise").addFilter(on_report)
sys.excepthook = on_error
