"""Python runs this at its start if the folder is on PYTHONPATH. It waits for the program to import torch.

That Python may be 3.6, or may lack rankwise. So this imports next to nothing, and whatever fails leaves the job alone.
"""

import os
import sys

TYPE_CHECKING = False  # Importing typing takes milliseconds.
if TYPE_CHECKING:
    from typing import Any


class Finder:
    """torch has no hook for a new group. Wrapping the function where it is defined covers all who import it later."""

    is_asking = False  # The other finders may include one from another installation of rankwise.

    @classmethod
    def find_spec(cls, name: str, path: "Any", target: "Any" = None) -> "Any":
        if name != "torch.distributed.distributed_c10d" or cls.is_asking:
            return None
        cls.is_asking = True
        try:
            found = (each.find_spec(name, path, target) for each in sys.meta_path if hasattr(each, "find_spec"))
            spec: Any = next(filter(None, found), None)
        finally:
            cls.is_asking = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_wrap(module: "Any") -> None:
                execute(module)
                if module.__name__ == name and not hasattr(module.init_process_group, "is_watched"):
                    wrap(module)

            spec.loader.exec_module = execute_and_wrap
        return spec


def wrap(c10d: "Any") -> None:
    import contextlib
    import functools

    make_group, destroy_group = c10d.init_process_group, c10d.destroy_process_group

    @functools.wraps(make_group)
    def init_process_group(*args: "Any", **kwargs: "Any") -> "Any":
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
    def destroy_process_group(group: "Any" = None, *args: "Any", **kwargs: "Any") -> "Any":
        adoption = sys.modules.get("rankwise.watching.adoption")
        if adoption is None or group not in (None, c10d.group.WORLD):
            return destroy_group(group, *args, **kwargs)
        with adoption.ending():
            return destroy_group(group, *args, **kwargs)

    vars(init_process_group)["is_watched"] = True
    c10d.init_process_group, c10d.destroy_process_group = init_process_group, destroy_process_group


def tell_of_exceptions() -> None:
    """`rankwise run --restarts` wants the exception at once. A script may replace the hook, so the exit tells too."""
    import atexit

    def tell() -> None:
        try:
            if hasattr(sys, "last_value"):
                from rankwise.watching.uncaught import tell_launcher

                tell_launcher()
        except Exception:
            pass

    def show_and_tell(*error: "Any", show: "Any" = sys.excepthook) -> None:
        show(*error)
        tell()

    sys.excepthook = show_and_tell
    atexit.register(tell)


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
if "RANKWISE_ATTEMPT_FOLDER" in os.environ:
    tell_of_exceptions()
