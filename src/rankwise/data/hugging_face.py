"""What a Hugging Face stream does that an exact resume must know of."""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np


def forgets_its_buffer(stream: Any) -> bool:
    """Whether its state is that of a Hugging Face stream that shuffles in a buffer. A wrapper may pass that on."""
    has_buffer = any("BufferShuffled" in type(each).__name__ for each in _parts(stream))
    return has_buffer and (is_theirs(stream) or "examples_iterable" in str(stream.state_dict()))


def digest_of_seeds(stream: Any) -> int:
    """Of a Hugging Face stream's shuffles and mixtures. 0 for any other."""
    fields = (each for part in _parts(stream) for each in vars(part).values())
    states = [each.bit_generator.state for each in fields if isinstance(each, np.random.Generator)]
    return zlib.crc32("".join(map(str, states)).encode())


def is_split_by_node(stream: Any) -> bool:
    return any(getattr(getattr(each, "_distributed", None), "world_size", 1) > 1 for each in _parts(stream))


def _parts(stream: Any, depth: int = 2) -> Iterator[Any]:
    """That library has no public way to ask. `depth` limits the search in the user's own objects."""
    is_a_shard = type(stream).__module__.startswith("rankwise.")  # It answers for the stream inside.
    if depth and hasattr(stream, "load_state_dict") and not isinstance(stream, type) and not is_a_shard:
        if is_inside := is_theirs(stream):
            yield stream
        for value in getattr(stream, "__dict__", {}).values():
            for each in value if type(value) is list else [value]:
                is_free = is_inside or is_theirs(each)
                yield from _parts(each, depth - (not is_free))


def is_theirs(stream: Any) -> bool:
    return type(stream).__module__.startswith("datasets.")
