"""Jobs as records, for the pure functions."""

from dataclasses import replace

from rankwise.activity import Operation
from rankwise.monitor.protocol import RankState, Snapshot, Thread

READING = ("train.py:71 in train_epoch", "data.py:203 in read_shard")
BARRIER = Operation('barrier("epoch")', "train.py:88", 1, group="job", number=8, seconds=120, needs_every_member=True)
BACKWARD = replace(BARRIER, name="backward", site="train.py:60", owner="torch", group="0", number=51)
BROADCAST = replace(BACKWARD, name="torch.distributed.broadcast", needs_every_member=False)
# nccl's calls return at once, so all that is known is that the rank stands still after its last one.
ON_NCCL = replace(BROADCAST, name="a torch.distributed call", certainty="may be done", can_be_interrupted=False)


def state(rank, *operations, **fields):
    """A rank that has started the calls before those above, and its own `operations`."""
    started = {"job": 7, "0": 50} | {operation.group: operation.number for operation in operations}
    own = RankState(rank, f"gpu-{rank // 8}", 1000 + rank, [Thread(1, READING)], operations, started)
    return replace(own, **fields)


def job(size, operation, *others, **fields):
    """All ranks are in `operation`, but for the `others`."""
    states = {rank: state(rank, *filter(None, [operation])) for rank in range(size)}
    states |= {other.rank: other for other in others}
    return Snapshot(size, states, [other.rank for other in others if other.ending], **fields)
