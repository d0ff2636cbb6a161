"""Each drop-in gives the results of a plain-torch function, and takes its parameters."""

import ast
import importlib
import inspect
import types

import numpy as np
import pytest
import torch
from support import plain_drop_ins

import rankwise as rw
from rankwise.migration import drop_ins

# These have tests of their own: they join, replace print, use files, or need a GPU or a block.
NOT_CALLED = {*drop_ins.JOINS, "setup_for_distributed", "save_on_master", "load_state_dict", "print0"}
NOT_CALLED |= {"wait_for_the_master", "create_local_process_group", "get_local_process_group"}
NAMES = [(module, name) for module in drop_ins.MODULES for name in sorted(drop_ins.names_of(module) - NOT_CALLED)]
# The reference for a name, or for one family's name, where it is called differently.
REFERENCES = {
    "compat.all_gather": "stack_tensors",
    **dict.fromkeys(["comm.all_gather", "mmcv.all_gather"], "all_gather_in_group"),
    **dict.fromkeys(["compat.get_local_rank", "detr.get_local_rank"], "launchers_local_rank"),
    **dict.fromkeys(["compat.get_local_size", "detr.get_local_size"], "launchers_local_size"),
    **dict.fromkeys(["is_dist_avail_and_initialized", "is_enabled"], "is_initialized"),
    **dict.fromkeys(["is_global_master", "is_global_primary"], "is_rank_zero"),
    "dino.SmoothedValue": "SixDecimals",
    "mmcv.get_dist_info": "get_dist_info_with_gpus",
    "get_global_rank": "get_rank",
    "get_global_size": "get_world_size",
    "get_local_rank": "local_rank",
    "get_local_size": "local_size",
    "is_local_master": "is_local_primary",
    "is_master": "is_primary",
    "is_using_distributed": "is_distributed_env",
    "main_process": "master_only",
    "synchronize": "barrier",
}


def both(module, name):
    reference = REFERENCES.get(f"{module.rpartition('.')[2]}.{name}") or REFERENCES.get(name, name)
    return getattr(importlib.import_module(module), name), getattr(plain_drop_ins, reference)


def parameters(function):
    """The name of a *args or **kwargs is not a caller's concern."""
    listed = inspect.signature(function).parameters.values()
    return [(p.kind, None if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) else p.name, p.default) for p in listed]


@pytest.mark.parametrize(("module", "name"), NAMES)
def test_the_parameters_are_the_same(module, name):
    ours, reference = both(module, name)
    assert parameters(ours) == parameters(reference)
    for method in ("update", "log_every", "add_meter"):
        if hasattr(reference, method):
            assert parameters(getattr(ours, method)) == parameters(getattr(reference, method))


def test_migrate_reads_the_real_parameters_and_summaries():
    for module in drop_ins.MODULES:
        for name in drop_ins.names_of(module):
            ours = getattr(importlib.import_module(module), name)
            head, _, summary = drop_ins.describe(module, name).partition("): ")
            listed = [each.arg for each in ast.walk(ast.parse(f"def {head}): ...")) if isinstance(each, ast.arg)]
            assert listed == [*inspect.signature(ours).parameters]
            assert summary
            assert " ".join(ours.__doc__.split()).startswith(summary)


def calls_of(reference):
    """Lists of arguments, made anew each time, and different on each rank."""
    rank = rw.rank()

    def tensor():
        return torch.tensor([1.0 + rank, 4.0 * rank], device=rw.device(), requires_grad=True)

    def with_gradient():
        param = tensor()
        param.grad = tensor().detach()
        return param

    def model():
        norm = torch.nn.BatchNorm1d(2, device=rw.device())
        norm.running_mean += rank
        norm.num_batches_tracked += rank
        return norm

    args, last = types.SimpleNamespace(rank=rank, local_rank=1 - rank), rw.world_size() - 1
    losses = {"b": tensor(), "a": tensor() * 2}
    return {
        "all_gather": [[{"rank": rank}]],
        "all_gather_in_group": [[[None] * rank]],
        "gather": [[rank], [rank, last]],
        "all_gather_object": [[args, rank]],
        "broadcast_object": [[args, rank, last]],
        "sync_string_across_gpus": [[["a"] * rank]],
        "merge_results_dist": [[[rank] * (2 if rank else 3), 2 * last + 3], [[rank, -rank], 3]],
        "stack_tensors": [[tensor()]],
        "sync_tensor_across_gpus": [[None], [tensor()], [tensor()[None], 1], [tensor()[0], 0, False]],
        "all_gather_batch": [[[tensor(), tensor()[None]]]],
        "all_gather_batch_with_grad": [[[tensor(), tensor() * 2]]],
        "sync_params": [[[tensor()]]],
        "reduce_sum": [[tensor().detach()]],
        "reduce_tensor": [[tensor().detach()], [tensor().detach(), 8]],
        "all_reduce_mean": [[3.0 * rank]],
        "reduce_across_processes": [[rank], [[rank, 0.5]]],
        "reduce_dict": [[losses], [losses, False]],
        "reduce_loss_dict": [[losses]],
        "scaled_all_reduce": [[[tensor().detach()]], [[tensor().detach()], False]],
        "gather_grad": [[[with_gradient(), tensor()]]],
        "distribute_bn": [[model(), last + 1], [model(), last + 1, True]],
        "is_rank_zero": [[args]],
        "is_local_primary": [[args]],
        "is_primary": [[args], [args, True]],
        "update_progress": [[1, 2]],
        "master_only": [[lambda: "ran"]],
    }.get(reference.__name__, [[]])


def plain(value):
    match value:
        case torch.Tensor():
            gradient = value.grad if value.is_leaf else None
            return value.tolist(), value.dtype, value.requires_grad, plain(gradient)
        case torch.nn.Module():
            return plain(value.state_dict())
        case dict():
            return [(key, plain(each)) for key, each in value.items()]
        case list() | tuple():
            return type(value), [plain(each) for each in value]
    return value() if callable(value) else value


def observe(function, arguments):
    np.random.seed(rw.rank())
    result = function(*arguments)
    if inspect.isclass(function):
        return use_meters(result)
    outputs = [each for each in (result if isinstance(result, list) else [result]) if getattr(each, "grad_fn", None)]
    if outputs:
        (sum(each.square().sum() for each in outputs) * (1 + rw.rank())).backward()
    return plain(result), plain(arguments)


def use_meters(meter):
    is_logger = hasattr(meter, "meters")
    for number in (4, 1, 3, 8):
        meter.update(**{"loss": torch.tensor(number), "unset": None} if is_logger else {"value": number, "n": 2})
    meter.update(**{"loss" if is_logger else "value": rw.rank()})
    meter.synchronize_between_processes()
    if is_logger:
        return meter.loss.total, meter.global_avg(), list(meter.log_every(range(9), 99, max_iter=3))
    return str(meter), meter.median, meter.avg, meter.max, meter.value, meter.count


@pytest.mark.ranks(1, 2)
def test_the_results_are_the_same():
    compared = set()
    for module, name in NAMES:
        ours, reference = both(module, name)
        if (ours, reference) in compared:
            continue
        compared.add((ours, reference))
        for first, second in zip(calls_of(reference), calls_of(reference), strict=True):
            assert observe(ours, first) == observe(reference, second), (module, name)
    assert len(compared) > 40
