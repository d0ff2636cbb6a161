"""A repo's Python files, read but never imported."""

import ast
import contextlib
import functools
import os
import re
import symtable
import warnings
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import decode_source
from pathlib import Path, PurePosixPath

from rankwise.migration.source import Defined, Source

LARGEST_FILE = 1_000_000
_MOST_HOPS = 4
_REQUIREMENTS = re.compile(r".*requirements.*\.txt|env.*\.ya?ml|pyproject\.toml|setup\.(py|cfg)")
_NOT_ITS_CODE = ("node_modules", "__pycache__", ".git", ".hg", ".svn", ".tox", ".eggs", ".ipynb_checkpoints")


class Repo:
    """Only the files that mention a word of interest get a syntax tree, since building those takes most of the time."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.skipped: dict[str, list[str]] = defaultdict(list)
        """The paths, by reason."""
        self.requirements: dict[str, str] = {}
        """The text of the files that list dependencies, by path."""
        self._unparsed: dict[str, bytes] = {}
        self._contents = dict(self._read_all())
        self._sources: dict[str, Source | None] = {}

    def __len__(self) -> int:
        return len(self._contents)

    def mentioning(self, *patterns: str, word: str = "") -> Iterator[Source]:
        """The files in which all the regular expressions match, and that have the whole `word`."""
        return self._parsed(self._paths_with((_whole(word), *patterns) if word else patterns))

    def skipped_with(self, word: str) -> list[str]:
        """The files that have the whole `word`, and are too large or cannot be parsed."""
        return [path for path, text in self._unparsed.items() if re.search(_whole(word).encode(), text)]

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
                case [ast.FunctionDef() | ast.ClassDef() as definition]:
                    return Defined(files[0], definition)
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
                    self._sources[path], self._unparsed[path] = None, self._contents[path]
                    self.skipped["syntax error"].append(path)
            if source := self._sources[path]:
                yield source

    def _read_all(self) -> Iterator[tuple[str, bytes]]:
        for folder, folders, files in os.walk(
            self.root, onerror=lambda error: self._skip(error.filename, "unreadable")
        ):
            folders[:] = sorted(name for name in folders if self._is_entered(Path(folder, name)))
            for file in (Path(folder, name) for name in sorted(files) if _REQUIREMENTS.fullmatch(name)):
                with contextlib.suppress(OSError):
                    if file.is_file() and not file.is_symlink() and file.stat().st_size <= LARGEST_FILE:
                        self.requirements[file.relative_to(self.root).as_posix()] = file.read_text("utf-8", "replace")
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
            content = file.read_bytes() if file.is_file() else None  # Reading a pipe would never end.
        except OSError:
            content = None
        if content is None:
            self._skip(file, "unreadable")
        elif problem := _problem_of(content):
            self._skip(file, problem)
            self._unparsed[file.relative_to(self.root).as_posix()] = content
            return None
        return content


def _whole(word: str) -> str:
    """The look behind comes last, so that the search can skip ahead to the word's first letters."""
    return rf"{re.escape(word)}\b(?<!\w{re.escape(word)})"


def _is_virtual_environment(folder: Path) -> bool:
    has_marker = any(os.path.exists(folder / each) for each in ("pyvenv.cfg", "conda-meta"))
    return has_marker or folder.name.endswith("-packages")


def _problem_of(content: bytes) -> str | None:
    """`symtable` parses without making Python objects, which is several times as fast as `ast`."""
    if len(content) > LARGEST_FILE:
        return "larger than 1 MB"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            symtable.symtable(decode_source(content), "<repo>", "exec")
    except UnicodeError:
        return "not UTF-8"
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return "syntax error"
    return None
