"""How a path of a repo's function differs from the same path of ours."""

from collections.abc import Sequence
from typing import NamedTuple

from rankwise.migration.tracing import job, terms
from rankwise.migration.tracing.paths import MESSAGE, WAIT, Path, Step

DOES_MORE = "does something that ours does not"
OTHER_RESULT = "may not return what ours returns"
_NO_VALUES = ("isinstance", "length", "backend", "members of", "size of")


class Difference(NamedTuple):
    line: int | None
    text: str
    agreed: int = 0
    """How much was the same before this. The nearest variant explains a difference best."""

    def reason(self, path: Path) -> str:
        case = job.describe(path) if self.text != DOES_MORE else ""
        return (f"line {self.line} " if self.line else "") + self.text + (f" ({case})" if case else "")


def is_a_users_check(path: Path) -> bool:
    """Whether it raises because of its arguments' values. What just crashes, or checks a type, ours may do better."""
    if not (path.error and path.error.on_purpose):
        return False
    return terms.has(path.last_question, "arg", "args", "kwargs", "filled", skip=_NO_VALUES)


def first_difference(theirs: Path, ours: Path) -> Difference | None:
    if theirs.error:
        return None if ours.error else Difference(theirs.result.line, "raises an error where ours does not")
    if ours.error:
        return Difference(None, "ours raises an error where it does not", agreed=-1)
    ignored = [MESSAGE] if MESSAGE in (step.term for step in ours.effects) else []
    if difference := in_effects(_effects(theirs, ignored), _effects(ours, ignored)):
        return difference
    their_changes, our_changes = theirs.outside_changes(), ours.outside_changes()
    for place, step in their_changes.items():
        if place not in our_changes or not terms.matches(step.term, our_changes[place].term):
            return Difference(step.line, "changes a value in a way that ours does not", agreed=100)
    if our_changes.keys() - their_changes.keys():
        return Difference(None, "ours changes a value that it leaves alone", agreed=100)
    return in_result(theirs, ours)


def in_effects(theirs: Sequence[Step], ours: Sequence[Step]) -> Difference | None:
    for index, step in enumerate(theirs):
        if index >= len(ours) or not terms.matches(step.term, ours[index].term):
            is_ours_too = any(terms.matches(step.term, each.term) for each in ours)
            return Difference(step.line, "comes at another point than in ours" if is_ours_too else DOES_MORE, index)
    if len(ours) > len(theirs):
        waits = ours[len(theirs)].term == WAIT
        text = "ours waits for the other ranks where it does not" if waits else "ours does something that it does not"
        return Difference(None, text, len(theirs))
    return None


def in_result(theirs: Path, ours: Path) -> Difference | None:
    if terms.matches(theirs.result.term, ours.result.term):
        return None
    return Difference(theirs.result.line, OTHER_RESULT, agreed=200)


def _effects(path: Path, ignored: Sequence[terms.Term]) -> list[Step]:
    """Two waits in a row are one, whatever was printed between them."""
    kept: list[Step] = []
    for step in path.effects:
        if step.term not in ignored and not (step.term == WAIT and kept and kept[-1].term == WAIT):
            kept.append(Step(terms.without(step.term, "copy"), step.line))
    return kept
