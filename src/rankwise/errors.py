"""What can go wrong between ranks."""

import re
from collections.abc import Iterable

_LOST_CONNECTION = re.compile(r"gloo.transport|caused pair closure|NCCL (communicator|error)|ncclRemoteError")


class RankwiseError(RuntimeError):
    """The base of rankwise's errors."""


class LaunchError(RankwiseError):
    """The job cannot form."""


class MismatchError(RankwiseError):
    """The ranks called different things. Every rank gets the same error, and the job stays usable."""


class PeerError(RankwiseError):
    """Another rank failed or left.

    `ranks` are the ranks at fault, counted in the whole job. Unless `recoverable` is true,
    every later collective raises at once.
    """

    def __init__(self, message: str, ranks: Iterable[int] = (), recoverable: bool = False) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)
        self.recoverable = recoverable


def is_echo(error: BaseException) -> bool:
    """Whether an exception, ours or torch's, only says that another rank failed or is late."""
    return isinstance(error, PeerError) or (
        isinstance(error, RuntimeError) and bool(_LOST_CONNECTION.search(str(error)))
    )
