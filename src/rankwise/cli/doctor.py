"""`rankwise doctor`: join the job that a script would join, and gather facts about it."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import socket
import statistics
import sys
import textwrap
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

import torch
import torch.distributed as dist

from rankwise import __version__, runtime
from rankwise.collectives.agreement import all_ranks, barrier
from rankwise.collectives.objects import broadcast, gather_object
from rankwise.errors import RankwiseError
from rankwise.launchers import Placement
from rankwise.launchers.detection import notice_before_meeting
from rankwise.launchers.inherited import launcher_placement
from rankwise.launchers.registry import claims
from rankwise.launchers.variables import Variables
from rankwise.lifecycle import accelerators, init
from rankwise.messages import rank_table, ranks_by, summarize, table
from rankwise.rendezvous import devices, network
from rankwise.runtime import World

# Besides the variables that a launcher is known by, nothing else of the environment is shown.
_SETTINGS = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS"),
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"),
    *("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_IB_DISABLE", "NCCL_IB_HCA", "NCCL_P2P_DISABLE", "NCCL_DEBUG"),
    *("RANKWISE_DEVICE", "RANKWISE_BACKEND", "RANKWISE_TIMEOUT", "RANKWISE_STARTUP_TIMEOUT"),
    *("RANKWISE_STALL_WARNING", "RANKWISE_ALLOW", "RANKWISE_MEETING_DIR", "RANKWISE_SHARE_GPU"),
)
_TIMEOUT = 60.0  # Someone is watching, so less than a training job has.
_LARGE = 1 << 22  # floats


def examine(*, as_json: bool) -> int:
    """Print the report, and return the exit code. Rank 0 prints for a job. If none forms, every process does."""
    facts, placement = _facts_before_joining()
    if placement is None:
        return _report(facts, as_json)
    env = Variables(os.environ)
    try:
        with init(
            timeout=None if "RANKWISE_TIMEOUT" in env else _TIMEOUT,
            startup_timeout=None if "RANKWISE_STARTUP_TIMEOUT" in env else _TIMEOUT,
            placement=replace(placement, notice=None),
        ) as job:
            own = replace(facts.ranks[0], node_rank=job.node_rank, device=str(job.device), interface=_interface())
            own = replace(own, rank=job.rank, device_name=devices.name_of(job.device))
            # One step at a time, so that the report of a failure has all that was found before it.
            notices = meeting.notices if (meeting := runtime.current().meeting) else ()
            key = meeting.key.source if meeting and job.size > 1 else None
            facts = replace(facts, ranks=[own], complaints=[*facts.complaints, *notices], key=key)
            facts = replace(facts, ranks=gather_object(own) or [own])
            facts = replace(facts, collective=_try_collective(job))
            # Launchers end the whole job when one rank fails, so nobody leaves before the report is out.
            code = broadcast(_report(facts, as_json) if job.rank == 0 else None)
    except (RuntimeError, OSError) as error:
        return _report(_with_error(facts, error), as_json)
    return code or 0


def _report(facts: Facts, as_json: bool) -> int:
    diagnosis = diagnose(facts)
    sys.stdout.write((render_json if as_json else render_text)(facts, diagnosis) + "\n")
    sys.stdout.flush()
    return 1 if diagnosis.problems else 0


def _with_error(facts: Facts, error: Exception) -> Facts:
    text = str(error)
    if not isinstance(error, RankwiseError):
        text = f"{summarize(error)}\nIf the backend is nccl, run again with NCCL_DEBUG=INFO to see what it tried."
    return replace(facts, complaints=[*facts.complaints, text])


def _facts_before_joining() -> tuple[Facts, Placement | None]:
    env = Variables(os.environ)
    own = RankFacts(
        rank=None,
        node_rank=None,
        device=None,
        host=socket.gethostname(),
        interface=env.text("GLOO_SOCKET_IFNAME"),
        cores=sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)),
        versions=_versions(),
        settings={name: value for name in _SETTINGS if (value := env.text(name))},
    )
    facts = Facts(None, [_claim(each) for each in claims(os.environ)], [own], network.interfaces())
    try:
        placement = launcher_placement()
    except RankwiseError as error:
        return _with_error(facts, error), None
    return replace(
        facts,
        launcher=_claim(placement),
        # torchrun's RANK and WORLD_SIZE are no second opinion.
        overruled=[claim for claim in facts.overruled if not claim.variables.keys() <= placement.variables.keys()],
        ranks=[replace(own, rank=placement.rank)],
        complaints=[notice] if (notice := notice_before_meeting(placement)) else [],
    ), placement


def _claim(placement: Placement) -> Claim:
    # Vertex AI's holds the job's whole specification, its arguments and variables included.
    shown = {name: "(not shown)" if name == "CLUSTER_SPEC" else value for name, value in placement.variables.items()}
    return Claim(placement.launcher, placement.rank, placement.world_size, shown)


def _versions() -> dict[str, str]:
    versions = {
        "python": platform.python_version(),
        "torch": torch.__version__,
        "rankwise": __version__,
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
    }
    if dist.is_available() and dist.is_nccl_available():
        with contextlib.suppress(AttributeError, RuntimeError):
            versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return {name: str(version) for name, version in versions.items() if version}


def _interface() -> str | None:
    """gloo's: the one it was given, or else the one with the address of this host's name."""
    return os.environ.get("GLOO_SOCKET_IFNAME") or network.interface_of_own_name()


def _try_collective(job: World) -> Collective | None:
    if not dist.is_available():
        return None
    latency, small_is_right = _time_sum(1, 20, job)
    seconds, large_is_right = _time_sum(_LARGE, 3, job)
    speed = 4 * _LARGE / seconds / 1e6 if job.size > 1 else None
    return Collective(job.backend, all_ranks(small_is_right and large_is_right), 1000 * latency, speed)


def _time_sum(count: int, repeats: int, job: World) -> tuple[float, bool]:
    """The median time of a sum of `count` floats over the ranks, and whether it was always right."""
    is_on_device = accelerators.are_in_use(job)

    def measure() -> tuple[float, bool]:
        seconds, correct = [], True
        for _ in range(repeats):
            ones = torch.ones(count, device=job.device if is_on_device else "cpu")
            barrier()
            start = time.perf_counter()
            dist.all_reduce(ones)
            ones[0].item()  # Waits for the device.
            seconds.append(time.perf_counter() - start)
            correct &= bool((ones == job.size).all())
        return statistics.median(seconds), correct

    if not is_on_device:
        return measure()
    limit = runtime.current().communicators.timeout / 2  # At the timeout, nccl ends the process.
    return accelerators.wait_for(runtime.current(), f"to sum {count:,} floats", measure, limit, limit)


# What the doctor has found, and what is wrong with it. Pure.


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
    key: str | None = None
    """Where the key by which the ranks know each other is from."""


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


# The doctor's report, as text and as JSON. Pure.

_MOST_RANKS = 64
_LONGEST_VALUE = 100


def render_json(facts: Facts, diagnosis: Diagnosis) -> str:
    """One line, so that the reports of several processes can be told apart."""
    found = {name: value for name, value in asdict(facts).items() if name != "complaints"}
    return json.dumps({"healthy": not diagnosis.problems, **asdict(diagnosis), **found})


def render_text(facts: Facts, diagnosis: Diagnosis) -> str:
    own = facts.ranks[0]
    shown = facts.launcher.variables if facts.launcher else {}
    settings = {name: value for name, value in own.settings.items() if name not in shown}
    sections = [
        _describe_claim("Launcher", facts.launcher) if facts.launcher else "Launcher: unknown",
        *(_describe_claim("Overruled", claim) for claim in facts.overruled),
        "Settings\n" + _variables(settings) if settings else "",
        "Versions: " + ", ".join(f"{name} {version}" for name, version in own.versions.items()),
        ("Ranks\n" if own.device else "This process, which could not join a job\n") + _ranks(facts.ranks),
        f"The ranks have met with {facts.key}." if facts.key else "",
        _collective(facts.collective) if facts.collective else _interfaces(own.host, facts.interfaces),
        *(_finding("Note", note) for note in diagnosis.notes),
        *(_finding("Problem", problem) for problem in diagnosis.problems),
        "" if diagnosis.problems else "No problem found.",
    ]
    return "\n\n".join(filter(None, sections))


def _describe_claim(title: str, claim: Claim) -> str:
    return f"{title}: {claim.name} (rank {claim.rank} of {claim.world_size})\n{_variables(claim.variables)}".rstrip()


def _variables(variables: Mapping[str, str]) -> str:
    return "\n".join(
        f"  {name}={value[:_LONGEST_VALUE]}{' ...' * (len(value) > _LONGEST_VALUE)}"
        for name, value in variables.items()
    )


def _ranks(ranks: Sequence[RankFacts]) -> str:
    named = [f"{each.device} ({each.device_name})" if each.device_name else each.device for each in ranks]
    rows = [
        (each.rank, each.host, device, each.interface, len(each.cores))
        for each, device in zip(ranks, named, strict=True)
    ]
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    return table([("rank", "host", "device", "interface", "cores"), *cells], most=_MOST_RANKS + 1)


def _collective(collective: Collective) -> str:
    speed = collective.megabytes_per_second
    return (
        f"all_reduce over {collective.backend}: the sum is {'right' if collective.correct else 'wrong'}, "
        f"latency {collective.latency_ms:.2f} ms" + (f", bandwidth {speed:,.0f} MB/s" if speed else "")
    )


def _interfaces(host: str, interfaces: Mapping[str, Sequence[str]]) -> str:
    rows = [(name, " ".join(addresses)) for name, addresses in interfaces.items() if addresses]
    return f"Interfaces of {host}\n{table(rows, most=16)}"


def _finding(title: str, text: str) -> str:
    return f"{title}: {textwrap.indent(text, '  ').lstrip()}"
