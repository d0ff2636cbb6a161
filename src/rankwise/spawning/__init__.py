"""A function on N new ranks, from a script, a prompt or a notebook."""

from __future__ import annotations

import contextlib
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import IO, TYPE_CHECKING, Any, TypeVar

from rankwise.arguments import integer
from rankwise.errors import PeerError
from rankwise.spawning import supervisor, task
from rankwise.spawning.rank import exception_of

if TYPE_CHECKING:
    import torch

Result = TypeVar("Result")


def spawn(fn: Callable[..., Result], *args: Any, nprocs: int, device: torch.device | str | None = None) -> list[Result]:
    """Run `fn(*args)` on new processes that have joined one job. Call it from one process, which waits for them.

    Args:
        fn: It may be a closure, or be defined in a notebook.
        *args: Each rank gets a copy.
        nprocs: The number of ranks, all on this host.
        device: As in `init`.

    Returns:
        The results by rank, with their tensors on the CPU.

    Raises:
        PeerError: A rank failed. It has the first failure's traceback, and the rank's exception as its cause.
        TypeError: `fn` is not callable, it or an argument cannot be pickled, or `nprocs` is no integer.
        ValueError: `nprocs` is below 1.

    >>> spawn(lambda: all_reduce(rank()), nprocs=3)
    [3, 3, 3]
    """
    if not callable(fn):
        raise TypeError(f"spawn needs a function to run, not {fn!r}.")
    nprocs = integer(nprocs, "nprocs", least=1)
    with supervisor.new_job() as job, contextlib.ExitStack() as files:
        task.write(job.folder, fn, args, None if device is None else str(device))
        # In a notebook, what the ranks write to their own stdout would not reach the cell.
        replaced = [name for name in ("stdout", "stderr") if getattr(sys, name) is not getattr(sys, f"__{name}__")]
        outputs: dict[str, Any] = {name: files.enter_context((job.folder / name).open("ab")) for name in replaced}
        readers = {
            name: files.enter_context((job.folder / name).open(errors="replace", newline="")) for name in replaced
        }
        for rank in range(nprocs):
            job.add(
                subprocess.Popen(
                    [sys.executable, "-u", "-c", task.PROGRAM, str(job.folder), *map(str, sys.path)],
                    env=supervisor.environment(rank, nprocs),
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,
                    **outputs,
                )
            )
        failure = job.wait(meanwhile=lambda: _relay(readers))
        _relay(readers)
        if failure:
            message = f"rank {failure.rank} of {nprocs} failed.\n{failure.text}"
            raise PeerError(message, [failure.rank], recoverable=True) from exception_of(failure)
        return [task.read_result(job.folder / f"result-{rank}") for rank in range(nprocs)]


def _relay(readers: Mapping[str, IO[str]]) -> None:
    for name, reader in readers.items():
        if text := reader.read():
            print(text, end="", file=getattr(sys, name), flush=True)
