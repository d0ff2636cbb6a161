"""`rankwise migrate`: show, or make, the change that swaps a repo's pasted files. It loads no torch."""

import gc
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from rankwise.messages import notify, printable
from rankwise.migration import drop_ins, editing
from rankwise.migration.hints import ADVICE, Hint, find_hints
from rankwise.migration.plan import Swap, can_go, plan_swaps
from rankwise.migration.repo import Repo

SAFE, NEEDS_THE_USER, NOT_FOUND = 0, 1, 2

_STATUS_NAMES = {SAFE: "safe", NEEDS_THE_USER: "needs_user", NOT_FOUND: "not_found"}
_MOST_NAMED, _MOST_LINES = 3, 25
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0e-\x1f\x7f-\x84\x86-\x9f]|\r(?!\n)")


def migrate(path: str, forced: Sequence[str], *, writes: bool, as_json: bool) -> int:
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if not path or not os.path.exists(target):
        notify(f"There is no folder or file {path!r}. Give the folder of a repo.")
        return NOT_FOUND
    gc.disable()  # The syntax trees are no garbage, and looking through them would double the time.
    try:
        repo = Repo(target if target.is_dir() else _repo_around(target))
        swaps = plan_swaps(repo, None if target.is_dir() else target.relative_to(repo.root).as_posix(), forced)
        hints = find_hints(repo, swaps)
    finally:
        gc.enable()
    for name in forced:
        if not any(name in (*swap.going, *swap.staying, *swap.source.imports) for swap in swaps):
            notify(
                f"No pasted file in {path!r} has {name!r}, so nothing was changed. Leave --swap out to see the names."
            )
            return NOT_FOUND
    status = _status(swaps)
    diff = "".join(map(editing.unified_diff, swaps))
    if writes:
        editing.write(repo.root, swaps)
    if as_json:
        facts = {
            "status": _STATUS_NAMES[status],
            "written": writes and bool(diff),
            "files": [_as_json(swap) for swap in swaps],
            "hints": [{**hint._asdict(), "advice": ADVICE[hint.rule]} for hint in hints],
            "read": len(repo),
            "skipped": {reason: len(paths) for reason, paths in repo.skipped.items()},
            "diff": diff,
        }
        print(json.dumps(facts))
    else:
        report = [
            *(line for swap in swaps for line in _describe(swap)),
            *_describe_hints(hints),
            *_describe_reading(repo),
        ]
        report.append(_conclusion(status, changes=bool(diff), writes=writes))
        text = _CONTROL.sub(lambda found: printable(found[0]), diff and f"{diff}\n") + "\n".join(report) + "\n"
        # As bytes, so that the diff keeps the file's line ends.
        sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
    return status


def _status(swaps: Sequence[Swap]) -> int:
    if not swaps:
        return NOT_FOUND
    return NEEDS_THE_USER if any(swap.staying for swap in swaps) else SAFE


def _repo_around(file: Path) -> Path:
    """The git repository that has the file, or else its folder. The file's callers are looked for there."""
    return next((folder for folder in file.parents if (folder / ".git").exists()), file.parent)


def _as_json(swap: Swap) -> dict[str, Any]:
    lines = {name: node.lineno for name, node in swap.source.definitions.items()}
    return {
        "file": swap.source.path,
        "module": swap.module,
        "replaced": [
            {"name": name, "line": lines[name], "differences": list(differences)}
            for name, differences in swap.going.items()
        ],
        "kept": [
            {"name": name, "line": lines[name], "reason": "; ".join(reasons)} for name, reasons in swap.staying.items()
        ],
        "unused": list(swap.unused),
    }


def _describe(swap: Swap) -> Iterator[str]:
    source, file = swap.source, printable(swap.source.path)
    if total := len(swap.going) + len(swap.staying):
        yield f"{file}: {swap.module} replaces {len(swap.going)} of {total}."
    else:
        yield f"{file}: uses {swap.module} already."
    for name, differences in swap.going.items():
        yield from (f"  {name}: {difference}" for difference in differences)
    for name, reasons in swap.staying.items():
        node = source.definitions[name]
        yield f"  {file}:{node.lineno}: {name} stays:"
        yield from (f"    - {printable(reason)}." for reason in reasons)
        if can_go(source, name, swap.module):
            lines = decode_source(source.content).split("\n")[node.lineno - 1 : node.end_lineno]
            yield from (f"      | {printable(line.expandtabs(4))}".rstrip() for line in lines[:_MOST_LINES])
            yield from [f"      | ... and {len(lines) - _MOST_LINES} more lines"] * (len(lines) > _MOST_LINES)
            yield f"    The drop-in is {drop_ins.describe(swap.module, name)}"
            yield f"    If that is what you want, add --swap {name}."
    if swap.unused:
        yield f"  Nothing uses these any more, so you can delete them: {', '.join(swap.unused)}."


def _describe_hints(hints: Sequence[Hint]) -> Iterator[str]:
    for rule, advice in ADVICE.items():
        if places := [f"  {printable(hint.file)}:{hint.line}" for hint in hints if hint.rule == rule]:
            yield from ("", f"The drop-ins do not fix this. {advice}", *places)


def _describe_reading(repo: Repo) -> Iterator[str]:
    yield f"\nRead {len(repo)} Python file(s)."
    for reason, paths in sorted(repo.skipped.items()):
        names = ", ".join(paths[:_MOST_NAMED]) + (", ..." if paths[_MOST_NAMED:] else "")
        yield f"Skipped {len(paths)} ({reason}): {printable(names)}"


def _conclusion(status: int, *, changes: bool, writes: bool) -> str:
    if status == NOT_FOUND:
        return "Found no pasted distributed file. For reports of hangs, put `rankwise watch` before your command."
    staying = "Some definitions stay, for you to look at. " if status == NEEDS_THE_USER else ""
    if not changes:
        return f"{staying}Nothing to change."
    action = "The change is written." if writes else "Add --write to apply it."
    action = f"It makes rankwise a dependency of the repo. {action}"
    return f"{staying}The rest is safe to swap. {action}" if staying else f"Safe to swap. {action}"
