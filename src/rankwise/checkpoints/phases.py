"""The phases of a save or a restore. Each ends on all ranks together, or raises on all."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from rankwise.collectives.dispatch import communicator_for, run
from rankwise.collectives.objects import from_main, outcome_of, to_main
from rankwise.comm.communicator import Call, Communicator, Wait, first_given
from rankwise.errors import RankwiseError

Result = TypeVar("Result")

# Disks are slow, and some ranks have more to write. So a wait here is reported late, whatever `stall_warning` says.
_QUIET_SECONDS = 900.0
_LEAST_TIMEOUT = 3600.0


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """The records of a large state would set off full passes of the garbage collector, which double the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Phases(NamedTuple):
    name: str
    rank: int
    communicator: Communicator | None = None
    """None stands for the job's own communicator."""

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

    def on_main(self, work: Callable[[], Result], refusal: type[Exception] = RankwiseError) -> Result:
        """Every rank gets the result. If `work` raises a `refusal`, every rank raises that."""
        outcome = self.on_all(lambda: outcome_of(work, refusal) if self.rank == 0 else None)
        return from_main(self.name, self.communicator, outcome, self._wait)  # type: ignore[no-any-return]

    def first(self, work: Callable[[], str | None]) -> str | None:
        """Every rank looks for a fault, and all get the one that the lowest rank has found."""
        found = self.on_all(work)
        return self.run(lambda call: call.combine(found, first_given))

    def collect(self, value: Result) -> list[Result]:
        """Every rank's value on the main rank, and none on the others."""
        return to_main(self.name, self.communicator, value, self._wait)

    def run(self, body: Callable[[Call], Result]) -> Result:
        return run(self.name, self.communicator, body, self._wait)

    @property
    def _wait(self) -> Wait:
        timeout = (self.communicator or communicator_for(None, self.name)).timeout()
        return Wait(timeout=max(_LEAST_TIMEOUT, timeout), report_after=_QUIET_SECONDS)
