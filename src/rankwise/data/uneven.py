"""Loops that all ranks leave together, though they have different numbers of items."""

import collections
import copy
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from rankwise import world
from rankwise.collectives import payloads
from rankwise.collectives.dispatch import Group, run
from rankwise.collectives.objects import send_from
from rankwise.comm.communicator import Call
from rankwise.messages import notify

Item = TypeVar("Item")

_Vote = tuple[int | None, bool]
"""The first rank that has an item, and whether any has none. A header carries only plain tuples."""

_NOTHING: Any = object()


def until_shortest(iterable: Iterable[Item], *, group: Group | None = None) -> Iterator[Item]:
    """Loop while every rank has an item. Every rank must run the loop, and leave it at the same item.

    Each item costs one small collective. When a rank runs out, the others drop the item that they have just taken.

    Args:
        iterable: This rank's items.
        group: The ranks that loop together, if not the whole job.

    Yields:
        This rank's items, as many as the rank with the fewest has.

    Raises:
        MismatchError: If a rank has left the loop early, and makes another call.

    >>> for batch in until_shortest(loader):
    ...     train(batch)
    """
    items = iter(iterable)
    for number in itertools.count():
        item = next(items, _NOTHING)
        first_with_item, any_has_none = _vote(f"until_shortest (item {number})", group, item is not _NOTHING)
        if any_has_none:
            if number == 0 and first_with_item == world.rank(group):
                notify(
                    "until_shortest yields nothing, as a rank has no item. That is fine if the job has resumed at the "
                    "end of its data. Otherwise split the data into more parts."
                )
            return
        yield item


def until_longest(iterable: Iterable[Item], *, group: Group | None = None) -> Iterator[tuple[Item, bool]]:
    """Loop while any rank has an item. Every rank must run the loop, and leave it at the same item.

    Each item costs one small collective.

    Args:
        iterable: This rank's items. The first must be picklable if another rank has none.
        group: The ranks that loop together, if not the whole job.

    Yields:
        `(item, is_real)`. A rank that has run out repeats its last item, with `is_real` false. A rank that never had
        an item repeats the first item of another rank.

    Raises:
        MismatchError: If a rank has left the loop early, and makes another call.

    >>> for batch, is_real in until_longest(loader):
    ...     output = sharded_model(batch)  # every rank takes part
    ...     if is_real:
    ...         outputs.append(output)
    """
    items = itertools.chain(iterable, itertools.repeat(_NOTHING))
    spare = _NOTHING
    for number, item in enumerate(items):
        name, is_real = f"until_longest (item {number})", item is not _NOTHING
        source, any_has_none = _vote(name, group, is_real)
        if source is None:
            return
        if is_real:
            spare = _copy_containers(item)
        if number == 0 and any_has_none:
            payload = run(name, group, functools.partial(send_from, source=source, value=item))
            if payload and not is_real:
                spare = payloads.unpack(payload)
        yield (item if is_real else _copy_containers(spare)), is_real


def _vote(name: str, group: Group | None, has_item: bool) -> _Vote:
    """`name` holds the item's number, so a rank that has left the loop early cannot pair a later loop with this one."""

    def merge(earlier: _Vote, later: _Vote) -> _Vote:
        (first, earlier_has_none), (second, later_has_none) = earlier, later
        return second if first is None else first, earlier_has_none or later_has_none

    def exchange(call: Call) -> _Vote:
        return call.combine((call.rank if has_item else None, not has_item), merge)

    return run(name, group, exchange)


def _copy_containers(item: Any, levels: int = 2) -> Any:
    """Loops often take a batch apart, as in `batch.pop("labels")`."""
    if not levels or not isinstance(item, dict | collections.UserDict | list):
        return item
    copied = copy.copy(item)
    for key, part in [*enumerate(item)] if isinstance(item, list) else [*item.items()]:
        if (own := _copy_containers(part, levels - 1)) is not part:
            copied[key] = own
    return copied
