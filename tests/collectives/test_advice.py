"""An error for a refused input names a call that works on that very input. The tests read it from the message."""

import functools
import re

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import rankwise as rw
from rankwise.collectives.structure import MOST_LEVELS

NAMES = {"torch": torch, "np": np, "pad_sequence": pad_sequence, "concat_batches": rw.concat_batches}


def message_of(call, *arguments, error=TypeError):
    with pytest.raises(error) as caught:
        call(*arguments)
    return str(caught.value)


def ones(*shape):
    return torch.ones(shape, device=rw.device())


@pytest.mark.ranks(2)
def test_every_call_that_is_named_for_a_list_works():
    for value, named in [
        ([ones(3 + rw.rank()), ones(5)], "pad_sequence torch.concatenate"),
        ([np.ones(3), np.ones(5)], "pad_sequence np.concatenate"),
        ([ones(3, 2), ones(5, 2)], "pad_sequence concat_batches"),
        ([ones(3, 5), ones(2, 6 + rw.rank())], "concat_batches"),
        ([ones(2, 4), ones(2).long()], "tuple"),
        ([ones(2), ones(2)], "tuple torch.stack concat_batches"),
        ([ones(), ones()], "torch.stack concat_batches"),
        ([ones(2), 5], ""),
        ([torch.eye(2).to_sparse()], ""),
        ([{"x": ones(2).requires_grad_()}] * 2, "concat_batches"),
        ([{"x": ones(2).requires_grad_(), "name": "a"}], ""),
    ]:
        message = message_of(rw.all_gather, value)
        calls = re.findall(r"(?:pass|:) ([\w.]+\(.*?\))(?:\.(?:\s|$)|, with)", message)
        assert [call.partition("(")[0] for call in calls] == named.split(), message
        for call in calls:
            rw.all_gather(eval(call, NAMES | {"value": value}), pad=0 if "pad" in call else None)
        if "torch.no_grad()" in message:
            assert len(torch.no_grad()(rw.all_gather)(value)) == 2 * len(value)
        else:
            assert "use all_gather_object" in message
            assert len(rw.all_gather_object(value)) == 2


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_every_call_that_is_named_for_a_leaf_works():
    masked, sparse = np.ma.masked_array([1, 2], [0, 1]), torch.eye(2).to_sparse()
    for value in masked, sparse, torch.ones(1, device="meta"), "name", 5, {1, 2}, range(2):
        for collective in (rw.all_gather, rw.all_reduce) if type(value) is not int else [rw.all_gather]:
            message = message_of(collective, value)
            assert "all_gather_object" in message
            assert len(rw.all_gather_object(value)) == 2
            for method in re.findall(r"Call \.(\w+)\(\)", message):
                collective(getattr(value, method)())
            if "Put it in a list" in message:
                assert collective([value]) == [value] * 2


@pytest.mark.ranks(2)
def test_the_call_that_is_named_for_other_shapes_works():
    parts = ones(3, 5), ones(2, 6)
    assert "pass pad=0" in message_of(rw.all_gather, parts[rw.rank()], error=rw.MismatchError)
    assert "pass pad=0" in message_of(rw.concat_batches, parts, error=ValueError)
    assert rw.all_gather(parts[rw.rank()], pad=0).shape == rw.concat_batches(parts, pad=0).shape == (5, 6)
    for value in ones(*[2] * (1 + rw.rank())), np.full((1, 1 + rw.rank()), "a"):
        message = message_of(rw.all_gather, value, error=rw.MismatchError)
        assert ("pad=" in message, "all_gather_object" in message) == (False, True)
        assert len(rw.all_gather_object(value)) == 2


@pytest.mark.ranks(2)
def test_the_call_that_is_named_for_data_works():
    for value in {"a": 1, "b": 2}, {1, "x"}, {"a": 1, "b": 2}.values(), DataLoader([1, 2]):
        (call,) = re.findall(r"[Pp]ass (\w+\(value.*\))", message_of(rw.shard, value))
        assert len(list(rw.shard(eval(call, {"value": value})))) == 1
    for use in rw.ShardSampler, functools.partial(rw.TrainLoader, global_batch_size=2):
        (call,) = re.findall(r"use (.*)\.", message_of(use, stream := iter(range(4))))
        names = {"shard": rw.shard, "until_shortest": rw.until_shortest, "DataLoader": DataLoader, "stream": stream}
        assert len(list(eval(call, names))) == 2


@pytest.mark.ranks(2)
def test_what_is_nested_too_deep_or_contains_itself_is_refused():
    def nested(levels):
        return functools.reduce(lambda inner, _: {"a": inner}, range(levels), ones(1))

    loop = {"x": ones(1)}
    loop["left"] = loop["right"] = loop
    for call in (
        rw.all_gather,
        rw.all_reduce,
        rw.assert_finite,
        rw.assert_same,
        lambda value: rw.concat_batches([value]),
    ):
        call(nested(MOST_LEVELS))
        for levels in MOST_LEVELS + 1, 5_000:
            assert "more than 200 levels" in message_of(call, nested(levels), error=ValueError)
        if call is not rw.assert_same:
            assert 'value["left"] contains itself' in message_of(call, loop, error=ValueError)
    assert len(rw.all_gather_object(loop)) == 2
