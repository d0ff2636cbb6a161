"""Comparing functions that join a job. Ours knows more launchers and sets more fields, so a copy may do less."""

import ast
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta

from rankwise.migration import catalog
from rankwise.migration.differences import DOES_MORE, OURS_FAILS, SAME_EFFECTS, Difference, in_effects, in_result
from rankwise.migration.tracing import job, terms
from rankwise.migration.tracing.paths import MESSAGE, WAIT, Path, Step
from rankwise.migration.tracing.terms import LOCAL_RANK, RANK, SIZE, Term, head
from rankwise.migration.tracing.tracer import PRINT
from rankwise.timeouts import DEFAULT_TIMEOUT

_ARGS = ("arg", 0)
_DEVICE = ("attr", _ARGS, "device")
_GIVEN_SIZE = ("attr", _ARGS, "world_size")  # Ours refuses one that is not the launcher's.
_AS_GOOD = (("WORLD_SIZE", terms.text(_GIVEN_SIZE)), ("device", ("device", "cuda")))
_UNREAD_BY_MOST = ("LOCAL_SIZE", "is_slurm_job")  # Ours does not set these, which matters only if the repo reads them.


def preparation(ours: ast.FunctionDef) -> Callable[[Path], None]:
    """The state in which a function that joins is called."""
    mark = catalog.mark(ours, "joins")

    def prepare(path: Path) -> None:
        path.choices[job.HAS_GROUP] = False
        if mark and "on_args_device=True" in ast.unparse(mark):
            path.write(_DEVICE, path.choose(_DEVICE, ["cuda", "cpu"]))

    return prepare


def is_complete(path: Path) -> bool:
    """Not if the copy fails, does not know the launcher, or gets its rank from the caller. Ours does better there."""
    if path.error:
        return False
    launcher = path.choices.get(job.LAUNCHER, "torchrun")
    if launcher is None:
        return bool(_options(path).get("rank") != ("attr", _ARGS, "rank"))
    return launcher == "torchrun" or path.has_read_the_rank


def anything_unknown(path: Path, ours: Iterable[Path]) -> Difference | None:
    """Even on a path that is not complete, a copy must do nothing that ours never does."""
    effects, changes = _other_effects(path), _public_changes(path)
    for each in ours:
        effects = [step for step in effects if not any(terms.matches(step.term, own.term) for own in each.effects)]
        changes = {place: step for place, step in changes.items() if place not in each.changes}
        if not effects and not changes:
            break
    return next((Difference(step.line, DOES_MORE) for step in (*effects, *changes.values())), None)


def first_difference(theirs: Path, ours: Path) -> Difference | None:
    if ours.error:
        return Difference(None, "the drop-in raises an error where it does not", agreed=OURS_FAILS)
    if theirs.has_joined != ours.has_joined:
        if theirs.has_joined:
            return Difference(None, "it makes a group, and the drop-in does not")
        return Difference(None, "the drop-in makes a group, and it does not")
    found = (
        in_effects(_other_effects(theirs), _other_effects(ours)),
        *_in_group(theirs, ours),
        *_in_changes(theirs, ours),
        in_result(theirs, ours),
    )
    return next(filter(None, found), None)


def remarks(theirs: Path, ours: Path) -> Iterator[str]:
    if PRINT in ours.changes and PRINT not in theirs.changes and theirs.has_joined:
        yield "The drop-in mutes print on the ranks other than 0."
    if theirs.choices.get(job.LAUNCHER) and any(place[-1] in job.ADDRESS for place in _public_changes(theirs)):
        yield "Under Slurm and MPI, the drop-in may use another address. To choose, set MASTER_ADDR and MASTER_PORT."
    if "device" in fields(ours) - fields(theirs):
        yield 'The drop-in also sets args.device, to the device of this rank, such as "cuda:1".'
    if _asks_for_another_backend(theirs, ours):
        yield "The drop-in uses nccl with a GPU, and gloo without. To choose, set RANKWISE_BACKEND and RANKWISE_DEVICE."


def makes_a_torch_device(path: Path) -> bool:
    return _DEVICE in path.changes and head(path.changes[_DEVICE].term) == "device"


def fields(path: Path) -> set[str]:
    return {place[2] for place in path.changes if place[:2] == ("attr", _ARGS)}


def private_state(path: Path) -> set[str]:
    return {place[-1] for place in path.outside_changes() if _is_private(place)}


def _is_private(place: Term) -> bool:
    return bool(head(place) == "global" or place[-1] in _UNREAD_BY_MOST)


def _public_changes(path: Path) -> dict[Term, Step]:
    """Without a variable of the launcher that is set to what it was."""
    return {
        place: step
        for place, step in path.outside_changes().items()
        if not _is_private(place) and step.term != ("text", ("variable", place[-1]))
    }


def _other_effects(path: Path) -> list[Step]:
    def is_usual(effect: Term) -> bool:
        match effect:
            case ("call", ("name", name) | ("attr", _, name), arguments, keywords):
                is_log = name.rpartition(".")[2] in ("info", "debug") and "log" in repr(effect[1]).lower()
                is_print = name == "print" and dict(keywords[1:]).get("file") in (None, ("name", "sys.stderr"))
                return is_log or is_print or (name == "os.system" and arguments[1:] == ("nvidia-smi -L",))
        return effect in (WAIT, MESSAGE) or head(effect) in ("join", "select")

    return [step for step in path.effects if not is_usual(step.term)]


def _options(path: Path) -> dict[str, Term]:
    return next((dict(step.term[1][1:]) for step in path.effects if head(step.term) == "join"), {})


def _in_group(theirs: Path, ours: Path) -> Iterator[Difference]:
    for effect, line in theirs.effects:
        if head(effect) == "select" and not _is_own_gpu(theirs, effect[1]):
            yield Difference(line, "may select another GPU than the drop-in")
        if head(effect) == "join":
            yield from (Difference(line, problem) for problem in _problems_with_options(theirs, ours))


def _is_own_gpu(path: Path, device: Term) -> bool:
    index = job.of_the_launcher(path, LOCAL_RANK)
    name = terms.text("cuda:", index)
    return device in (index, LOCAL_RANK, name, ("device", name), ("attr", _ARGS, "local_rank"))


def _problems_with_options(theirs: Path, ours: Path) -> Iterator[str]:
    options, our_options = _options(theirs), _options(ours)
    if options.pop("rank", None) != job.of_the_job(theirs, RANK):
        yield "may join with another rank than the launcher's"
    if options.pop("world_size", None) not in (job.of_the_job(theirs, SIZE), _GIVEN_SIZE):
        yield "may join with another size than the launcher's"
    if options.pop("init_method", None) not in (None, "env://", ("attr", _ARGS, "dist_url")) and _is_told_where(theirs):
        yield "meets at another address than the launcher's"
    limit = our_options.pop("timeout", DEFAULT_TIMEOUT)
    if _seconds(options.pop("timeout", None)) > limit:
        yield f"may allow a longer wait than the drop-in ({limit:.0f} s). Move its timeout to RANKWISE_TIMEOUT"
    selects_gpu = any(head(step.term) == "select" for step in theirs.effects)
    wants_gloo_on_a_gpu = selects_gpu and options.get("backend") == "gloo"
    if _asks_for_another_backend(theirs, ours) and (_our_backend(ours) or wants_gloo_on_a_gpu):
        yield "may choose another backend than the drop-in"
    if options | {"backend": None} != our_options | {"backend": None}:
        yield "gives torch other options than the drop-in"


def _is_told_where(path: Path) -> bool:
    """Under the other launchers, ours finds an address itself, and any is as good as the copy's."""
    return bool(path.choices.get(job.LAUNCHER) == "torchrun")


def _is_from_args(term: Term) -> bool:
    return any(head(part) == "attr" and part[1] == _ARGS for part in terms.walk(term))


def _our_backend(ours: Path) -> Term:
    backend = _options(ours).get("backend")
    return None if ours.choices.get(("is none", backend)) else backend


def _asks_for_another_backend(theirs: Path, ours: Path) -> bool:
    backend = _options(theirs).get("backend")
    if not theirs.has_joined or backend == _options(ours).get("backend"):
        return False
    is_on_cpu = theirs.choices.get(job.HAS_GPU) is False or theirs.choices.get(_DEVICE) == "cpu"
    is_our_default = backend == "nccl" or (backend == "gloo" and is_on_cpu)
    return bool(_our_backend(ours)) or not is_our_default


def _seconds(timeout: Term) -> float:
    match timeout:
        case None:
            return 0
        case ("call", ("name", "datetime.timedelta"), ("list", *given), ("dict", *named)):
            try:
                return timedelta(*given, **dict(named)).total_seconds()
            except (TypeError, OverflowError):  # It is no constant.
                pass
    return float("inf")


def _in_changes(theirs: Path, ours: Path) -> Iterator[Difference]:
    for place, (term, line) in _public_changes(theirs).items():
        if place[-1] in job.ADDRESS and (_is_told_where(theirs) or _is_from_args(term)):
            yield Difference(line, "meets at another address than the launcher's")
        elif place not in ours.changes:
            yield Difference(line, DOES_MORE, agreed=SAME_EFFECTS)
        elif (place[-1], term) in _AS_GOOD:
            continue
        elif not terms.matches(term, ours.changes[place].term):
            action = "changes print in another way" if place == PRINT else "may set another value"
            yield Difference(line, f"{action} than the drop-in", agreed=SAME_EFFECTS)
