"""The phases of a save or a restore. Each ends on all ranks together, or raises on all."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from rankwise.collectives import payloads
from rankwise.collectives.groups import run
from rankwise.collectives.objects import send_from
from rankwise.comm.call import Call
from rankwise.comm.communicator import Communicator
from rankwise.errors import RankwiseError

Result = TypeVar("Result")

# Disks are slow, and some ranks have more to write. So a wait here is reported late, whatever `stall_warning` says.
_QUIET_SECONDS = 900.0
_LEAST_TIMEOUT = 3600.0


class Phases(NamedTuple):
    name: str
    rank: int
    communicator: Communicator | None = None
    """If not the job's own."""

    def on_all(self, work: Callable[[], Result]) -> Result:
        """If it raises on some ranks, the others raise a PeerError."""
        try:
            result = work()
        except Exception as error:
            with contextlib.suppress(RankwiseError):  # If the others have gone meanwhile, this error matters more.
                self.run(functools.partial(Call.report, error=error))
            raise
        self.run(Call.meet)
        return result

    def on_main(self, work: Callable[[], Result]) -> Result:
        """Every rank gets the result. If `work` refuses with a RankwiseError, every rank raises that."""

        def attempt() -> Any:
            try:
                return work() if self.rank == 0 else None
            except RankwiseError as error:
                return error

        result = self.on_all(attempt)
        payload = self.run(lambda call: send_from(call, 0, result))
        result = result if payload is None else payloads.unpack(payload)
        if isinstance(result, RankwiseError):
            raise result
        return result  # type: ignore[no-any-return]

    def first(self, work: Callable[[], str | None]) -> str | None:
        """Every rank looks for a fault, and all get the one that the lowest rank has found."""
        found = self.on_all(work)
        return self.run(lambda call: call.combine(found, lambda earlier, later: earlier or later))

    def collect(self, value: Result) -> list[Result]:
        """Every rank's value on the main rank, and none on the others."""

        def exchange(call: Call) -> list[payloads.Payload | None]:
            own = payloads.pack(call, value)
            return payloads.deliver(call, own, call.agree(detail=own.label).details, destination=0)

        arrived = self.run(exchange)
        return [payloads.unpack(payload) for payload in arrived if payload and self.rank == 0]

    def run(self, body: Callable[[Call], Result]) -> Result:
        """One collective, which waits as long as a slow disk may take."""

        def wait_long(call: Call) -> Result:
            call.quiet_for, call.timeout = _QUIET_SECONDS, max(_LEAST_TIMEOUT, call.communicator.timeout())
            return body(call)

        return run(self.name, self.communicator, wait_long)
