"""What can go wrong between ranks."""

from collections.abc import Iterable


class RankwiseError(RuntimeError):
    """The base of rankwise's errors."""


class LaunchError(RankwiseError):
    """The job cannot start: the launcher's variables are wrong, or the ranks cannot find each other."""


class MismatchError(RankwiseError):
    """The ranks called different things. Every rank gets the same error, and the job stays usable."""


class PeerError(RankwiseError):
    """Another rank failed or left.

    Args:
        message: What happened, and where.
        ranks: The ranks at fault, counted in the whole job. It is also an attribute.
        recoverable: If false, every later collective on the same group raises at once. It is also an attribute.
    """

    def __init__(self, message: str, ranks: Iterable[int] = (), recoverable: bool = False) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)
        self.recoverable = recoverable


class NonFiniteError(RankwiseError):
    """`assert_finite` has found a NaN or an infinity. Every rank gets this error, and the job stays usable.

    Args:
        message: Which values are not finite.
        ranks: The ranks that have such a value. It is also an attribute.
    """

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class RankwiseWarning(UserWarning):
    """The category of rankwise's warnings, such as that of a damaged checkpoint that is skipped."""
