"""Python runs this at its start if the folder is on PYTHONPATH. It waits for the program to import torch.

That Python may be old, or may lack rankwise. So this imports next to nothing, and whatever fails leaves the job alone.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # Importing typing takes milliseconds.
if TYPE_CHECKING:
    from typing import Any


class Finder:
    """torch has no hook for a new group. Wrapping the function where it is defined covers all who import it later."""

    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> Any:
        if name != "torch.distributed.distributed_c10d":
            return None
        others = (each for each in sys.meta_path if each is not cls and hasattr(each, "find_spec"))
        spec: Any = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_wrap(module: Any) -> None:
                execute(module)
                if module.__name__ == name:  # A loader may serve many modules.
                    wrap(module)

            spec.loader.exec_module = execute_and_wrap
        return spec


def wrap(c10d: Any) -> None:
    import contextlib
    import functools

    make_group, destroy_group = c10d.init_process_group, c10d.destroy_process_group

    @functools.wraps(make_group)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        result = make_group(*args, **kwargs)
        try:
            from rankwise.watching.adoption import adopt

            adopt()
        except Exception as error:
            if c10d.get_rank() == 0:
                with contextlib.suppress(Exception):  # stderr may be closed.
                    sys.stderr.write(f"rankwise: {sys.executable} cannot watch this job ({error}). The job goes on.\n")
        return result

    @functools.wraps(destroy_group)
    def destroy_process_group(group: Any = None, *args: Any, **kwargs: Any) -> Any:
        adoption = sys.modules.get("rankwise.watching.adoption")
        ends_job = adoption is not None and (group is None or group is c10d.group.WORLD)
        with adoption.ending() if adoption and ends_job else contextlib.nullcontext():
            return destroy_group(group, *args, **kwargs)

    c10d.init_process_group, c10d.destroy_process_group = init_process_group, destroy_process_group


def run_the_next() -> None:
    """This file hides the sitecustomize that Python would have run."""
    sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]
    own = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", own)


sys.meta_path.insert(0, Finder)  # type: ignore[arg-type,unused-ignore]
run_the_next()
