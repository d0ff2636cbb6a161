"""Loops that all ranks leave together, though they have different numbers of items."""

import collections
import copy
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from rankwise.collectives import payloads
from rankwise.collectives.groups import Group, run
from rankwise.collectives.objects import send_from
from rankwise.comm.call import Call

Item = TypeVar("Item")

_NOTHING: Any = object()


def until_shortest(iterable: Iterable[Item], *, group: Group | None = None) -> Iterator[Item]:
    """Yield this rank's items while every rank has one. Every rank must run the loop.

    It is one small collective an item. When a rank runs out, the others drop the item that they have just taken.

    >>> for batch in until_shortest(loader):
    ...     train(batch)
    """
    items = iter(iterable)
    for number in itertools.count():
        item = next(items, _NOTHING)
        if _vote(f"until_shortest (item {number})", group, item is not _NOTHING)[1]:
            return
        yield item


def until_longest(iterable: Iterable[Item], *, group: Group | None = None) -> Iterator[tuple[Item, bool]]:
    """Yield `(item, is_real)` while any rank has an item. Every rank must run the loop.

    A rank that has run out repeats its last item, with `is_real` false. One that never had any gets another rank's
    first, which must then be picklable. It is one small collective an item.

    >>> for batch, is_real in until_longest(loader):
    ...     output = sharded_model(batch)  # every rank takes part
    ...     if is_real:
    ...         outputs.append(output)
    """
    items = itertools.chain(iterable, itertools.repeat(_NOTHING))
    spare = _NOTHING
    for number, item in enumerate(items):
        name, is_real = f"until_longest (item {number})", item is not _NOTHING
        lender, is_lacking = _vote(name, group, is_real)
        if lender is None:
            return
        if is_real:
            spare = _copy_containers(item)
        if number == 0 and is_lacking:
            lent = run(name, group, functools.partial(send_from, source=lender, value=item))
            if lent and not is_real:
                spare = payloads.unpack(lent)
        yield (item if is_real else _copy_containers(spare)), is_real


def _vote(name: str, group: Group | None, has_item: bool) -> tuple[int | None, bool]:
    """The first rank that has an item, and whether any has none.

    `name` holds the item's number, so a rank that has left the loop early cannot pair a later loop with this one.
    """

    def merge(earlier: tuple[int | None, bool], later: tuple[int | None, bool]) -> tuple[int | None, bool]:
        return later[0] if earlier[0] is None else earlier[0], earlier[1] or later[1]

    def exchange(call: Call) -> tuple[int | None, bool]:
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
