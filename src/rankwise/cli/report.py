"""The doctor's report, as text and as JSON. Pure."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from rankwise.cli.diagnosis import Claim, Collective, Diagnosis, Facts, RankFacts
from rankwise.messages import table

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
        _claim("Launcher", facts.launcher) if facts.launcher else "Launcher: unknown",
        *(_claim("Overruled", claim) for claim in facts.overruled),
        "Settings\n" + _variables(settings) if settings else "",
        "Versions: " + ", ".join(f"{name} {version}" for name, version in own.versions.items()),
        ("Ranks\n" if own.device else "This process, which could not join a job\n") + _ranks(facts.ranks),
        _collective(facts.collective) if facts.collective else _interfaces(own.host, facts.interfaces),
        *(_finding("Note", note) for note in diagnosis.notes),
        *(_finding("Problem", problem) for problem in diagnosis.problems),
        "" if diagnosis.problems else "No problem found.",
    ]
    return "\n\n".join(filter(None, sections))


def _claim(title: str, claim: Claim) -> str:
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
