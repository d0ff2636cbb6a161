"""For how long the probe has seen the same thing."""

from collections.abc import Hashable


class Stopwatch:
    """Since when each thing has been seen in every sample. A thing that one sample does not ask for starts again."""

    def __init__(self) -> None:
        self.now = 0.0
        self._seen: dict[Hashable, float] = {}
        self._seen_before: dict[Hashable, float] = {}

    def next_sample(self, now: float) -> None:
        self.now, self._seen_before, self._seen = now, self._seen, {}

    def since(self, *thing: Hashable) -> float:
        return self._seen.setdefault(thing, self._seen_before.get(thing, self.now))
