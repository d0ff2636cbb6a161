"""A repo's Python files, read but never imported."""

import ast
import functools
import os
import re
import stat
import symtable
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from rankwise.migration.source import Defined, Source

LARGEST_FILE = 1_000_000
_MOST_HOPS = 4
_NOT_ITS_CODE = ("node_modules", "__pycache__", ".git", ".hg", ".svn", ".tox", ".eggs", ".ipynb_checkpoints")


class Repo:
    """Only the files that mention a word of interest get a syntax tree, since building those takes most of the time."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.skipped: dict[str, list[str]] = defaultdict(list)
        """The paths, by reason."""
        self._contents = dict(self._read_all())
        self._sources: dict[str, Source | None] = {}

    def __len__(self) -> int:
        return len(self._contents)

    def mentioning(self, *patterns: str, word: str = "") -> Iterator[Source]:
        """The files in which all the regular expressions match, and that have the whole `word`."""
        whole = [rf"{re.escape(word)}\b(?<!\w{re.escape(word)})"] if word.isascii() and word else []
        return self._parsed(self._paths_with((*whole, *patterns)))

    @functools.cache  # noqa: B019 - A run has one repo.
    def _paths_with(self, patterns: tuple[str, ...]) -> list[str]:
        searches = [re.compile(pattern.encode()).search for pattern in patterns]
        return [path for path, text in self._contents.items() if all(search(text) for search in searches)]

    def resolve(self, dotted: str, importer: Source) -> Defined | str | None:
        """The definition that a dotted name leads to, or its name in rankwise. None unless exactly one file fits."""
        for _ in range(_MOST_HOPS):
            module, _, name = dotted.rpartition(".")
            files = list(self._parsed(self._files_of(module or ".", PurePosixPath(importer.path))))
            match files[0].bindings.get(name) if len(files) == 1 else None:
                case [ast.FunctionDef() as function]:
                    return Defined(files[0], function)
                case [str(dotted)] if dotted.startswith("rankwise."):
                    return dotted
                case [str(dotted)]:
                    importer = files[0]
                case _:
                    break
        return None

    @functools.cache  # noqa: B019 - A run has one repo.
    def _files_of(self, module: str, importer: PurePosixPath) -> list[str]:
        """Any folder above the importing file may be on `sys.path`."""
        parts = module.lstrip(".").split(".")
        levels_up = len(module) - len(module.lstrip("."))
        folders = list(importer.parents)[levels_up - 1 : levels_up] if levels_up else importer.parents
        paths = (f"{folder.joinpath(*parts)}{ending}" for folder in folders for ending in (".py", "/__init__.py"))
        return [path for path in paths if path in self._contents]

    def _parsed(self, paths: list[str]) -> Iterator[Source]:
        for path in paths:
            if path not in self._sources:
                try:
                    self._sources[path] = Source(path, self._contents[path])
                except (RecursionError, MemoryError):
                    self._sources[path] = None
                    self.skipped["syntax error"].append(path)
            if source := self._sources[path]:
                yield source

    def _read_all(self) -> Iterator[tuple[str, bytes]]:
        for folder, folders, files in os.walk(
            self.root, onerror=lambda error: self._skip(error.filename, "unreadable")
        ):
            folders[:] = sorted(name for name in folders if self._is_entered(Path(folder, name)))
            for file in (Path(folder, name) for name in sorted(files) if name.endswith(".py")):
                if not self._is_link(file) and (content := self._read(file)) is not None:
                    yield file.relative_to(self.root).as_posix(), content

    def _skip(self, path: Path | str, reason: str) -> None:
        self.skipped[reason].append(Path(path).relative_to(self.root).as_posix())

    def _is_entered(self, folder: Path) -> bool:
        if self._is_link(folder):
            return False
        if _is_virtual_environment(folder):
            self._skip(folder, "virtual environment")
            return False
        return folder.name not in _NOT_ITS_CODE

    def _is_link(self, path: Path) -> bool:
        """What a link inside the repo leads to is read under its own name."""
        if not os.path.islink(path):
            return False
        if not Path(os.path.realpath(path)).is_relative_to(self.root):
            self._skip(path, "link out of the repo")
        return True

    def _read(self, file: Path) -> bytes | None:
        try:
            status = file.stat()
            if not stat.S_ISREG(status.st_mode):  # Reading a pipe would never end.
                problem = "unreadable"
            elif status.st_size > LARGEST_FILE:
                problem = "larger than 1 MB"
            else:
                content = file.read_bytes()
                _check_syntax(content)
                return content
        except OSError:
            problem = "unreadable"
        except UnicodeError:
            problem = "not UTF-8"
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            problem = "syntax error"
        self._skip(file, problem)
        return None


def _is_virtual_environment(folder: Path) -> bool:
    has_marker = any(os.path.exists(folder / each) for each in ("pyvenv.cfg", "conda-meta"))
    return has_marker or folder.name.endswith("-packages")


def _check_syntax(content: bytes) -> None:
    """`symtable` parses without making Python objects, which is several times as fast as `ast`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        symtable.symtable(content.decode("utf-8-sig"), "<repo>", "exec")
