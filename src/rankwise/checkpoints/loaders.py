"""How the loader of `checkpoints.loop` becomes part of the state, and gets its saved position."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any

from rankwise.allowed import allowed, way_out
from rankwise.checkpoints.capture import Position
from rankwise.data.loader import TrainLoader
from rankwise.data.seeded import keeping_streams
from rankwise.errors import RankwiseError


def adopt(
    loader: Any,
    roots: Mapping[str, ChainMap[str, Any]],
    position: Position,
    restore: Callable[[], object] | None,
    *,
    counts_epochs: bool,
) -> None:
    """`roots` are the state and `per_rank`. `restore` is None if the program has called it.

    A restore puts the loader's state in a dict. Asking torchdata's loader for its state, as a restore would, starts its
    workers before the loop can shield them from the signals.
    """
    if not (hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")):
        raise TypeError(
            f"loop needs a loader that can resume, but {type(loader).__name__} has no state_dict. Use rw.TrainLoader, "
            "or torchdata's StatefulDataLoader. A progress bar goes around the loop, and not around the loader."
        )
    is_ours = isinstance(loader, TrainLoader)
    listed = next(((root, name) for root in roots for name, each in roots[root].items() if each is loader), None)
    root, name = listed or position.loader or ("state" if is_ours else "per_rank", "loader")
    if restore:
        roots[root].setdefault(name, {})
        restore()
    if not listed:
        _add(loader, roots[root], name, is_resumed=position.step > 0)
    elif not is_ours and name not in roots[root].maps[0]:
        with keeping_streams():
            loader.load_state_dict(loader.state_dict())  # Its workers start again, inside the loop.
    if counts_epochs and position.step and not position.loader and not is_ours:
        raise RankwiseError("The restored step was not saved by loop, so its epoch is not known. Pass only steps=.")
    position.loader = root, name


def _add(loader: Any, root: ChainMap[str, Any], name: str, *, is_resumed: bool) -> None:
    if type(restored := root.maps[0].get(name)) is dict:
        if restored:
            loader.load_state_dict(restored)
    elif name in root:
        raise ValueError(f'The state has another loader as "{name}". Pass that one, or make a Checkpoints for each.')
    elif is_resumed and "incomplete-state" not in allowed():
        raise RankwiseError(
            "The restored step has no position for this loader, so the loop would start its data again. Pass the same "
            "loader as before, on as many ranks unless it is a TrainLoader.\n"
            + way_out("incomplete-state", "it should start afresh")
        )
    root[name] = loader
