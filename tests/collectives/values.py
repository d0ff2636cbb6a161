"""Seeded random values, and strict comparisons. Each rank draws every rank's value, so it knows the right result."""

import collections
import dataclasses
import math

import numpy as np
import torch

TORCH_DTYPES = [
    getattr(torch, name)
    for name in (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    )
]
NUMPY_DTYPES = [*map(np.dtype, ("?", "u1", "u2", "u8", "i2", "i8", "f2", "f4", ">f4", "f8", "c16"))]

Pair = collections.namedtuple("Pair", "left right")


def random_block(rng, dtype, shape):
    """A tensor or an array of small whole numbers, whose sums are exact, laid out in memory in some odd way."""
    step, order = rng.choice([1, 1, 2]), rng.sample(range(len(shape)), len(shape))
    numbers = np.random.default_rng(rng.getrandbits(32)).integers(0, 8, 1 + math.prod(shape) * step)
    if isinstance(dtype, np.dtype):
        flat = numbers.astype(dtype)[1::step][:: rng.choice([1, -1])]
        flat.flags.writeable = rng.random() < 0.5
        return flat.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
    flat = torch.from_numpy(numbers + 1j * (numbers + 1) if dtype.is_complex else numbers).to(dtype)[1::step]
    tensor = flat.view([shape[axis] for axis in order]).permute(np.argsort(order).tolist())
    if shape and rng.random() < 0.1:
        tensor = tensor[:1].expand(shape)
    return tensor.conj() if rng.random() < 0.3 else tensor


def random_nest(rng, draw_leaf, *, depth=2, lists=False, blank=None):
    """Every rank's value, and the right result. `draw_leaf` gives the same for one leaf.

    `blank(values)` may replace some ranks' containers.
    """
    kind = rng.choice(["leaf", "dict", "dict", "tuple", "named", *["list"] * lists]) if depth else "leaf"
    if kind == "leaf":
        return draw_leaf()
    keys = rng.sample(["a", "b", "é", 0, 7, (1, "x"), None], 2 if kind == "named" else rng.randint(1, 3))
    children = [random_nest(rng, draw_leaf, depth=depth - 1, lists=lists, blank=blank) for _ in keys]

    def build(parts):
        if kind == "dict":
            return dict(rng.sample(list(zip(keys, parts, strict=True)), len(keys)))
        return {"tuple": tuple, "list": list, "named": Pair._make}[kind](parts)

    values = [build(parts) for parts in zip(*(values for values, _ in children), strict=True)]
    return blank(values) if blank else values, build([result for _, result in children])


def contents(value):
    """Plain data that is equal only for values with the same types, dtypes, shapes and bits."""
    if isinstance(value, torch.Tensor):
        copy = torch.empty(value.numel(), dtype=value.dtype, device="cpu").copy_(value.detach().flatten())
        return type(value), value.dtype, value.shape, copy.view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray):
        is_plain = value.dtype.kind in "biufc"
        native = value.astype(value.dtype.newbyteorder("=")) if is_plain else value
        return type(value), native.dtype, value.shape, native.tobytes() if is_plain else value.tolist()
    if dataclasses.is_dataclass(value):
        return type(value), contents(vars(value))
    if isinstance(value, dict):
        return type(value), {key: contents(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [*map(contents, value)]
    return type(value), repr(value)


def assert_equal(actual, expected, note=""):
    assert contents(actual) == contents(expected), f"{note}\n{actual!r:.1000}\nis not\n{expected!r:.1000}"


def blocks_in(value):
    if dataclasses.is_dataclass(value):
        return blocks_in(vars(value))
    if isinstance(value, dict | list | tuple):
        return [block for item in (value.values() if isinstance(value, dict) else value) for block in blocks_in(item)]
    return [value] if isinstance(value, torch.Tensor | np.ndarray) else []


def check(collective, value, expected, note=""):
    """The result is right, and the input is unchanged, even after the result has been overwritten."""
    before = contents(value)
    result = collective(value)
    assert_equal(result, expected, note)
    for block in blocks_in(result):
        if isinstance(block, torch.Tensor):
            block.untyped_storage().fill_(255)
        else:
            block[...] = np.ones((), block.dtype)
    assert contents(value) == before, f"{note}: the input changed, or shares memory with the result"


def random_length(rng):
    """Mostly a few. Else around what fits in a header (64 KiB) or the inbox (256 KiB), at 1 to 16 bytes each."""
    return rng.choice([rng.randint(1, 5)] * 6 + [rng.randint(2_000, 20_000), rng.randint(20_000, 80_000)])
