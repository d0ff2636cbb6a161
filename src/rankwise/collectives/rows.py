"""What `all_gather` and `concat_batches` take for rows, and which rows fit together."""

import functools
import operator
from collections.abc import Mapping, Sequence, Set
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from rankwise.collectives import buffers, padding, structure
from rankwise.collectives.structure import Path, Plan, name_kind, name_path, require_same
from rankwise.comm.headers import DisagreementError

ROWS = -1
_BLANKS = ("None", "{}", "strings", "list")  # If all are blank, the later one is returned.


class _Form(NamedTuple):
    """What the other ranks learn about a leaf. It travels as a plain tuple."""

    kind: str
    dtype: str
    shape: tuple[int, ...]
    """With ROWS for the axis to join along."""
    is_blank: bool
    """Whether it has no rows."""
    needs_grad: bool
    pad: str | None


_Described = tuple[tuple[Any, ...], Any]


class Joined(NamedTuple):
    """One leaf of the result."""

    kind: str
    dtype: str
    axis: int
    row_shape: tuple[int, ...]
    is_block: bool
    """Whether its rows are plain memory. If not, they are Python objects."""
    needs_grad: bool
    givers: frozenset[int]
    """The variants whose leaves are a part of it. The others' are blank, and may have any type and shape."""
    pad: str | None
    """If some leaves' rows are smaller than `row_shape`."""


class AmbiguousListError(TypeError):
    """A list holds tensors or arrays."""

    def __init__(self, path: Path, items: list[Any]) -> None:
        self.path, self.items = path, items


def flatten(value: Any, dim: int, pad: Any = None, *, lists_are_fields: bool = False) -> tuple[bytes, list[Any]]:
    """A value's spec, and its leaves, each turned so that its rows come first."""
    return structure.flatten(value, functools.partial(_describe, dim, pad, lists_are_fields), list_tag="tuple")


@functools.lru_cache(maxsize=64)
def plan(specs: tuple[bytes, ...]) -> Plan[Joined]:
    """How values with these specs join. Raises DisagreementError if they do not."""
    with_rows = {
        variant
        for variant, spec in enumerate(specs)
        if not all(_Form._make(each).is_blank for each in structure.forms_in(spec))
    }
    return structure.match(specs, _Form._make, functools.partial(_join, with_rows))


def by_output(plan: Plan[Joined], variants: Sequence[int], by_leaf: Sequence[Any], absent: Any) -> list[Sequence[Any]]:
    """Transpose a table that is by rank and leaf into one that is by output and rank."""
    if len(plan.indices) == 1:  # `zip` would make an iterator for each rank, and so many set off the garbage collector.
        return [tuple(map(operator.itemgetter(number), by_leaf)) for number in range(len(plan.outputs))]
    return [
        [
            items[plan.indices[variant][number]] if variant in joined.givers else absent
            for variant, items in zip(variants, by_leaf, strict=True)
        ]
        for number, joined in enumerate(plan.outputs)
    ]


def is_block(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) or (isinstance(leaf, np.ndarray) and buffers.is_plain(leaf))


def concatenate(joined: Joined, parts: list[Any]) -> Any:
    """Join leaves that are all in this process."""
    if joined.kind in ("None", "{}"):
        return None if joined.kind == "None" else {}
    if joined.kind in ("list", "strings"):
        return (list if joined.kind == "list" else tuple)(chain.from_iterable(parts))
    if joined.pad is not None:
        parts = [padding.fill(part, joined.row_shape, joined.pad) for part in parts]
    return turn_back(joined, np.concatenate(parts) if joined.kind == "numpy" else torch.cat(parts))


def turn_back(joined: Joined, rows: Any) -> Any:
    if not joined.axis:
        return rows
    if joined.kind == "numpy":
        return np.ascontiguousarray(np.moveaxis(rows, 0, joined.axis))
    turned = rows.movedim(0, joined.axis).contiguous()
    return turned if turned.requires_grad else turned.detach()  # Autograd refuses some changes to a view.


def _describe(dim: int, pad: Any, lists_are_fields: bool, value: Any, path: Path) -> _Described | None:
    if isinstance(value, torch.Tensor):
        if obstacle := buffers.obstacle(value):
            raise TypeError(f"{name_path(path)} is {obstacle}{buffers.or_as_object(value)}.")
        needs_grad = value.requires_grad and torch.is_grad_enabled()
        return _describe_rows(value, buffers.dtype_of(value), dim, pad, path, needs_grad)
    if isinstance(value, Mapping):
        return None if value else (_form("{}", is_blank=True), ())
    if isinstance(value, list):
        if not any(issubclass(kind, torch.Tensor | np.ndarray) for kind in set(map(type, value))):
            return _form("list", is_blank=not value), value
        if lists_are_fields and _are_fields(value):
            return None
        raise AmbiguousListError(path, value)
    if isinstance(value, tuple):
        is_strings = type(value) is tuple and all(isinstance(item, str) for item in value)
        return (_form("strings", is_blank=not value), value) if is_strings else None
    if value is None:
        return _form("None", is_blank=True), ()
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes | np.ma.MaskedArray):
        array = np.asarray(value)
        # Strings of any width go together.
        dtype = array.dtype.str if buffers.is_plain(array) else array.dtype.type.__name__.rstrip("_")
        return _describe_rows(array, repr(array.dtype) if dtype == "void" else dtype, dim, pad, path, False)
    if structure.is_dataclass(value):
        return None
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name_path(path)} is a masked array. Call .filled(), or use all_gather_object.")
    what = "a bare string" if isinstance(value, str) else f"of type {type(value).__name__}"
    raise TypeError(f"{name_path(path)} is {what}, which has no rows. Put it in a list, or use all_gather_object.")


def _form(kind: str, *, is_blank: bool) -> tuple[Any, ...]:
    return kind, "", (), is_blank, False, None


def _describe_rows(block: Any, dtype: str, dim: int, pad: Any, path: Path, needs_grad: bool) -> _Described:
    shape = [*block.shape]
    if not shape:
        block, shape = block.reshape(1), [1]
    is_blank = 0 in shape
    if not -len(shape) <= dim < len(shape):
        if not is_blank:
            raise IndexError(f"dim={dim} is out of range for {name_path(path)}, which has shape {shape}.")
        block, shape, dim = block.reshape(0), [0], 0
    if axis := dim % len(shape):
        block = np.moveaxis(block, axis, 0) if isinstance(block, np.ndarray) else block.movedim(axis, 0)
    own_pad = None if pad is None or not shape[axis] else padding.value_for(pad, path, block)
    shape[axis] = ROWS
    is_blank = is_blank and own_pad is None  # An empty sequence is still a row.
    return (buffers.kind_of(block), dtype, tuple(shape), is_blank, needs_grad, own_pad), block


def _are_fields(items: Sequence[Any]) -> bool:
    """Fields have one row for each sample. Sequences have any number. Blocks that are all alike may be samples."""
    blocks = [item for item in items if isinstance(item, torch.Tensor | np.ndarray)]
    lengths = {() if getattr(block, "is_nested", False) else block.shape[:1] for block in blocks}
    if len(lengths) != 1 or () in lengths:
        return False
    return len(items) == 1 or len(blocks) < len(items) or len({(each.shape, each.dtype) for each in blocks}) > 1


def _join(with_rows: Set[int], path: Path, forms: Mapping[int, _Form]) -> Joined:
    """`with_rows` are the variants that have rows anywhere."""
    full = {variant: form for variant, form in forms.items() if not form.is_blank}
    if full and (lacking := [each for each in with_rows if each not in forms or forms[each].kind == "None"]):
        passed = dict.fromkeys(full, "has rows") | dict.fromkeys(lacking, "is None or missing, beside other rows")
        advice = (
            "Its rows would no longer belong to those beside it. Give it a value for each row. If it has none, pass an "
            "empty tensor or list."
        )
        raise DisagreementError(f"{name_path(path)} has values for only some of the rows", passed, advice)
    if len(full) > 1:
        _require_alike(path, full)
    model = max((full or forms).values(), key=_information)
    is_uneven = len({form.shape for form in full.values()}) > 1
    shape = _padded_shape(path, full) if is_uneven else model.shape
    axis = shape.index(ROWS) if shape else 0
    is_differentiable = model.dtype.startswith(("torch.float", "torch.bfloat", "torch.complex"))
    wanted = model.kind, model.dtype, shape
    fitting = (variant for variant, form in forms.items() if (form.kind, form.dtype, form.shape) == wanted)
    return Joined(
        kind=model.kind,
        dtype=model.dtype,
        axis=axis,
        row_shape=shape[:axis] + shape[axis + 1 :],
        is_block=_is_plain(model.dtype),
        needs_grad=is_differentiable and any(form.needs_grad for form in forms.values()),
        givers=frozenset([*full, *fitting]),
        pad=model.pad if is_uneven else None,
    )


def _require_alike(path: Path, forms: Mapping[int, _Form]) -> None:
    kinds = {variant: name_kind(form.kind) for variant, form in forms.items()}
    require_same(path, "types", kinds, "Convert it to one type, on one kind of device, before gathering.")
    dtypes = {variant: name_dtype(form.dtype) for variant, form in forms.items()}
    require_same(path, "dtypes", dtypes, "Convert it to one dtype before gathering.")
    pads = {variant: f"pad={form.pad}" for variant, form in forms.items()}
    require_same(path, "pads", pads, "Pass the same pad on every rank.")


def _padded_shape(path: Path, forms: Mapping[int, _Form]) -> tuple[int, ...]:
    shapes = [form.shape for form in forms.values()]
    first = next(iter(forms.values()))
    can_pad = _is_plain(first.dtype) and len({(len(shape), shape.index(ROWS)) for shape in shapes}) == 1
    if first.pad is None or not can_pad:
        advice = "Sizes may differ only along dim (*), which must be the same axis. " + (
            "To fill the other dimensions at their end, pass pad=0, or another number."
            if can_pad
            else "To keep each as it is, use all_gather_object."
        )
        shown = {variant: str(list(form.shape)).replace(str(ROWS), "*") for variant, form in forms.items()}
        require_same(path, "shapes", shown, advice)
    return tuple(map(max, zip(*shapes, strict=True)))


def _is_plain(dtype: str) -> bool:
    return dtype.startswith(("torch.", "<", ">", "|"))


def name_dtype(dtype: str) -> str:
    return str(np.dtype(dtype)) if dtype.startswith(("<", ">", "|")) else dtype


def _information(form: _Form) -> tuple[int, int]:
    """If every leaf is blank, the result is like the one that tells most about its shape and type."""
    return len(form.shape), _BLANKS.index(form.kind) if form.kind in _BLANKS else len(_BLANKS)
