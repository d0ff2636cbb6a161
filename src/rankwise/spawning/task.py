"""Writing and reading the files through which `spawn` gives its ranks their task, and gets their results."""

import linecache
import pickle
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rankwise import world
from rankwise.messages import summarize
from rankwise.spawning import pickling, rank

# python -c PROGRAM FOLDER PATH...: rankwise itself may be found only on the caller's sys.path.
PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; import rankwise.spawning.task; rankwise.spawning.task.main()"


def write(folder: Path, fn: Callable[..., Any], args: tuple[Any, ...], device: str | None) -> None:
    # A notebook's cells are in no file, but a traceback should show their lines.
    cells = {name: entry for name, entry in [*linecache.cache.items()] if _is_in_no_file(entry)}
    with (folder / "task").open("wb") as file:
        pickle.dump((sys.argv, cells, device), file)
        try:
            pickling.send((fn, args), file)
        except OSError:
            raise
        except Exception as error:
            raise TypeError(f"The function or its arguments cannot be sent to the ranks: {summarize(error)}") from error


def main() -> None:
    folder = Path(sys.argv[1])
    with (folder / "task").open("rb") as file:
        sys.argv, cells, device = pickle.load(file)
        linecache.cache.update(cells)

        def work(result_file: Path) -> None:
            import torch

            from rankwise.process.threads import configure_threads

            configure_threads()
            fn, args = pickling.receive(file, world.device())
            module = SimpleNamespace(__name__="cloudpickle", Pickler=pickling.ReplyPickler)
            torch.save(fn(*args), result_file, pickle_module=module)

        sys.exit(rank.run(folder, device, work, _describe))


def read_result(file: Path) -> Any:
    import torch

    return torch.load(file, map_location="cpu", weights_only=False)


def _is_in_no_file(linecache_entry: tuple[Any, ...]) -> bool:
    match linecache_entry:
        case (_size, modified_at, _lines, _path):
            return modified_at is None
    return False


def _describe(error: BaseException) -> str:
    """The traceback, from the first frame that is not ours."""
    trace = error.__traceback__
    while trace and Path(trace.tb_frame.f_code.co_filename).parent == Path(__file__).parent:
        trace = trace.tb_next
    return "".join(traceback.format_exception(type(error), error, trace)).rstrip()
