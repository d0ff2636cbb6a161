"""One way through a function: the conditions that lead there, and what happens on it."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rankwise.migration.tracing import terms
from rankwise.migration.tracing.terms import Term

WAIT = ("wait",)  # The effect of every collective.
NO_OTHER_FIELDS = ("no other fields",)  # As a choice: an attribute that has not been asked for yet is absent.
MESSAGE = ("message",)  # The effect of a plain `print` and of a warning.
# With these limits, no file takes long or much memory.
_MOST_STEPS_ON_A_PATH, _MOST_STEPS, _LONGEST_TERM = 5000, 300_000, 20_000


class Unsure(Exception):
    """We cannot tell what the function does. The text completes "line 12 ..."."""


class Raises(Exception):
    """The function ends in an exception here."""

    def __init__(self, *, on_purpose: bool = False) -> None:
        self.on_purpose = on_purpose


class Step(NamedTuple):
    term: Term
    line: int


@dataclass(eq=False)
class Value:
    """What a variable holds. Several variables may share one, and then all see a change in place."""

    term: Term
    place: Term = None
    """The parameter, or the part of one, that it is."""
    on_change: Callable[[Term], None] | None = None
    """For an element or a view: changes the whole."""
    depth: int = 0
    """For a list or a dict: how many loops were open when it was made."""
    is_stored: bool = False


@dataclass
class Path:
    choices: dict[Term, Any]
    """The answer to each open question. Those that it did not start with are added as they come up."""
    untried: list[dict[Term, Any]] = field(default_factory=list)
    asked: list[Term] = field(default_factory=list)
    guards: list[list[Term]] = field(default_factory=list)
    """The questions in the test of each `if` that is open. After an exception: those that led to it."""
    effects: list[Step] = field(default_factory=list)
    changes: dict[Term, Step] = field(default_factory=dict)
    result: Step = field(default=Step(None, 0))
    error: Raises | None = None
    names: set[str] = field(default_factory=set)
    """The file's top-level names and the environment variables that it uses."""
    line: int = 0
    statements: set[ast.stmt] = field(default_factory=set)
    loops: list[Term] = field(default_factory=list)
    steps: int = 0
    tracks_gradients: bool = True
    uses_float64: bool = False
    has_joined: bool = False
    has_read_the_rank: bool = False

    def choose(self, question: Term, answers: Sequence[Any] = (True, False)) -> Any:
        """The first answer. Each of the others starts a path of its own."""
        if question not in self.choices:
            self.untried += [{**self.choices, question: other} for other in answers[1:]]
            self.choices[question] = answers[0]
        self.asked.append(question)
        return self.choices[question]

    def count_step(self, term: Term) -> None:
        self.steps += 1
        if self.steps > _MOST_STEPS_ON_A_PATH:
            raise Unsure("is part of too much code to follow")
        if len(repr(term)) > _LONGEST_TERM:
            raise Unsure("has a value that is too large to follow")

    def cause(self, effect: Term) -> None:
        if not (terms.head(effect) in (*WAIT, *MESSAGE) and self.effects and self.effects[-1].term == effect):
            self.effects.append(Step(effect, self.line))

    def value(self, term: Term, on_change: Callable[[Term], None] | None = None) -> Value:
        if not terms.is_place(term):
            return Value(term, None, on_change, len(self.loops))
        return Value(self.changes[term].term if term in self.changes else term, term, on_change, len(self.loops))

    def write(self, place: Term, term: Term) -> None:
        self.changes[place] = Step(terms.without(term, "detached", "copy"), self.line)

    def change(self, value: Value, term: Term) -> None:
        if value.is_stored:
            raise Unsure("changes a value that is also in a list or a dict")
        self.count_step(term)
        value.term = term
        if value.place is not None:
            self.write(value.place, term)
        elif value.on_change:
            value.on_change(term)

    @contextlib.contextmanager
    def gradients(self, *, off: bool) -> Iterator[None]:
        before = self.tracks_gradients
        self.tracks_gradients &= not off
        try:
            yield
        finally:
            self.tracks_gradients = before

    def outside_changes(self) -> dict[Term, Step]:
        """Without those to objects that the function has made itself, and those that change nothing."""
        return {
            place: step for place, step in self.changes.items() if step.term != place and not terms.has(place, "object")
        }


def all_paths(trace: Callable[[Path], None], given: Mapping[Term, Any]) -> Iterator[Path]:
    """Every path that agrees with the `given` answers."""
    waiting, steps = [dict(given)], 0
    while waiting:
        if steps > _MOST_STEPS:
            raise Unsure("it has too many branches to follow")
        path = Path(waiting.pop())
        try:
            trace(path)
        except Raises as error:
            path.error = error
            path.result = Step(None, path.line)
        except Unsure as error:
            raise Unsure(f"line {path.line} {error}") from None
        waiting += path.untried
        steps += path.steps
        yield path
