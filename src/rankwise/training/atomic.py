"""Replacing a file so that a reader, or a crash, finds either the old one or the new one, whole."""

import contextlib
import glob
import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields the path to write to. It takes the place of `path` if the block ends well."""
    target = Path(path).resolve()  # A link keeps pointing where it did.
    if target.exists() and not target.is_file():  # The rename would replace a device or a pipe.
        raise FileExistsError(f"{path} exists, and is not a regular file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name[:100]}.{socket.gethostname()[:64]}."
    _remove_abandoned(target.parent, prefix)
    draft = target.with_name(f"{prefix}{os.getpid()}.part")
    try:
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        if error.errno and not error.filename:  # A failed write does not say where.
            error.filename = os.fspath(path)
        raise
    finally:
        draft.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Not every system can sync a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """A process that was killed while it wrote has left a draft, which may be large."""
    for draft in folder.glob(f"{glob.escape(prefix)}*.part"):
        pid = draft.name.removeprefix(prefix).removesuffix(".part")
        if pid.isdigit() and not psutil.pid_exists(int(pid)):
            draft.unlink(missing_ok=True)
