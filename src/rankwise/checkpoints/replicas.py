"""Proving that the ranks hold the same where they should, and dividing the writing of it among them."""

import heapq
import marshal
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rankwise.checkpoints.capture import Capture, as_own_buffer
from rankwise.checkpoints.dcp import Chunk, Item
from rankwise.checkpoints.trees import Leaf
from rankwise.collectives.checksums import checksums
from rankwise.collectives.fingerprints import fingerprints
from rankwise.collectives.structure import name_path
from rankwise.comm.call import Call
from rankwise.comm.headers import DisagreementError, short_hash


class Digests(NamedTuple):
    """Short texts, by the name that a message would show."""

    everywhere: Mapping[str, str]
    """Of what every rank must have."""
    shards: Mapping[str, str]
    """Of this rank's blocks of sharded tensors, which only the ranks with the same block must share."""
    buffers: Mapping[str, str]
    """By key. They may differ, as BatchNorm's statistics do."""


class Peers(NamedTuple):
    """What a rank knows of the others, once they agree."""

    twins: Sequence[int]
    """The ranks that hold the same shards as this one, itself included."""
    own_buffers: Sequence[str]
    """The keys of the buffers that differ from rank 0's."""


def digests_of(captured: Capture, size: int) -> Digests:
    everywhere: dict[str, str] = {}
    shards: dict[str, str] = {}
    of_buffers: dict[str, str] = {}
    pending: list[tuple[dict[str, str], str, list[Item]]] = []
    for key, leaf in captured.shared.items() if size > 1 else ():
        name, items = name_path(leaf.path, "state"), captured.items[key]
        everywhere[name] = "a buffer" if key in captured.buffers else _describe(leaf)
        if key in captured.buffers:
            of_buffers[key] = _describe(leaf)
            pending.append((of_buffers, key, items))
        elif leaf.kind == "sharded" and items:
            name += f" from index {list(_chunk(items[0]).offsets)}"
            shards[name] = ""
            pending += [(shards, name, items)] if _has_replicas(leaf, size) else []
        elif leaf.kind not in ("value", "sharded"):
            pending.append((everywhere, name, items))
    sums = iter(checksums([_chunk(item).values for _, _, items in pending for item in items]))
    for texts, name, items in pending:
        texts[name] = f"{texts[name]} (digest {short_hash([next(sums) for _ in items]).hex()[:16]})".lstrip()
    return Digests(everywhere, shards, of_buffers)


def compare(call: Call, own: Digests) -> Peers:
    """The usual case takes one header of a few bytes."""
    detail = (
        short_hash(sorted(own.shards)),
        short_hash(sorted(own.shards.items())),
        own.buffers if call.rank == 0 else None,
    )
    replies = call.agree(short_hash(sorted(own.everywhere.items())), detail)
    blocks, values, of_buffers = zip(*replies.details, strict=True)
    if len(replies.forms) > 1 or len(set(zip(blocks, values, strict=True))) > len(set(blocks)):
        _name_the_difference(call, own)
    twins = [rank for rank, held in enumerate(blocks) if held == blocks[call.rank]]
    return Peers(twins, [key for key, text in own.buffers.items() if text != of_buffers[0][key]])


def share_of(captured: Capture, peers: Peers | None, rank: int, size: int) -> list[Item]:
    """What this rank writes. Without `peers` the ranks differ, and only their buffers are kept beside rank 0's."""
    plain: list[Item] = []
    sharded: list[Item] = []
    share = [*captured.own_items]
    for key in sorted(captured.shared):
        items = captured.items[key]
        if captured.shared[key].kind == "sharded":
            sharded += items
        elif peers and key not in captured.buffers and captured.shared[key].kind != "value":
            plain += items
        elif rank == 0:
            share += items
    if peers is None:
        own = (item for key in sorted(captured.buffers) for item in captured.items[key] if rank)
        return share + sharded + [as_own_buffer(item, rank) for item in own]
    share += [as_own_buffer(item, rank) for key in peers.own_buffers for item in captured.items[key]]
    return share + _dealt(plain, range(size), rank) + _dealt(sharded, peers.twins, rank)


def _dealt(items: Sequence[Item], ranks: Iterable[int], rank: int) -> list[Item]:
    """Largest first, each item goes to the rank that has least so far."""
    loads, own = [(0, each) for each in ranks], []
    for item in sorted(items, key=lambda item: -item.nbytes):
        load, taker = loads[0]
        heapq.heapreplace(loads, (load + item.nbytes, taker))
        if taker == rank:
            own.append(item)
    return own


def _name_the_difference(call: Call, own: Digests) -> None:
    forms = call.agree(marshal.dumps((dict(own.everywhere), dict(own.shards)), 2)).forms
    everywhere, shards = zip(*map(marshal.loads, forms), strict=True)
    for versions, must_have in (everywhere, True), (shards, False):
        for name in dict.fromkeys(name for version in versions for name in version):
            having = ((variant, version) for variant, version in enumerate(versions) if must_have or name in version)
            passed = {variant: version.get(name, "missing") for variant, version in having}
            if len(set(passed.values())) > 1:
                advice = "`state` must be the same on all ranks. Pass what each rank has of its own as `per_rank`."
                raise DisagreementError(f"{name} differs", passed, advice)


def _describe(leaf: Leaf) -> str:
    if leaf.kind != "value":
        return f"{'sharded ' * (leaf.kind == 'sharded')}{leaf.value.dtype} {list(leaf.value.shape)}"
    try:
        parts = fingerprints(leaf.value)
    except TypeError:  # Such as a sparse tensor.
        return type(leaf.value).__name__
    return parts["value"] + (f" (digest {short_hash(sorted(parts.items())).hex()[:8]})" if len(parts) > 1 else "")


def _has_replicas(leaf: Leaf, size: int) -> bool:
    return leaf.value.device_mesh.size() < size or any(placement.is_replicate() for placement in leaf.value.placements)


def _chunk(item: Item) -> Chunk:
    assert isinstance(item.content, Chunk)
    return item.content
