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
                self._run(functools.partial(Call.report, error=error))
            raise
        self._run(Call.meet)
        return result

    def on_main(self, work: Callable[[], Result]) -> Result:
        """Every rank gets the result."""
        result: Any = self.on_all(work if self.rank == 0 else lambda: None)
        payload = self._run(lambda call: send_from(call, 0, result))
        return result if payload is None else payloads.unpack(payload)  # type: ignore[no-any-return]

    def collect(self, value: Result) -> list[Result]:
        """Every rank's value on the main rank, and none on the others."""

        def exchange(call: Call) -> list[payloads.Payload | None]:
            own = payloads.pack(call, value)
            return payloads.deliver(call, own, call.agree(detail=own.label).details, destination=0)

        arrived = self._run(exchange)
        return [payloads.unpack(payload) for payload in arrived if payload and self.rank == 0]

    def _run(self, body: Callable[[Call], Result]) -> Result:
        def wait_long(call: Call) -> Result:
            call.quiet_for, call.timeout = _QUIET_SECONDS, max(_LEAST_TIMEOUT, call.communicator.timeout())
            return body(call)

        return run(self.name, self.communicator, wait_long)
