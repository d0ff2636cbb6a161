"""What `all_gather` and `concat_batches` take for rows, and which rows fit together."""

import functools
import math
import numbers
import operator
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from rankwise.collectives import buffers, structure
from rankwise.collectives.structure import Path, Plan, name_kind, name_path, require_same
from rankwise.comm.headers import DisagreementError

ROWS = -1
_BLANKS = ("None", "{}", "strings", "list")  # If all are blank, the later one is returned.


class _Form(NamedTuple):
    """What the other ranks learn about a leaf. It travels as a plain tuple."""

    kind: str
    dtype: str
    shape: tuple[int, ...]
    """The shape has ROWS in the place of the axis to join along."""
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
        parts = [padded(part, joined.row_shape, joined.pad) for part in parts]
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
    own_pad = None if pad is None or not shape[axis] else _pad_for(pad, path, block)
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


# The `pad` of `all_gather` and `concat_batches`: which number belongs to a leaf, and filling the leaf with it


def _pad_for(pad: Any, path: Path, block: Any) -> str | None:
    """As text, which compares well even for a NaN. A number counts for all leaves below it."""
    for key in path:
        if not isinstance(pad, Mapping | list | tuple) and not structure.is_dataclass(pad):
            break
        pad = structure.children_of(pad).get(key)
    if isinstance(pad, torch.Tensor | np.ndarray | np.generic) and not pad.ndim:
        pad = pad.item()
    if pad is None:
        return None
    if not isinstance(pad, numbers.Real):
        raise TypeError(f"pad for {name_path(path)} must be a number, not {type(pad).__name__}.")
    if block.ndim < 2:  # It has no other dimension.
        return None
    if not _fits(pad, block.dtype):
        raise ValueError(
            f"pad={pad!r} does not fit {name_path(path)}, which is {block.dtype}. Use another number, or nest pad like "
            "the value, with one for each part."
        )
    return str(math.trunc(pad)) if _is_exact(block.dtype) else repr(float(pad))


def padded(rows: Any, row_shape: Sequence[int], pad: str) -> Any:
    """A tensor or an array with its rows grown to `row_shape`. The gradient is kept."""
    if tuple(rows.shape[1:]) == tuple(row_shape):
        return rows
    shape, value = (len(rows), *row_shape), int(pad) if _is_exact(rows.dtype) else float(pad)
    filled = np.full(shape, value, rows.dtype) if isinstance(rows, np.ndarray) else rows.new_full(shape, value)
    filled[tuple(map(slice, rows.shape))] = rows
    return filled


def _is_exact(dtype: Any) -> bool:
    return dtype.kind not in "fc" if isinstance(dtype, np.dtype) else not (dtype.is_floating_point or dtype.is_complex)


def _fits(pad: Any, dtype: Any) -> bool:
    """torch would turn -100 into True, or 0.5 into 0, without a word."""
    is_array = isinstance(dtype, np.dtype)
    if dtype is torch.bool or (is_array and dtype.kind == "b"):
        return pad in (0, 1)
    if is_array and dtype.kind not in "iufc":
        return False
    library: Any = np if is_array else torch
    if _is_exact(dtype):
        return pad % 1 == 0 and bool(library.iinfo(dtype).min <= pad <= library.iinfo(dtype).max)
    return not float(library.finfo(dtype).max) < abs(pad) < math.inf


# What to do with a list that cannot be gathered as it is. Only calls that work on those very items are named.


def advice_on_ambiguous_list(error: AmbiguousListError) -> TypeError:
    items = error.items
    are_alike = _are_alike(items)
    is_ragged = are_alike and len({item.shape for item in items}) > 1
    library = "torch" if isinstance(items[0], torch.Tensor) else "np"
    ways = []
    if _can_join([items]) or (are_alike and not is_ragged and items[0].ndim):
        ways.append("Pass a tuple if they are fields, as in a DataLoader's [x, y]: tuple(value).")
    if is_ragged:
        tensors = "value" if library == "torch" else "[torch.tensor(each) for each in value]"
        ways.append(f"If each is one sequence, pass pad_sequence({tensors}, batch_first=True), with pad=0.")
    elif are_alike:
        ways.append(f"If each is one sample, pass {library}.stack(value).")
    if is_ragged and items[0].ndim == 1:  # They are most likely sequences, which joining would fuse into one.
        ways.append(f"If each holds one number a sample, pass {library}.concatenate(value).")
    elif call := _call_that_joins([items]):
        ways.append(f"If each is a batch, pass {call}.")
    ways.append("To keep the list as it is, use all_gather_object.")
    lead = f"{name_path(error.path)} is a list of tensors or arrays, which could be fields or rows."
    return TypeError("\n  ".join([lead, *ways]))


def advice_on_lost_gradient(lists: Iterable[Sequence[Any]]) -> TypeError:
    call = _call_that_joins([*lists])
    return TypeError(
        "A list holds tensors that require grad, but gradients cannot flow through a list's items. "
        + (f"If each item is a batch, pass {call}. " if call else "")
        + "If you need no gradient, gather under torch.no_grad()."
    )


def _are_alike(items: Sequence[Any]) -> bool:
    """Whether they differ at most in their lengths."""
    if not all(is_block(item) and (isinstance(item, np.ndarray) or not buffers.obstacle(item)) for item in items):
        return False
    return len({(buffers.kind_of(item), item.dtype, item.ndim, item.shape[1:]) for item in items}) == 1


def _call_that_joins(lists: Sequence[Sequence[Any]]) -> str | None:
    for pad, call in (None, "concat_batches(value)"), (0, "concat_batches(value, pad=0)"):
        if any(_can_join(batches, pad) for batches in lists):
            return call
    return None


def _can_join(batches: Sequence[Any], pad: Any = None) -> bool:
    try:
        plan(tuple({flatten(batch, 0, pad, lists_are_fields=True)[0] for batch in batches}))
    except (TypeError, ValueError, DisagreementError):
        return False
    return bool(batches)
