"""A tqdm for where no bar can be drawn."""

import contextlib
import io
import time
from typing import Any, TextIO

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30.0


class _Nowhere(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)


class Undrawn(tqdm):  # type: ignore[type-arg]
    """Writes a plain line to `log` now and then, or nothing. Unlike a disabled tqdm, it still counts."""

    monitor_interval = 0

    def __init__(self, iterable: Any, log: TextIO | None, **options: Any) -> None:
        self._log = log
        self._interval = options.get("mininterval", _SECONDS_BETWEEN_LINES) or 0
        self._due = time.monotonic() + self._interval
        # tqdm brings its count up to date only once per mininterval, and a width of 0 leaves out the bar.
        ours = {"file": _Nowhere(), "mininterval": min(self._interval, 0.1), "ncols": 0, "dynamic_ncols": False}
        super().__init__(iterable, **{"miniters": 1, **options, **ours})

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        is_closing = self.disable
        if self._log and msg is None and (is_closing or time.monotonic() >= self._due):
            self._due = time.monotonic() + self._interval
            with contextlib.suppress(ValueError):  # An abandoned bar may outlive its file.
                self._log.write(f"{self}\n")
                self._log.flush()
