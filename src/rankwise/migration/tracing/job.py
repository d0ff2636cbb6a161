"""The job that a function is traced in: its launcher's variables, its group, and this rank's place."""

from rankwise.migration.tracing import terms
from rankwise.migration.tracing.conditions import is_equal, is_none
from rankwise.migration.tracing.paths import Path, Raises, Unsure
from rankwise.migration.tracing.terms import GPUS, LOCAL_RANK, LOCAL_SIZE, RANK, SIZE, WORLD, Term

LAUNCHER, PLACE, HAS_GROUP, HAS_GPU = ("launcher",), ("place",), ("has a group",), ("has a gpu",)
ENVIRON = ("name", "os.environ")
ADDRESS = ("MASTER_ADDR", "MASTER_PORT")

_NODE_GROUP = ("global", "_LOCAL_PROCESS_GROUP")
_SLURM_FACTS = "JOB_ID JOBID NODELIST JOB_NODELIST STEP_NODELIST NNODES JOB_NUM_NODES TASKS_PER_NODE NODEID"
_VARIABLES: dict[str | None, dict[str, Term]] = {
    "torchrun": {"RANK": RANK, "WORLD_SIZE": SIZE, "LOCAL_RANK": LOCAL_RANK, "LOCAL_WORLD_SIZE": LOCAL_SIZE}
    | dict.fromkeys(ADDRESS),
    None: {},
    "srun": {"SLURM_PROCID": RANK, "SLURM_NTASKS": SIZE, "SLURM_NPROCS": SIZE, "SLURM_LOCALID": LOCAL_RANK}
    | {f"SLURM_{name}": None for name in _SLURM_FACTS.split()},
    "mpirun": {"OMPI_COMM_WORLD_RANK": RANK, "OMPI_COMM_WORLD_SIZE": SIZE, "OMPI_COMM_WORLD_LOCAL_RANK": LOCAL_RANK},
    "mpiexec": {"PMI_RANK": RANK, "PMI_SIZE": SIZE, "MPI_LOCALRANKID": LOCAL_RANK},
}
_OF_LAUNCHERS = {name for variables in _VARIABLES.values() for name in variables}
_CONSTANTS: dict[str, dict[Term, int]] = {
    "on another rank than 0": {},
    "on rank 0": {RANK: 0, LOCAL_RANK: 0},
    "with one rank": {RANK: 0, LOCAL_RANK: 0, SIZE: 1, LOCAL_SIZE: 1},
}


def launcher(path: Path) -> str | None:
    chosen: str | None = path.choose(LAUNCHER, list(_VARIABLES))
    return chosen


def has_group(path: Path) -> bool:
    return path.has_joined or bool(path.choose(HAS_GROUP))


def gpu_count(path: Path) -> Term:
    return GPUS if path.choose(HAS_GPU) else 0


def of_the_job(path: Path, number: Term) -> Term:
    """RANK, SIZE and so on, or the constant that it is on this path."""
    return _CONSTANTS[path.choose(PLACE, list(_CONSTANTS))].get(number, number)


def of_the_launcher(path: Path, number: Term) -> Term:
    path.has_read_the_rank |= number == RANK
    if launcher(path) is None and not has_group(path):
        return _CONSTANTS["with one rank"][number]
    return of_the_job(path, number)


def named_group(path: Path, group: Term) -> Term:
    """None stands for the whole job. Without a default group, torch raises."""
    if not has_group(path):
        raise Raises
    return None if group == WORLD or (group != _NODE_GROUP and is_none(path, group)) else group


def size_of(path: Path, group: Term) -> Term:
    group, size = named_group(path, group), of_the_job(path, SIZE)
    if group is None or size == 1:
        return size
    if group == _NODE_GROUP:
        return of_the_job(path, LOCAL_SIZE)
    return 1 if is_equal(path, ("members of", group), 1) else ("size of", group)


def rank_in(path: Path, group: Term) -> Term:
    group = named_group(path, group)
    if group is None or group == _NODE_GROUP:
        return of_the_job(path, LOCAL_RANK if group else RANK)
    return 0 if size_of(path, group) == 1 else ("rank in", group)


def variable(path: Path, name: Term) -> Term:
    """An environment variable's text, or None."""
    if not isinstance(name, str):
        raise Unsure("reads an environment variable whose name migrate cannot tell")
    path.names.add(name)
    if written := path.changes.get(("item", ENVIRON, name)):
        return written.term
    own = _VARIABLES[launcher(path)] if name in _OF_LAUNCHERS else {}
    if number := own.get(name):
        path.has_read_the_rank |= number == RANK
        return terms.text(of_the_job(path, number))
    may_be_set = name not in _OF_LAUNCHERS or (name in ADDRESS and launcher(path) is not None)
    return ("text", ("variable", name)) if name in own or (may_be_set and path.choose(("is set", name))) else None


def set_variable(path: Path, name: Term, text: Term) -> None:
    if isinstance(name, str):
        path.names.add(name)
    path.write(("item", ENVIRON, name), text)


def slurm_arithmetic(path: Path, operator: str, left: Term, right: Term) -> Term:
    """The size and the local size as some copies work them out, or None."""
    nodes = [("int", ("variable", f"SLURM_{name}")) for name in ("NNODES", "JOB_NUM_NODES")]
    tasks = ("int", ("item", ("text", ("variable", "SLURM_TASKS_PER_NODE")), 0))
    if operator == "Mult" and left in nodes and right == tasks:
        return of_the_job(path, SIZE)
    if operator == "FloorDiv" and right in nodes and left == of_the_job(path, SIZE):
        return of_the_job(path, LOCAL_SIZE)
    return None


def describe(path: Path) -> str:
    """The case that a path is about, as in "under srun, on rank 0"."""
    choices = path.choices
    parts = [
        f"under {choices[LAUNCHER] or 'plain python'}" if LAUNCHER in choices else None,
        "before a group exists" if choices.get(HAS_GROUP) is False and not path.has_joined else None,
        choices.get(PLACE),
    ]
    return ", ".join(filter(None, parts))
