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

    same_shards: Sequence[int]
    """The ranks that hold the same shards as this one, itself included."""
    own_buffers: Sequence[str]
    """The keys of the buffers that differ from rank 0's."""


def digests_of(captured: Capture, size: int) -> Digests:
    if size == 1:
        return Digests({}, {}, {})
    sums = _checksums_by_key(captured, size)
    everywhere, shards, buffers = {}, {}, {}
    for key, leaf in captured.shared.items():
        name, items, digest = name_path(leaf.path, "state"), captured.items[key], sums.get(key, "")
        if key in captured.buffers:
            everywhere[name], buffers[key] = "a buffer", f"{_describe(leaf)} {digest}"
        elif leaf.kind == "sharded":
            everywhere[name] = _describe(leaf)
            if items:
                shards[f"{name} from index {list(_chunk(items[0]).offsets)}"] = digest
        else:
            everywhere[name] = f"{_describe(leaf)} {digest}" if digest else _describe(leaf)
    return Digests(everywhere, shards, buffers)


def compare(call: Call, own: Digests) -> Peers:
    """The usual case takes one header of a few bytes."""
    own_blocks, own_values = short_hash(sorted(own.shards)), short_hash(sorted(own.shards.items()))
    detail = own_blocks, own_values, own.buffers if call.rank == 0 else None
    replies = call.agree(short_hash(sorted(own.everywhere.items())), detail)
    blocks, values, buffers = zip(*replies.details, strict=True)
    shards_differ = len(set(zip(blocks, values, strict=True))) > len(set(blocks))
    if len(replies.forms) > 1 or shards_differ:
        _name_the_difference(call, own)
    same_shards = [rank for rank, held in enumerate(blocks) if held == own_blocks]
    return Peers(same_shards, [key for key, text in own.buffers.items() if text != buffers[0][key]])


def share_of(captured: Capture, peers: Peers | None, rank: int, size: int) -> list[Item]:
    """What this rank writes. Without `peers` the ranks differ, and only their buffers are kept beside rank 0's."""
    plain: list[Item] = []
    sharded: list[Item] = []
    share = [*captured.own_items]
    for key in sorted(captured.shared):
        items, kind = captured.items[key], captured.shared[key].kind
        if kind == "sharded":
            sharded += items
        elif peers and key not in captured.buffers and kind != "value":
            plain += items
        elif rank == 0:
            share += items
    if peers is None:
        own_buffers: Sequence[str] = sorted(captured.buffers) if rank else []
    else:
        own_buffers = peers.own_buffers
        plain, sharded = _part_for(plain, range(size), rank), _part_for(sharded, peers.same_shards, rank)
    buffers = [as_own_buffer(item, rank) for key in own_buffers for item in captured.items[key]]
    return share + buffers + plain + sharded


def _part_for(items: Sequence[Item], ranks: Iterable[int], rank: int) -> list[Item]:
    """Largest first, each item goes to the rank that has least so far."""
    loads, own = [(0, each) for each in ranks], []
    for item in sorted(items, key=lambda item: -item.nbytes):
        load, taker = loads[0]
        heapq.heapreplace(loads, (load + item.nbytes, taker))
        if taker == rank:
            own.append(item)
    return own


def _checksums_by_key(captured: Capture, size: int) -> dict[str, str]:
    """Of the tensors that another rank may hold too. All are read in one pass, which seldom waits for the device."""
    keys = [key for key, leaf in captured.shared.items() if _may_have_replicas(leaf, size)]
    sums = iter(checksums([_chunk(item).values for key in keys for item in captured.items[key]]))
    hashes = {key: short_hash([next(sums) for _ in captured.items[key]]) for key in keys}
    return {key: f"(digest {each.hex()[:16]})" for key, each in hashes.items()}


def _name_the_difference(call: Call, own: Digests) -> None:
    forms = call.agree(marshal.dumps((dict(own.everywhere), dict(own.shards)), 2)).forms
    everywhere, shards = zip(*map(marshal.loads, forms), strict=True)
    for versions, must_have in (everywhere, True), (shards, False):
        for name in dict.fromkeys(name for version in versions for name in version):
            having = ((variant, version) for variant, version in enumerate(versions) if must_have or name in version)
            passed = {variant: version.get(name, "missing") for variant, version in having}
            if len(set(passed.values())) > 1:
                advice = "`state` must be the same on all ranks. Put what differs between them in `per_rank`."
                raise DisagreementError(f"{name} differs", passed, advice)


def _describe(leaf: Leaf) -> str:
    if leaf.kind != "value":
        return f"{'sharded ' * (leaf.kind == 'sharded')}{leaf.value.dtype} {list(leaf.value.shape)}"
    try:
        parts = fingerprints(leaf.value)
    except TypeError:  # Such as a sparse tensor.
        return type(leaf.value).__name__
    return parts["value"] + (f" (digest {short_hash(sorted(parts.items())).hex()[:8]})" if len(parts) > 1 else "")


def _may_have_replicas(leaf: Leaf, size: int) -> bool:
    if leaf.kind != "sharded":
        return leaf.kind != "value"
    return leaf.value.device_mesh.size() < size or any(placement.is_replicate() for placement in leaf.value.placements)


def _chunk(item: Item) -> Chunk:
    assert isinstance(item.content, Chunk)
    return item.content
