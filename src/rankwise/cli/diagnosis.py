"""What the doctor has found, and what is wrong with it. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rankwise.messages import rank_table, ranks_by


@dataclass(frozen=True)
class Claim:
    """What one launcher's variables say of this process."""

    name: str
    rank: int
    world_size: int
    variables: Mapping[str, str]


@dataclass(frozen=True)
class RankFacts:
    """What one process knows of itself. The first three are None as far as it could not join."""

    rank: int | None
    node_rank: int | None
    device: str | None
    host: str
    interface: str | None
    cores: Sequence[int]
    versions: Mapping[str, str]
    settings: Mapping[str, str]
    device_name: str | None = None


@dataclass(frozen=True)
class Collective:
    """An all_reduce on the default group."""

    backend: str
    correct: bool
    latency_ms: float
    megabytes_per_second: float | None
    """None at one rank, where nothing travels."""


@dataclass(frozen=True)
class Facts:
    launcher: Claim | None
    """None if the variables make no sense."""
    overruled: Sequence[Claim]
    ranks: Sequence[RankFacts]
    """Only this process, if the job did not form."""
    interfaces: Mapping[str, Sequence[str]]
    collective: Collective | None = None
    complaints: Sequence[str] = ()
    """What start-up has said. Each holds its own remedy."""


@dataclass(frozen=True)
class Diagnosis:
    problems: Sequence[str]
    notes: Sequence[str]
    """Worth knowing, but the job would run."""


def diagnose(facts: Facts) -> Diagnosis:
    joined = [process for process in facts.ranks if process.device is not None]
    problems = [*facts.complaints, *_different_versions(joined)]
    if facts.collective and not facts.collective.correct:
        problems.append(
            f"An all_reduce over {facts.collective.backend} gave a wrong sum. Do not train here: "
            "show this report to whoever runs these machines."
        )
    return Diagnosis(problems, _crowded_nodes(joined))


def _different_versions(ranks: Sequence[RankFacts]) -> list[str]:
    hosts = {rank: process.host for rank, process in enumerate(ranks)}
    problems = []
    for name in dict.fromkeys(name for process in ranks for name in process.versions):
        versions = [(rank, process.versions.get(name, "none")) for rank, process in enumerate(ranks)]
        if len(ranks_by(versions)) > 1:
            problems.append(
                f"The ranks have different versions of {name}.\n{rank_table(versions, hosts)}\n"
                "Use the same environment on every host."
            )
    return problems


def _crowded_nodes(ranks: Sequence[RankFacts]) -> list[str]:
    for node in ranks_by((rank, process.node_rank) for rank, process in enumerate(ranks)).values():
        cores = {core for rank in node for core in ranks[rank].cores}
        if len(cores) < len(node):  # One note is enough.
            return [
                f"{len(node)} ranks share {len(cores)} core(s) on {ranks[node[0]].host}. Ask for more, as with "
                "srun's --cpus-per-task or mpirun's --bind-to none."
            ]
    return []
