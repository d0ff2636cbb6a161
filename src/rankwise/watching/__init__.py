"""The monitor for scripts that never call `init`, as `rankwise watch` and `rankwise run` give it to them.

site/sitecustomize.py wraps torch's `init_process_group` in each Python, and adoption.py starts the monitor.
"""

import os

_SITE = os.path.join(os.path.dirname(__file__), "site")


def watch_children() -> None:
    """From now on, the programs that this process starts are watched."""
    earlier = os.environ.get("PYTHONPATH")
    if _SITE not in (earlier or "").split(os.pathsep):
        os.environ["PYTHONPATH"] = f"{_SITE}{os.pathsep}{earlier}" if earlier else _SITE
