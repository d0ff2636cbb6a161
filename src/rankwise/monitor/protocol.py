"""All that the monitors say to each other. Each message is one line of JSON.

A rank sends a `Beat` to each coordinator, and a coordinator sends `Command`s back.
"""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from rankwise.activity import Operation, WaitId
from rankwise.errors import Cause

Record = TypeVar("Record")
HasLeft = Literal["nothing", "rankwise", "everything"]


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


@dataclass(frozen=True)
class Ending:
    kind: Literal["left", "raised", "vanished"]
    """A rank has vanished if its process is gone and has said nothing: killed, crashed, or by `os._exit`."""
    error: str = ""
    stack: Sequence[str] = ()
    cause: Cause | None = None
    """It is set if the rank ends only because of other ranks."""
    has_left: HasLeft = "everything"
    """Nothing while its `atexit` handlers and threads still run; only rankwise if torch's groups live on."""
    has_error_code: bool = False
    muted: str = ""
    """What it last tried to print while it was muted, and where."""
    stop_reason: str = ""
    """It is set if the rank has left because of a stop signal."""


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
    """The thread that started the group's last collective."""
    failures: Mapping[str, Cause] = field(default_factory=dict)
    ending: Ending | None = None
    silent: float = 0
    """For a rank that does not answer, the seconds since it was last heard. The rest is that old."""
    idle: float = 0
    """The seconds since it last started a collective or ended a step."""
    workers: Sequence[LoaderWorker] = ()
    """The workers of the DataLoader that the rank waits for, if any."""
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


@dataclass(frozen=True)
class Decision:
    """What a rank should do about one of its waits."""

    action: Literal["answer", "announce", "interrupt"]
    """Tell the call that has already failed why; tell the user; or break the call's group."""
    cause: Cause
    is_sure: bool = True
    peers: Sequence[int] | None = None
    """If given, interrupt only a call that hangs on a connection to one of these ranks."""
    delay: float = 0
    """Interrupt only if the call is still unfinished after these seconds."""


# The messages


@dataclass(frozen=True)
class Contact:
    """A coordinator, as it introduces itself in the store."""

    rank: int
    host: str
    pid: int
    address: str
    port: int
    nonce: str


@dataclass(frozen=True)
class Greeting:
    token: str
    address: str | None
    port: int
    """With `address`, where the coordinator can check that the rank lives. By default that is the connection's."""


@dataclass(frozen=True)
class Beat:
    state: RankState
    poll: int = 0
    """The poll that it answers. The state then has all of the rank's facts."""
    steps: Sequence[StepTime] = ()
    greeting: Greeting | None = None
    """The first beat on each connection has one."""


@dataclass(frozen=True)
class Command:
    poll: int = 0
    """If not 0, the rank answers with all its facts."""
    is_alert: bool = False
    """A rank has ended or is lost, so from now on the ranks tell of every wait at once."""
    has_failed: bool = False
    """A rank has failed, so the others need not wait for each other when they leave."""
    wait: WaitId | None = None
    decision: Decision | None = None
    final_state: RankState | None = None
    """The coordinator's own, when it leaves. Without it, the closed socket would look like a death."""
    all_leave_together: bool = False


# JSON


def encode(record: object) -> bytes:
    """Fields that have their default are left out, to keep heartbeats small."""
    return json.dumps(record, separators=(",", ":"), default=_plain).encode()


def decode(kind: type[Record], text: bytes) -> Record:
    """Raises a ValueError unless the text holds such a record, with a value of the right type in every field."""
    try:
        record: Record = _decoder(kind)(json.loads(text))  # type: ignore[arg-type]
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"It is no {kind.__name__}.") from error
    return record


def _plain(value: Any) -> Any:
    if not dataclasses.is_dataclass(value):
        return list(value)
    pairs = ((each, getattr(value, each.name)) for each in dataclasses.fields(value))
    return {each.name: part for each, part in pairs if part != each.default and part != {}}


@functools.cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return dict(zip(arguments, arguments, strict=True)).__getitem__
    if origin in (typing.Union, types.UnionType):  # All of ours are `X | None`.
        given = _decoder(arguments[0])
        return lambda data: None if data is None else given(data)
    if origin is Sequence:
        item = _decoder(arguments[0])
        return lambda data: tuple(map(item, _checked(list, data)))
    if origin is Mapping:
        item = _decoder(arguments[1])
        return lambda data: {key: item(value) for key, value in data.items()}
    if kind in (str, int, bool, float):
        return functools.partial(_checked, (int, float) if kind is float else kind)
    fields = {name: _decoder(each) for name, each in typing.get_type_hints(kind).items()}
    if issubclass(kind, tuple):
        return lambda data: kind(*(item(value) for item, value in zip(fields.values(), data, strict=True)))
    return lambda data: kind(**{name: fields[name](value) for name, value in data.items()})


def _checked(kind: Any, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(kind)
    return value
