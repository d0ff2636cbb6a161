"""Numbers and paths, as users pass them."""

import math
import numbers
import os
import re
from pathlib import Path
from typing import Any


def integer(value: Any, name: str, *, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def optional_integer(value: Any, name: str, *, least: int | None = None) -> int | None:
    return None if value is None else integer(value, name, least=least)


def one_number(value: Any, name: str) -> float:
    """From a real number, or a tensor or an array that holds one. An integer stays an integer."""
    if hasattr(value, "shape"):
        if math.prod(value.shape) != 1:
            raise TypeError(f"{name} has shape {list(value.shape)}, but must be one number. Take its mean first.")
        value = value.item()
    if type(value) is float:  # The checks below take several times as long as a meter's update.
        return value
    if not hasattr(value, "__float__") or (isinstance(value, numbers.Complex) and not isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a real number, not {type(value).__name__}.")
    return value if isinstance(value, int) else float(value)


# Paths as users pass them

# `Path` turns the two slashes of a URL into one, and may have put a folder before it.
_URL = re.compile(r"^[a-z]\w+:/|/(s3a?|gc?s|r2|az|abfss?|oss|hdfs|hf|https?):/", re.IGNORECASE)
_VARIABLE = re.compile(r"\$\{?[A-Za-z_]\w*\}?")
SCRATCH = "RANKWISE_CHECK_RESUME"


def local_path(path: str | os.PathLike[str]) -> Path:
    """Expand `~`. Refuse what would quietly make a folder that is called `s3:`, `$SCRATCH` or `~bob`."""
    local = Path(os.path.expanduser(path))
    existing = next((each for each in (local, *local.parents) if os.path.lexists(each)), local)
    text, length = os.fspath(local), len(os.fspath(existing)) if existing.parts else 0
    if "://" in os.fspath(path) or any(url.end() > length + 1 for url in _URL.finditer(f"{text}/")):
        raise ValueError(f"{path} is a URL, but rankwise writes files. Use a mounted folder, and copy from there.")
    if variable := _VARIABLE.search(text, length):
        raise ValueError(
            f"{path} holds the variable {variable[0]}, which nothing has expanded. Pass os.path.expandvars(path), and "
            "make sure that the variable is set."
        )
    if text.startswith("~") and not length:
        raise ValueError(f"{path} begins with the home folder of a user who is not known on this host.")
    return local


def scratch_folder() -> str | None:
    """Under `rankwise run --check-resume`, where all that rankwise writes goes."""
    return os.environ.get(SCRATCH)


def path_to_write(path: str | os.PathLike[str]) -> Path:
    local, scratch = local_path(path), scratch_folder()
    return Path(scratch, *local.resolve().parts[1:]) if scratch else local


def path_to_read(path: str | os.PathLike[str]) -> Path:
    written = path_to_write(path)
    return written if os.path.lexists(written) else local_path(path)
