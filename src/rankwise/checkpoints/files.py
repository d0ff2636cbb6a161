"""Writing a file so that a reader, or a crash, finds either the old one or the new one, whole."""

import contextlib
import errno
import glob
import os
import shutil
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import psutil
from zlib_ng import zlib_ng

_BYTES_AT_ONCE = 256 << 10  # They stay in the CPU's cache.
_CANNOT_RENAME = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV, errno.EBUSY)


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
    with naming(path):
        try:
            yield draft
            _sync(draft)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
        with contextlib.suppress(OSError):
            shutil.copymode(target, draft)
        move(draft, target)
    sync_folder(target.parent)


def move(draft: Path, target: Path) -> None:
    """On a mount that cannot rename, it copies. The draft then stays until the copy is whole."""
    try:
        draft.replace(target)
    except OSError as error:
        if error.errno not in _CANNOT_RENAME:
            draft.unlink(missing_ok=True)
            raise
        try:
            shutil.copyfile(draft, target)
            _sync(target)
        except OSError as failure:
            failure.strerror = f"{failure.strerror}. The new file is whole, as {draft}, but could not be copied"
            raise
        with contextlib.suppress(OSError):  # Some such mounts cannot delete either.
            draft.unlink()


def drafts_of(path: Path) -> list[Path]:
    target = path.resolve()
    return sorted(target.parent.glob(f"{glob.escape(f'.{target.name[:100]}.')}*.part"))


@contextlib.contextmanager
def creating(path: Path) -> Iterator[IO[bytes]]:
    """A new file, which is on the disk when the block has ended. It never opens one that someone else has made."""
    with naming(path), path.open("xb") as file:
        yield file
        file.flush()
        _sync_descriptor(file.fileno())


def size_and_crc32(file: Any, advance: Callable[[int], object]) -> tuple[int, int]:
    size, crc32, memory = 0, 0, memoryview(bytearray(_BYTES_AT_ONCE))
    while count := file.readinto(memory):
        size, crc32 = size + count, zlib_ng.crc32(memory[:count], crc32)
        advance(count)
    return size, crc32


def sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Not every system can.
        _sync(folder)


@contextlib.contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Add the path to an OSError that has none, as that of a failed write."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = os.fspath(path)
        raise


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        _sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def _sync_descriptor(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL):  # A mount that cannot.
            raise


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """A process that was killed while it wrote has left a draft, which may be large."""
    for draft in folder.glob(f"{glob.escape(prefix)}*.part"):
        pid = draft.name.removeprefix(prefix).removesuffix(".part")
        if pid.isdigit() and not psutil.pid_exists(int(pid)):
            draft.unlink(missing_ok=True)
