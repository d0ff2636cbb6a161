"""Rank 0's address, left in a shared folder, for launchers that offer a job id but no channel."""

import contextlib
import hashlib
import os
from pathlib import Path

from rankwise.launchers.variables import Variables
from rankwise.paths import local_path


def path_for(job_id: str) -> Path:
    folder = Variables(os.environ).parse("RANKWISE_MEETING_DIR", local_path) or local_path("~/.cache/rankwise")
    return folder / hashlib.sha256(job_id.encode()).hexdigest()[:24]


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(text)
    draft.replace(path)


def read(path: Path) -> str:
    try:
        # Listing the folder makes NFS forget that the file was missing a moment ago.
        return path.read_text() if path.name in os.listdir(path.parent) else ""
    except (OSError, ValueError):
        return ""


def remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
