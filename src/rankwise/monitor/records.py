"""The facts that ranks report, and their form in JSON."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from rankwise.errors import Cause

HasLeft = Literal["nothing", "rankwise", "everything"]


class WaitId(NamedTuple):
    """It tells one of a rank's waits from its others."""

    thread: int
    group: str
    serial: int


@dataclass(frozen=True)
class Operation:
    """A call that a rank has started, and that has not finished."""

    name: str
    site: str = ""
    thread: int = 0
    owner: Literal["rankwise", "torch"] = "rankwise"
    group: str = ""
    """Empty if it is not known, or not made yet."""
    members: Sequence[int] | None = None
    """The ranks that take part. None for the whole job."""
    number: int = 0
    """Which of the group's collectives it is. 0 if that is not known, and for a send or a receive."""
    seconds: float = 0
    serial: int = 0
    """A part of its `identity`."""
    is_certain: bool = True
    """If not, it is the group's last collective and the thread stands still, but the collective may be done."""
    is_asynchronous: bool = False
    """Whether the call has returned. Its thread stands still, but may be busy with something else."""
    is_patient: bool = False
    """Whether it waits on purpose, for `main_first` or `run_on_main`."""
    quiet_for: float = 0
    """The seconds that do not count towards a report, as with a checkpoint's disk."""
    can_be_interrupted: bool = True
    is_nccl: bool = False
    needs_every_member: bool = False
    """Whether no member can finish it before all have started it. A broadcast's source, for one, can."""
    elements: int = 0
    error: Literal["", "closed", "timeout"] = ""
    """If the call has just failed, and the rank asks why."""

    @property
    def surely_waits(self) -> bool:
        return self.is_certain and not self.is_asynchronous

    def is_overdue(self, threshold: float) -> bool:
        return self.seconds >= threshold + self.quiet_for

    @property
    def identity(self) -> WaitId:
        return WaitId(self.thread, self.group, self.serial)


@dataclass(frozen=True)
class Thread:
    id: int
    stack: Sequence[str] = ()
    name: str = "MainThread"
    is_joining: bool = False
    """Whether it only waits for another thread."""
    handling: str = ""
    """The exception, if it is in an `except` or `finally` block."""
    site: str = ""
    inside: str = ""
    """A call into torch that can wait for other ranks; or "DataLoader", "debugger", "checkpoint" or "rankwise"."""
    still: float = 0
    """The seconds for which it has been at the same instruction."""


@dataclass(frozen=True)
class LoaderWorker:
    id: int
    pid: int
    stack: Sequence[str] = ()


class StepTime(NamedTuple):
    """One timed step of one rank."""

    step: int
    waits: int
    seconds: float
    waited: float


class LineCounts(NamedTuple):
    """How often a rank was seen at each line, when it did not wait for others."""

    samples: int
    counts: Mapping[str, int]


@dataclass(frozen=True)
class Ending:
    kind: Literal["left", "raised", "vanished"]
    """A rank has vanished if its process is gone and has said nothing: killed, crashed, or by `os._exit`."""
    error: str = ""
    stack: Sequence[str] = ()
    cause: Cause | None = None
    """If it ends only because of other ranks."""
    has_left: HasLeft = "everything"
    """Nothing while its `atexit` handlers and threads still run; only rankwise if torch's groups live on."""
    has_error_code: bool = False
    muted: str = ""
    """What it last tried to print while it was muted, and where."""


@dataclass(frozen=True)
class RankState:
    rank: int
    host: str
    pid: int
    threads: Sequence[Thread] = ()
    """The main thread comes first."""
    operations: Sequence[Operation] = ()
    started: Mapping[str, int] = field(default_factory=dict)
    """How many collectives it has started, by group. A count may be too high, but never too low."""
    callers: Mapping[str, int] = field(default_factory=dict)
    """The thread that started the last one."""
    failures: Mapping[str, Cause] = field(default_factory=dict)
    ending: Ending | None = None
    silent: float = 0
    """For a rank that does not answer, the seconds since it was last heard. The rest is that old."""
    idle: float = 0
    """The seconds since it last started a collective or ended a step."""
    workers: Sequence[LoaderWorker] = ()
    """If it waits for its DataLoader."""
    steps_per_second: float = 0
    host_memory: int = 0
    device_memory: int = 0

    @property
    def has_ended(self) -> bool:
        return self.ending is not None and self.ending.has_left != "nothing"

    @property
    def is_in_debugger(self) -> bool:
        return any(thread.inside == "debugger" for thread in self.threads)

    @property
    def has_failed(self) -> bool:
        return bool(self.failures) or (self.ending is not None and self.ending.kind != "left")


@dataclass(frozen=True)
class Snapshot:
    """What is known of a job at one moment."""

    size: int
    states: Mapping[int, RankState]
    """It lacks the ranks that were never heard."""
    endings: Sequence[int] = ()
    """The ranks that have an ending, earliest first."""
    disconnected: Collection[int] = ()
    """The ranks whose connection has just closed. It is not yet known whether they live."""


def encode(value: Any) -> Any:
    """For `json.dumps(default=...)`. Fields that have their default are left out, to keep heartbeats small."""
    if not dataclasses.is_dataclass(value):
        return list(value)
    return {
        each.name: getattr(value, each.name)
        for each in dataclasses.fields(value)
        if getattr(value, each.name) not in (each.default, {})
    }


def decode_state(fields: Mapping[str, Any]) -> RankState:
    ending = fields.get("ending")
    nested = {
        "threads": [Thread(**thread) for thread in fields.get("threads", ())],
        "operations": [Operation(**operation) for operation in fields.get("operations", ())],
        "workers": tuple(LoaderWorker(**worker) for worker in fields.get("workers", ())),
        "failures": {group: Cause(**cause) for group, cause in fields.get("failures", {}).items()},
        "ending": ending and Ending(**{**ending, "cause": ending.get("cause") and Cause(**ending["cause"])}),
    }
    return RankState(**{**fields, **nested})
