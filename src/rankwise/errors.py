"""What can go wrong between ranks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar


@dataclass(frozen=True)
class Cause:
    """Why a call cannot finish, and the ranks at fault."""

    text: str
    ranks: Sequence[int] = ()
    is_guess: bool = False
    """Whether `ranks` is only the nearest link, which may have been waiting for another rank."""
    muted: str = ""
    """What a rank that has left last tried to print. It may show the program's data, so no status file gets it."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "ranks", tuple(self.ranks))

    def __str__(self) -> str:
        return f"{self.text}\n  Its last muted print, {self.muted}" if self.muted else self.text

    def as_error(self, lead: str = "") -> "PeerError":
        error = PeerError(f"{lead}{self}", self.ranks)
        error.cause = self
        return error


class RankwiseError(RuntimeError):
    """The base of rankwise's errors."""

    would_repeat = False
    """Whether a new start of the job would meet it again. `rankwise run --restarts` then makes none."""


Error = TypeVar("Error", bound=RankwiseError)


def lasting(error: Error) -> Error:
    """Marks a refusal that only an edit can end."""
    error.would_repeat = True
    return error


def passing(error: Error) -> Error:
    """Marks a failure that a new start may not meet."""
    error.would_repeat = False
    return error


class LaunchError(RankwiseError):
    """The job cannot start: the launcher's variables are wrong, or the ranks cannot find each other."""

    would_repeat = True


class MismatchError(RankwiseError):
    """The ranks called different things. Every rank gets the same error, and the job stays usable."""

    kind = ""
    """What the values differ in, such as "dtypes" or "shapes". Empty if the difference is of another kind."""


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
        self.cause = Cause(str(message), self.ranks)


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
