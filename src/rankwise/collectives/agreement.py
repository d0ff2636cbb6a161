"""Collectives that carry no data: meeting, and deciding together."""

from typing import Any

from rankwise.collectives import accelerator, buffers
from rankwise.collectives.dispatch import Group, pass_failure_on, run, uncompiled
from rankwise.comm.communicator import USUAL, Call, Wait
from rankwise.timeouts import Duration, to_seconds


@uncompiled
def barrier(name: str | None = None, *, timeout: Duration | None = None, group: Group | None = None) -> None:
    """Wait until every rank has called this. It does not wait for queued GPU work.

    Args:
        name: Shown in reports. All ranks must pass the same.
        timeout: The longest wait, as seconds, a timedelta or "30m". The default is the job's timeout.
        group: A torch process group. The default is the whole job.

    Raises:
        MismatchError: On every rank, if the ranks differ in the call or in `name`.
        PeerError: If another rank has failed, has left, or does not come within the timeout. It names that rank.
    """
    name = "barrier" if name is None else f'barrier("{name}")'
    try:
        wait = USUAL if timeout is None else Wait(to_seconds(timeout, "timeout"))
    except (TypeError, ValueError) as error:
        pass_failure_on(name, group, error)
        raise
    run(name, group, Call.meet, wait)


@uncompiled
def any_rank(flag: object, *, group: Group | None = None) -> bool:
    """Decide together, so that all ranks take the same branch. Every rank must call this.

    Args:
        flag: Anything that `bool` takes. Reading a GPU tensor waits for the GPU.
        group: A torch process group. The default is the whole job.

    Returns:
        Whether `flag` is true on at least one rank. It is the same on all ranks.

    Raises:
        TypeError: If `flag` is a DTensor whose parts would give a wrong answer.
        MismatchError: On every rank, if another rank makes a different call.
        PeerError: If another rank has failed, has left, or does not come within the timeout.

    >>> any_rank(loss.isnan())  # only rank 2 has a NaN
    True                        # on every rank
    """
    return accelerator.combine("any_rank", group, lambda: [flag], lambda: _truth(flag, "sum", "max"), bool.__or__)


@uncompiled
def all_ranks(flag: object, *, group: Group | None = None) -> bool:
    """Decide together, so that all ranks take the same branch. Every rank must call this.

    Args:
        flag: Anything that `bool` takes. Reading a GPU tensor waits for the GPU.
        group: A torch process group. The default is the whole job.

    Returns:
        Whether `flag` is true on every rank. It is the same on all ranks.

    Raises:
        TypeError: If `flag` is a DTensor whose parts would give a wrong answer.
        MismatchError: On every rank, if another rank makes a different call.
        PeerError: If another rank has failed, has left, or does not come within the timeout.

    >>> all_ranks(batch is not None)  # rank 2 has run out of data
    False                             # on every rank
    """
    return accelerator.combine("all_ranks", group, lambda: [flag], lambda: _truth(flag, "product", "min"), bool.__and__)


def _truth(flag: Any, *combinations: str) -> bool:
    """Of a DTensor, a rank sees only its part. That will do if the parts combine as the call combines the flags."""
    if buffers.is_only_a_part(flag):
        parts = (getattr(each, "reduce_op", None) for each in flag.placements if not each.is_replicate())
        if any(part not in combinations for part in parts):
            raise TypeError("flag is a DTensor of which this rank has only a part. Call .full_tensor().")
    return bool(flag)
