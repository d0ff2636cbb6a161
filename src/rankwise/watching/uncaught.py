"""Telling `rankwise run --restarts` of the exception that has ended a script, whether or not it uses rankwise."""

import sys
import time
import traceback

from rankwise import attempt, stacks
from rankwise.errors import PeerError, RankwiseError
from rankwise.messages import summarize

_LONGEST_TRACEBACK = 20_000


def tell_launcher() -> None:
    error = stacks.exception_at_the_top()
    if error is None or vars(error).get("_rankwise_is_told"):
        return
    vars(error)["_rankwise_is_told"] = True
    attempt.tell(
        attempt.Raised(
            summarize(error).partition("\n")[0],
            "".join(traceback.format_exception(error))[-_LONGEST_TRACEBACK:],
            time.time(),
            follows_another=_follows_another(error),
            would_repeat=isinstance(error, RankwiseError) and error.would_repeat,
            is_interrupt=isinstance(error, KeyboardInterrupt),
        )
    )


def _follows_another(error: BaseException) -> bool:
    if isinstance(error, PeerError) or "torch" not in sys.modules:
        return isinstance(error, PeerError)
    from rankwise.torch_internals.connections import is_connection_error

    return is_connection_error(error)
