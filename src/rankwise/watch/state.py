"""What a heartbeat says."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

WaitKind = Literal[
    "ours",  # in a rankwise collective
    "patient",  # waiting on purpose, for main_first or run_on_main
    "raw",  # inside torch.distributed or DDP
    "likely",  # in backward, or on a line that waits for a result: but that may be honest work
    "possible",  # anywhere else, with a backend whose calls return before they are done
]


@dataclass(frozen=True)
class Wait:
    """Where a rank stands still."""

    kind: WaitKind
    call: str
    site: str
    seconds: float = 0
    serial: int = 0
    """Changes whenever the rank has moved."""
    group: str = ""
    number: int = 0
    """Which of `group`'s rankwise calls this is."""
    members: Sequence[int] | None = None
    """None for the whole job."""

    @property
    def is_rankwise(self) -> bool:
        return self.kind in ("ours", "patient")


@dataclass(frozen=True)
class Cause:
    """Why a call cannot finish."""

    text: str
    ranks: Sequence[int]


@dataclass(frozen=True)
class Ending:
    kind: Literal["left", "raised", "killed", "gave up"]
    detail: str = ""
    """The exception; or for a rank that gave up because of others, the Cause's text, passed on as it is."""
    ranks: Sequence[int] = ()


@dataclass(frozen=True)
class State:
    rank: int
    host: str
    pid: int
    stack: Sequence[str] = ()
    done: Mapping[str, int] = field(default_factory=dict)
    """How many rankwise calls it has finished, by group."""
    issued: Mapping[str, int] = field(default_factory=dict)
    """How many torch collectives it has started, by group."""
    wait: Wait | None = None
    ending: Ending | None = None
    silent: float = 0
    """For a rank that does not answer, the seconds since it was last heard. The rest is that old."""


def encode(state: State) -> dict[str, Any]:
    return {**vars(state), "wait": state.wait and vars(state.wait), "ending": state.ending and vars(state.ending)}


def decode(fields: Mapping[str, Any]) -> State:
    wait, ending = fields["wait"], fields["ending"]
    return State(**{**fields, "wait": wait and Wait(**wait), "ending": ending and Ending(**ending)})
