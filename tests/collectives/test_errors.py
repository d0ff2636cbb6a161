"""Each fault is found in the call that has it, reads the same on every rank, and leaves the job usable."""

import itertools
import socket
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from collectives.values import Pair, assert_equal

import rankwise as rw

HOST = socket.gethostname()
ONE, LARGE = torch.ones(1), torch.ones(50_000)
_turns = itertools.count()


def assert_in_step():
    """Nothing is left over from the last call, in the headers or beside them."""
    turn, size = next(_turns), rw.world_size()
    expected = torch.arange(turn, turn + size).repeat_interleave(10_000)
    assert_equal(rw.all_gather(expected.chunk(size)[rw.rank()]), expected)


def mismatch(call):
    with pytest.raises(rw.MismatchError) as caught:
        call()
    assert_in_step()
    assert rw.all_gather_object(str(caught.value)) == [str(caught.value)] * rw.world_size()
    return str(caught.value)


@pytest.mark.ranks(5)
def test_the_whole_message():
    value = {"label": torch.ones(2, dtype=torch.float32 if rw.rank() == 3 else torch.int64)}
    text, line = mismatch(lambda: rw.all_gather(value)), sys._getframe().f_lineno
    lead, *rows, advice = text.splitlines()
    assert lead == f'ranks disagree in all_gather at test_errors.py:{line}: value["label"] has different dtypes.'
    assert [row.split() for row in rows] == [
        ["ranks", "0-2,", "4", "torch.int64"],
        ["rank", "3", f"({HOST})", "torch.float32"],
    ]
    assert advice == "Convert it to one dtype before gathering."


# The collective, what most ranks pass, what the last passes, and what the message must hold.
DIFFERENT_VALUES = [
    (rw.all_gather, LARGE, LARGE.view(torch.int32), ["value has different dtypes", "torch.float32", "torch.int32"]),
    (rw.all_gather, np.ones(1, "f4"), np.ones(1, "i4"), ["different dtypes", " float32", " int32"]),
    (rw.all_gather, torch.ones(2, 3), torch.ones(3, 2), ["different shapes", "[*, 3]", "[*, 2]"]),
    (rw.all_gather, torch.ones(2, 1), torch.ones(2), ["different shapes", "[*, 1]", "[*]"]),
    (lambda dim: rw.all_gather(torch.ones(2, 2), dim=dim), 0, 1, ["different shapes", "[*, 2]", "[2, *]"]),
    (rw.all_gather, ONE, np.ones(1, "f4"), ["different types", "a tensor on cpu", "a NumPy array"]),
    (rw.all_gather, ["a"], ("a",), ["different types", "a list", "a tuple of strings"]),
    (rw.all_gather, {"a": ONE}, ONE, ["different structures", "a dict", "a tensor on cpu"]),
    (rw.all_gather, (ONE, ONE), (ONE,), ["different structures", "a tuple of 2", "a tuple of 1"]),
    (rw.all_gather, (ONE, ONE), Pair(ONE, ONE), ["different structures", "Pair(left, right)"]),
    (
        rw.all_gather,
        Pair(ONE, {"a": ONE}),
        Pair(ONE, {"b": ONE}),
        ["value.right has different keys", 'has "a"; lacks "b"'],
    ),
    (rw.all_reduce, {"a": 1}, {"a": 1, "b": 2}, ["different keys", 'lacks "b"', 'has "b"']),
    (rw.all_reduce, LARGE, ONE, ["different shapes", "[50000]", "[1]"]),
    (rw.all_reduce, [ONE], [ONE.double()], ["value[0] has different dtypes", "torch.float64"]),
    (rw.all_reduce, 1.0, torch.tensor(1.0), ["different types", "a number", "a tensor on cpu"]),
    (rw.all_reduce, 1.0, None, ["different types", "a number", "None"]),
    (rw.all_reduce, [1], (1,), ["different structures", "a list of 1", "a tuple of 1"]),
    (lambda op: rw.all_reduce(LARGE, op), "sum", "max", ["which call", "all_reduce at", "all_reduce(op='max') at"]),
    (rw.barrier, "train", "test", ["which call", 'barrier("train") at test_errors.py:', 'barrier("test")']),
    (rw.barrier, None, "test", ["which call", "barrier at", 'barrier("test")']),
    (lambda rank: rw.broadcast(LARGE, rank), 0, 1, ["broadcast(source=0)", "broadcast(source=1)"]),
    (lambda rank: rw.gather_object(LARGE, rank), 0, 1, ["(destination=0)", "(destination=1)"]),
    (rw.assert_same, {"rate": 0.1}, {"rate": 0.2}, ['value["rate"] differs', "0.1", "0.2"]),
]


@pytest.mark.ranks(2, 3)
def test_different_values():
    last = rw.world_size() - 1
    for collective, usual, odd, phrases in DIFFERENT_VALUES:
        text = mismatch(lambda: collective(odd if rw.rank() == last else usual))  # noqa: B023
        for phrase in (*phrases, f"rank {last} ({HOST})", "ranks 0-1" if last > 1 else "rank 0", "test_errors.py:"):
            assert phrase in text


@pytest.mark.ranks(2)
def test_every_pair_of_different_calls():
    calls = {
        "all_gather": lambda: rw.all_gather(LARGE),
        "all_reduce": lambda: rw.all_reduce(LARGE),
        "broadcast(source=0)": lambda: rw.broadcast(LARGE),
        "all_gather_object": lambda: rw.all_gather_object(LARGE),
        "gather_object(destination=0)": lambda: rw.gather_object(LARGE),
        "average_metrics": lambda: rw.average_metrics({"a": 1}),
        "any_rank": lambda: rw.any_rank(True),
        "all_ranks": lambda: rw.all_ranks(True),
        "assert_same": lambda: rw.assert_same(1),
        "barrier": lambda: rw.barrier(),
    }
    for names in itertools.combinations(calls, 2):
        lead, *rows, _ = mismatch(calls[names[rw.rank()]]).splitlines()
        assert lead == "ranks disagree on which call to make."
        for row, name in zip(rows, names, strict=True):
            assert row.endswith(f"  {name} at test_errors.py:{calls[name].__code__.co_firstlineno}")


@pytest.mark.ranks(3)
def test_a_blank_rank_is_not_blamed():
    text = mismatch(lambda: rw.all_gather([{"a": ONE}, None, {"a": ONE.long()}][rw.rank()]))
    assert [row.split()[1] for row in text.splitlines()[1:-1]] == ["0", "2"]


@pytest.mark.ranks(2, 3)
def test_backward_through_different_calls():
    for collective in (rw.all_gather, rw.all_reduce):
        x = torch.ones(2, requires_grad=True)
        results = collective(x), collective(x)
        text = mismatch(results[rw.is_main()].sum().backward)
        assert text.count(f"backward of {collective.__name__} (collective ") == 2
        assert x.grad is None
        loss = collective(x).sum()
        text = mismatch(loss.backward if rw.is_main() else rw.barrier)
        assert f"backward of {collective.__name__}" in text
        assert "barrier" in text


class Unpicklable:
    def __reduce__(self):
        raise OSError("the file is open")


def local_failures():
    """A collective, a good argument and a bad one, the error, and what its message must hold."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls them a prototype
        nested = torch.nested.nested_tensor([ONE, ONE])
    loop = {}
    loop["loop"] = loop
    return [
        (rw.all_gather, LARGE, {"a": ONE.to_sparse()}, TypeError, 'value["a"] is a sparse tensor. Call .to_dense()'),
        (rw.all_gather, LARGE, (ONE, nested), TypeError, "value[1] is a nested tensor. Call .unbind()"),
        (rw.all_gather, LARGE, ONE.to("meta"), TypeError, "value is on the meta device"),
        (
            rw.all_gather,
            ["a"],
            {"a": "b"},
            TypeError,
            'value["a"] is a bare string, which has no rows. Put it in a list',
        ),
        (
            rw.all_gather,
            ONE,
            3,
            TypeError,
            "of type int, which has no rows. Put it in a list, or use all_gather_object",
        ),
        (rw.all_gather, ONE, [ONE], TypeError, "Pass a tuple if they are fields"),
        (rw.all_gather, ONE, np.ma.ones(1), TypeError, "value is a masked array"),
        (rw.all_gather, ONE, loop, ValueError, "contains itself"),
        (rw.all_gather, {"a": [1]}, {"a": [1, Unpicklable()]}, TypeError, 'value["a"][1] cannot be pickled (OSError'),
        (lambda dim: rw.all_gather(ONE, dim=dim), 0, 1, IndexError, "dim=1 is out of range for value"),
        (lambda dim: rw.all_gather(ONE, dim=dim), 0, "rows", TypeError, "'str' object cannot be interpreted"),
        (rw.all_reduce, LARGE, {"a": "b"}, TypeError, 'value["a"] is of type str'),
        (rw.all_reduce, LARGE, [np.array(["a"])], TypeError, "value[0] is an array of <U1"),
        (rw.all_reduce, LARGE, [np.ones(1, np.longdouble)], TypeError, "value[0] is an array of float"),
        (rw.all_reduce, LARGE, np.timedelta64(1, "ns"), TypeError, "value is of type timedelta64"),
        (rw.all_reduce, LARGE, ONE.to_sparse(), TypeError, "value is a sparse tensor"),
        (lambda value: rw.all_reduce(value, "max"), 1, 1j, TypeError, "value is complex, so it has no max"),
        (lambda op: rw.all_reduce(1, op), "sum", "avg", ValueError, "op must be one of 'sum', 'mean'"),
        (rw.all_gather_object, LARGE, {"a": [threading.Lock()]}, TypeError, 'value["a"][0] cannot be pickled'),
        (rw.gather_object, LARGE, lambda: 1, TypeError, "value cannot be pickled"),
        (rw.broadcast, None, [LARGE, Unpicklable()], TypeError, "value[1] cannot be pickled"),
        (lambda rank: rw.broadcast(1, rank), 0, -1, ValueError, "source=-1 is not a rank"),
        (lambda rank: rw.gather_object(1, rank), 0, 3, ValueError, "destination=3 is not a rank"),
        (lambda rank: rw.broadcast(1, rank), 0, "main", TypeError, "source must be a rank"),
        (rw.average_metrics, {}, [1.0], TypeError, "metrics must be a dict"),
        (rw.average_metrics, {}, {"a": LARGE}, TypeError, 'metrics["a"] has shape [50000]'),
        (rw.average_metrics, {}, {"a": "1"}, TypeError, 'metrics["a"] must be a real number, not str'),
        (rw.average_metrics, {}, {"a": np.complex64(1)}, TypeError, 'metrics["a"] must be a real number'),
        (lambda weight: rw.average_metrics({}, weight=weight), 1, -1, ValueError, "weight must be finite and not neg"),
        (rw.any_rank, True, LARGE, RuntimeError, "more than one value is ambiguous"),
        (rw.assert_same, 1, {"a": Unpicklable()}, TypeError, 'value["a"] cannot be compared'),
        (lambda seconds: rw.barrier(timeout=seconds), 60, "soon", (TypeError, ValueError), "timeout"),
    ]


@pytest.mark.ranks(1, 2, 3)
def test_a_local_failure_reaches_the_others_from_the_same_call():
    for collective, good, bad, kind, phrase in local_failures():
        with pytest.raises(kind if rw.is_main() else rw.PeerError) as caught:
            collective(bad if rw.is_main() else good)
        assert phrase in str(caught.value)
        assert_in_step()
        _, *others = rw.all_gather_object(str(caught.value))
        if not rw.is_main():
            assert set(others) == {str(caught.value)}
            assert str(caught.value).startswith(f"rank 0 ({HOST}) failed in ")
            assert " at test_errors.py:" in str(caught.value)
            assert (caught.value.ranks, caught.value.recoverable) == ((0,), True)


@pytest.mark.ranks(3)
def test_several_ranks_fail_at_once():
    with pytest.raises(rw.PeerError if rw.is_main() else TypeError) as caught:
        rw.all_gather(ONE if rw.is_main() else "text")
    if rw.is_main():
        assert caught.value.ranks == (1, 2)
        assert "(as did rank 2)" in str(caught.value)
    with pytest.raises(TypeError, match="bare string"):
        rw.all_gather("text")
    assert_in_step()


@pytest.mark.ranks(2)
def test_a_failure_during_a_transfer_ends_the_job_for_all(monkeypatch):
    def out_of_memory(*form):
        raise MemoryError("no room")

    if rw.rank() == 1:
        monkeypatch.setattr("rankwise.collectives.buffers.allocate", out_of_memory)
    with pytest.raises(MemoryError if rw.rank() else rw.PeerError, match="no room") as caught:
        rw.all_gather(LARGE)
    if rw.is_main():
        assert (caught.value.ranks, caught.value.recoverable) == ((1,), False)
    with pytest.raises(rw.PeerError, match="the job has failed"):
        rw.barrier()
