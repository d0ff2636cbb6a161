"""The table of copies that were compared with the drop-ins. docs/design.md says how to add a row."""

import csv
import functools
from pathlib import Path
from typing import NamedTuple

from rankwise.migration import drop_ins
from rankwise.migration.hashing import identify
from rankwise.migration.repo import Repo
from rankwise.migration.source import Defined

TABLE = Path(__file__).with_name("known_copies.csv")

DIFFERENCES = {
    "address": "Under Slurm and MPI, the drop-in may use another address. To choose, set MASTER_ADDR and MASTER_PORT.",
    "before_joining": "Before a group exists, the drop-in gives the launcher's number, and not 0 or 1.",
    "dim": "The drop-in joins along dim, which the copy ignores.",
    "every_rank": "The drop-in gives the result on every rank, and not on rank 0 alone.",
    "gpu_index": 'The drop-in names the current GPU by its index, as in "cuda:0".',
    "local_size": "The drop-in always counts this node's ranks. It needs no set-up, and does not read LOCAL_SIZE.",
    "mpi": "The drop-in also takes the processes that mpirun starts for one job.",
    "mutes": "The drop-in mutes print on the ranks other than 0.",
    "reads_itself": "With the drop-in, each rank reads the file itself, so every node needs to see it.",
    "shows_gpus": "The drop-in selects this rank's GPU, and does not hide the others.",
    "sorts": "The drop-in sorts the keys.",
    "tmpdir": "The drop-in does not use tmpdir, and loses no result if the parts differ in length.",
}
"""What a user can notice after the swap, by the word that stands for it in a row."""
REASONS = {
    "counts_nodes": "it takes args.rank and args.world_size to count nodes, and the drop-in does not",
    "horovod": "it can use Horovod, and the drop-in cannot",
    "long_timeout": "it gives torch a longer timeout than the drop-in. Set RANKWISE_TIMEOUT before you swap it",
    "other_meaning": "it has the drop-in's name, but does something else",
    "other_parameters": "one of its methods has other parameters than the drop-in's",
    "sweep": "the drop-in joins under more launchers. If you use srun to start separate runs, as in a sweep, the "
    "drop-in would merge them into one job",
    "training_stats": "it also sets up training_stats. If you swap it, call init_multiprocessing after it",
}
"""Why a copy stays, by the word that stands for it in a row."""


class Verdict(NamedTuple):
    notes: frozenset[str]
    """Keys of DIFFERENCES and REASONS."""
    unshared: frozenset[str]
    """The fields of `args` and the variables that only one of the copy and the drop-in sets."""


def look_up(repo: Repo, defined: Defined, module: str) -> Verdict | None:
    return _rows(repo).get((identify(repo, defined).hash, module))


def is_vouched_for(repo: Repo, helper: Defined, module: str) -> bool:
    """Whether a helper does what a row takes it to do: the same as the drop-in of its name."""
    modules = [module] if helper.node.name in drop_ins.names_of(module) else drop_ins.MODULES
    verdicts = (look_up(repo, helper, each) for each in modules)
    return any(verdict and not verdict.notes & REASONS.keys() for verdict in verdicts)


@functools.cache
def _rows(_: Repo) -> dict[tuple[str, str], Verdict]:
    """They are read once for each repo."""
    with TABLE.open(newline="") as file:
        rows = list(csv.DictReader(file))
    return {
        (row["hash"], f"rankwise.compat.{family}".removesuffix(".base")): Verdict(
            frozenset(row["notes"].split()), frozenset(row["unshared"].split())
        )
        for row in rows
        for family in row["families"].split()
    }
