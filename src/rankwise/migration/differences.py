"""How a path of a repo's function differs from the same path of ours."""

from collections.abc import Sequence
from typing import NamedTuple

from rankwise.migration.tracing import job, terms
from rankwise.migration.tracing.paths import MESSAGE, WAIT, Path, Step

DOES_MORE = "does something that the drop-in does not"
# Values of `Difference.agreed`. Between the first two, it is the number of effects that were the same.
OURS_FAILS, SAME_EFFECTS, SAME_CHANGES = -1, 100, 200
_OF_THE_JOB = ("isinstance", "backend", "members of", "size of", "local")


class Difference(NamedTuple):
    line: int | None
    text: str
    agreed: int = 0
    """How much was the same before this. The nearest variant explains a difference best."""

    def reason(self, path: Path) -> str:
        case = job.describe(path) if self.text != DOES_MORE else ""
        return (f"line {self.line} " if self.line else "") + self.text + (f" ({case})" if case else "")


def is_a_users_check(path: Path, *, in_join: bool) -> bool:
    """Whether it raises because of the program's own data or state.

    A copy that just crashes, or that checks a type or the job itself, may be replaced by one that does better.
    """
    if not (path.error and path.error.on_purpose):
        return False
    # In `if is_nan: if rank == 0: raise`, the outer test is the cause. With no test around it, any may be.
    causes = [guard for guard in path.guards if guard and job.PLACE not in guard] or path.guards or [path.asked]
    return any(
        _is_the_programs(part, in_join) for question in causes[-1] for part in terms.walk(question, skip=_OF_THE_JOB)
    )


def _is_the_programs(term: terms.Term, in_join: bool) -> bool:
    match term:
        case ("global", name):
            return not name.startswith("_LOCAL_")
        case ("variable" | "is set", _):
            return not in_join
        case ("call", ("name", name), *_):
            return "." in name  # Such as `time.time`. A builtin only passes on what it is given.
    return terms.head(term) in ("arg", "args", "kwargs", "filled", "index", "from an earlier turn")


def first_difference(theirs: Path, ours: Path) -> Difference | None:
    if theirs.error:
        return None if ours.error else Difference(theirs.result.line, "raises an error where the drop-in does not")
    if ours.error:
        return Difference(None, "the drop-in raises an error where it does not", agreed=OURS_FAILS)
    ignored = [MESSAGE] if MESSAGE in (step.term for step in ours.effects) else []
    if difference := in_effects(_effects(theirs, ignored), _effects(ours, ignored)):
        return difference
    their_changes, our_changes = theirs.outside_changes(), ours.outside_changes()
    for place, step in their_changes.items():
        if place not in our_changes or not terms.matches(step.term, our_changes[place].term):
            return Difference(step.line, "changes a value in a way that the drop-in does not", agreed=SAME_EFFECTS)
    if missing := [place for place in our_changes if place not in their_changes]:
        text = f"returns without changing {_named(missing[0])}, and the drop-in changes it"
        return Difference(theirs.result.line, text, agreed=SAME_EFFECTS)
    return in_result(theirs, ours)


def in_effects(theirs: Sequence[Step], ours: Sequence[Step]) -> Difference | None:
    for index, step in enumerate(theirs):
        if index >= len(ours) or not terms.matches(step.term, ours[index].term):
            is_ours_too = any(terms.matches(step.term, each.term) for each in ours)
            text = "does its work in another order than the drop-in" if is_ours_too else DOES_MORE
            return Difference(step.line, text, index)
    if len(ours) > len(theirs):
        effect = ours[len(theirs)].term
        action = {"wait": "waits for the other ranks", "call": f"calls {_named(effect)}"}.get(effect[0], "does more")
        return Difference(None, f"the drop-in {action} where it does not", len(theirs))
    return None


def _named(term: terms.Term) -> str:
    match term:
        case ("call", function, *_):
            return _named(function)
        case ("name" | "global", name) | ("attr", _, name):
            return str(name)
    return "its argument"


def in_result(theirs: Path, ours: Path) -> Difference | None:
    """Ours may return a copy where the other returns its argument, but not the other way round."""
    result, our_result = (terms.without(path.result.term, "copy") for path in (theirs, ours))
    loses_a_copy = terms.head(theirs.result.term) == "copy" and terms.head(ours.result.term) != "copy"
    loses_digits = theirs.uses_float64 and terms.head(result) == "tensor"
    if terms.matches(result, our_result) and not (loses_a_copy or loses_digits):
        return None
    return Difference(theirs.result.line, "may not return what the drop-in returns", agreed=SAME_CHANGES)


def _effects(path: Path, ignored: Sequence[terms.Term]) -> list[Step]:
    """Two waits in a row are one, whatever was printed between them."""
    kept: list[Step] = []
    for step in path.effects:
        repeats_a_wait = kept and terms.head(step.term) in WAIT and step.term == kept[-1].term
        if step.term not in ignored and not repeats_a_wait:
            kept.append(Step(terms.without(step.term, "copy"), step.line))
    return kept
