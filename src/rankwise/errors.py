"""What can go wrong between ranks."""

from collections.abc import Iterable


class RankwiseError(RuntimeError):
    """The base of rankwise's errors."""


class LaunchError(RankwiseError):
    """The job cannot form."""


class MismatchError(RankwiseError):
    """The ranks called different things. Every rank gets the same error, and the job stays usable."""


class PeerError(RankwiseError):
    """Another rank failed or left.

    `ranks` are the ranks at fault, counted in the whole job. Unless `recoverable` is true,
    every later collective on the same group raises at once.
    """

    def __init__(self, message: str, ranks: Iterable[int] = (), recoverable: bool = False) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)
        self.recoverable = recoverable


class NonFiniteError(RankwiseError):
    """`assert_finite` has found a NaN or an infinity on `ranks`. Every rank gets it, and the job stays usable."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class RankwiseWarning(UserWarning):
    """A check that runs by itself has found a mistake that spoils results."""
