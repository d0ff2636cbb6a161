"""What a checkpoint holds, and what it refuses."""

import argparse
import collections
import pickle
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoints.run import RUNS_FSDP, build, train, train_step
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import rankwise as rw
from rankwise.checkpoints import folders
from rankwise.checks import digests

VERSION_1 = Path(__file__).with_name("version_1")
needs_fsdp = pytest.mark.skipif(not RUNS_FSDP, reason="this FSDP2 cannot run on the CPU")
pytestmark = pytest.mark.filterwarnings("ignore:DTensor random operators")


class Stateful:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return self.value

    def load_state_dict(self, value):
        self.value = value


def saved(folder, state, step=1, **options):
    with rw.Checkpoints(folder, state, **options) as checkpoints:
        checkpoints.save(step)
    return folder / f"step-{step:08}"


def odd_values():
    return {
        "numbers": [None, True, 2**100, float("inf"), 1j, b"x", {1}],
        "keys": {1: "int", "1": "str", "a.b": 2, "a": {"b": 3}, (1, 2): torch.ones(1)},
        "empty": [{}, [], (), torch.empty(0, 3)],
        "tuple": (torch.arange(3), {"deep": [torch.tensor(1.5, dtype=torch.bfloat16)]}),
        "numpy": [
            np.float64(0.1),
            np.arange(6).reshape(2, 3).T,
            np.bool_(True),
            np.random.default_rng(0).bit_generator.state,
        ],
        "counter": collections.Counter([3, 3]),
        "views": [torch.arange(12.0).view(3, 4).T, torch.ones(1).expand(3), torch.tensor([1j]).conj()],
        "history": [{"loss": step} for step in range(200)],
    }


@pytest.mark.ranks(1, 2)
def test_values_come_back_with_their_types(tmp_path):
    folder = saved(tmp_path, {"dict": odd_values(), "object": Stateful(odd_values()), "number": Stateful(3)})
    state = {"dict": {"stale": 1}, "object": Stateful(None), "number": Stateful(0)}
    assert rw.Checkpoints(tmp_path, state).restore() == 1
    for restored in (state["dict"], state["object"].value, rw.load_checkpoint(folder)["dict"]):
        assert repr(restored) == repr(odd_values())
    assert state["number"].value == 3


@pytest.mark.ranks(1)
def test_a_dict_is_restored_in_place_unless_entries_share_their_memory(tmp_path):
    def state(scale, first, second, lists):
        return {
            "d": {
                "scale": scale,
                "first": first,
                "second": second,
                "inner": {"seen": lists[0]},
                "a": lists[1],
                "b": lists[2],
            }
        }

    saved(tmp_path, state(nn.Parameter(torch.tensor(7.0)), torch.ones(1), torch.full([1], 2.0), [[1], [2], [3]]))
    scale, zeros, seen, shared = nn.Parameter(torch.tensor(0.0)), torch.zeros(1), [], []
    fresh = state(scale, zeros, zeros, [seen, shared, shared])
    rw.Checkpoints(tmp_path, fresh).restore()
    found = fresh["d"]
    assert (found["scale"] is scale, scale.item(), seen) == (True, 7, [1])
    assert (found["first"].item(), found["second"].item(), found["a"], found["b"]) == (1, 2, [2], [3])


@pytest.mark.ranks(1)
def test_views_are_restored_in_place_unless_they_overlap(tmp_path):
    saved(tmp_path, {"d": {"left": torch.ones(2), "right": torch.full([2], 2.0), "tail": torch.full([3], 3.0)}})
    flat = torch.zeros(4)
    rw.Checkpoints(tmp_path, {"d": (views := {"left": flat[:2], "right": flat[2:], "tail": flat[1:]})}).restore()
    assert (flat.tolist(), views["tail"].tolist()) == ([1, 1, 2, 2], [3, 3, 3])
    rw.Checkpoints(tmp_path, {"d": (views := {"left": flat[2:]})}).restore()  # As a row of the dataset might be.
    assert (flat.tolist(), views["left"].tolist()) == ([1, 1, 2, 2], [1, 1])


@needs_fsdp
@pytest.mark.ranks(2)
def test_fsdp_saves_and_restores_after_an_evaluation(tmp_path):
    def evaluated():
        state = build("fsdp")
        train_step(state, next(iter(state["loader"])))
        with torch.no_grad():
            state["model"](torch.ones(2, 6))
        return state | {"empty": {"x": distribute_tensor(torch.empty(0, 3), init_device_mesh("cpu", (2,)), [Shard(0)])}}

    assert "6.weight" in rw.load_checkpoint(saved(tmp_path, evaluated()))["optimizer"]["state"]
    assert rw.Checkpoints(tmp_path, evaluated()).restore() == 1


@pytest.mark.ranks(2)
def test_wrappers_do_not_change_the_names(tmp_path):
    def net():
        model = nn.Sequential(nn.Linear(2, 2), nn.utils.spectral_norm(nn.Linear(2, 2)), nn.Linear(2, 2))
        model[2].weight = model[0].weight
        return model

    first, second = net(), net()
    first[0] = torch.compile(first[0], backend="eager")
    second[1] = torch.compile(second[1], backend="eager")
    folder = saved(tmp_path, {"model": torch.compile(rw.ddp(first), backend="eager")})
    rw.Checkpoints(tmp_path, {"model": second}).restore()
    assert torch.equal(second[2].weight, first[2].weight)
    assert second[2].weight is second[0].weight
    net().load_state_dict(rw.load_checkpoint(folder)["model"])


@pytest.mark.ranks(1)
def test_an_optimizers_state_keeps_its_dtype_and_its_parameters_layout(tmp_path):
    def state():
        model = nn.Conv2d(2, 3, 2, bias=False).to(torch.bfloat16, memory_format=torch.channels_last)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), momentum=0.9)}

    first, second = state(), state()
    moment = torch.rand(3, 2, 2, 2)
    first["optimizer"].state[first["model"].weight]["momentum_buffer"] = moment
    saved(tmp_path, first)
    rw.Checkpoints(tmp_path, second).restore()
    found = second["optimizer"].state[second["model"].weight]["momentum_buffer"]
    assert (torch.equal(found, moment), found.stride()) == (True, second["model"].weight.stride())


@pytest.mark.ranks(2)
def test_each_rank_gets_its_own_state_buffers_and_random_streams(tmp_path):
    def state():
        return {"norm": nn.BatchNorm1d(1)}

    first, second, own = state(), state(), {}
    rw.seed(0, per_rank=True)
    first["norm"](torch.randn(4, 1))
    folder = saved(tmp_path, first, per_rank={"own": {"rank": rw.rank(), "rows": torch.ones(rw.rank())}})
    upcoming = torch.rand(1)
    rw.Checkpoints(tmp_path, second, per_rank={"own": own}).restore()
    assert (own["rank"], len(own["rows"]), torch.rand(1)) == (rw.rank(), rw.rank(), upcoming)
    assert torch.equal(second["norm"].running_mean, first["norm"].running_mean)
    assert torch.equal(rw.load_checkpoint(folder)["norm"]["running_mean"], rw.broadcast(first["norm"].running_mean))


@pytest.mark.ranks(4)
def test_any_placements_are_written_once_and_read_into_any_others(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "BYTES_IN_A_PIECE", 40_000)
    mesh, whole = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), torch.arange(301.0 * 203).view(301, -1)
    layouts = [(mesh, [Replicate(), Shard(0)]), (mesh, [Shard(0), Shard(1)]), (mesh["tp"], [Shard(1)]), None]
    for step, layout in enumerate(layouts):
        folder = saved(tmp_path, {"d": {"x": distribute_tensor(whole, *layout) if layout else whole}}, step)
        sizes = [file.stat().st_size for file in folder.glob("*.distcp")]
        assert max(sizes) < 0.5 * whole.nbytes, sizes
        for other in layouts:
            x = distribute_tensor(whole * 0, *other) if other else whole * 0
            rw.Checkpoints(tmp_path, {"d": {"x": x}}).restore()
            assert torch.equal(x.full_tensor() if other else x, whole)
        rw.barrier()


@pytest.mark.ranks(1)
def test_a_tensor_whose_rows_are_too_large_for_a_chunk_is_split_again(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "BYTES_IN_A_PIECE", 40)
    whole = torch.arange(2.0 * 3 * 25).view(1, 25, 3, 2).permute(0, 3, 2, 1)
    folder = saved(tmp_path, {"d": {"x": whole}})
    chunks = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata["d.x"].chunks
    assert sorted(chunk.sizes.numel() for chunk in chunks) == [5] * 6 + [10] * 12
    assert torch.equal(rw.load_checkpoint(folder)["d"]["x"], whole)


def one_changed(rank):
    values = torch.zeros(100_000)
    values[70_000] = rank
    return values


def on_a_replicated_mesh(rank):
    return DTensor.from_local(torch.full([2], rank), init_device_mesh("cpu", (2,)), [Replicate()])


DIFFERENCES = {
    "a number": (lambda rank: {"x": rank}, r'\["x"\] differs.\n +rank 0 .* 0\n +rank 1 .* 1\n'),
    "one element": (lambda rank: {"x": one_changed(rank)}, r'\["x"\] differ.*difference from rank 0 is 1\n'),
    "a float's last bits": (lambda rank: {"x": torch.ones(9) + 1e-6 * rank}, r'\["x"\] differ'),
    "an order": (lambda rank: {"x": torch.arange(100_000).roll(rank)}, r'\["x"\] differ'),
    "a list": (lambda rank: {"x": [0, rank]}, r'\["x"\] differs'),
    "a key": (lambda rank: {"x": 1} if rank else {}, r'\["x"\] differs.\n +rank 0 .* missing'),
    "a replica": (lambda rank: {"x": on_a_replicated_mesh(rank)}, r'\["x"\] differ'),
}


@pytest.mark.parametrize("case", DIFFERENCES)
@pytest.mark.ranks(2)
def test_state_that_differs_between_ranks_is_refused_and_kept(tmp_path, case):
    make, message = DIFFERENCES[case]
    checkpoints = rw.Checkpoints(tmp_path, {"d": make(rw.rank())})
    for attempt in (checkpoints.restore, lambda: checkpoints.save(5)):
        with pytest.raises(rw.MismatchError, match=rf'(?s)state\["d"\]{message}.*`per_rank`') as caught:
            attempt()
    assert (checkpoints.steps, "refused-step-00000005" in str(caught.value)) == ([], True)
    assert rw.load_checkpoint(tmp_path / "refused-step-00000005")["d"].keys() == make(0).keys()


@pytest.mark.ranks(2)
def test_the_first_restore_finds_what_cannot_be_saved(tmp_path):
    partial = DTensor.from_local(torch.ones(1), init_device_mesh("cpu", (2,)), [Partial()])
    for value, message in [
        ([1, argparse.Namespace()], r"\[1\] holds argparse.Namespace, which"),
        (lambda: 0, " cannot be saved"),
        (partial, " is a DTensor that is not yet summed"),
    ]:
        with pytest.raises(TypeError, match=rf'state\["config"\]\["x"\]{message}'):
            rw.Checkpoints(tmp_path, {"config": {"x": value}}).restore()
    with pytest.raises(TypeError if rw.rank() else rw.PeerError, match=r'per_rank\["own"\]\["x"\] holds'):
        rw.Checkpoints(tmp_path, {}, per_rank={"own": {"x": argparse.Namespace() if rw.rank() else 0}}).restore()
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert rw.load_checkpoint(saved(tmp_path, {"c": {"x": argparse.Namespace(a=1)}}))["c"]["x"].a == 1
    with pytest.raises(rw.RankwiseError, match=r"c\.x in .* holds argparse\.Namespace, and loading that could run"):
        rw.Checkpoints(tmp_path, {"c": {}}).restore()


def program(*layers, reverse=False, **more):
    rw.seed(len(more) + len(layers), per_rank=False)
    model = nn.Sequential(*(nn.Linear(*layer) for layer in layers))
    return {"model": model, "optimizer": torch.optim.Adam([*model.parameters()][:: -1 if reverse else 1]), **more}


@pytest.mark.ranks(2)
def test_a_program_that_has_changed_is_told_where_and_is_left_as_it_was(tmp_path):
    saved(tmp_path, program((2, 3), (3, 3), extra={}))
    doubled = program((2, 3), (3, 3), extra={})
    doubled["model"].double()
    tied = program((2, 3), (3, 3), extra={})
    tied["model"][1].bias = tied["model"][0].bias
    plain = program((2, 3), (3, 3))["model"]
    for state, message in [
        (program((2, 3), (3, 3)), r'it also has state\["extra"\]'),
        (program((2, 3), (3, 3), extra={}, new={}), r'it lacks state\["new"\]'),
        (program((2, 3), extra={}), r'it also has state\["model"\]\["1.weight"\], and 1 more'),
        (program((2, 3), (3, 3), (3, 3), extra={}), r'it lacks state\["model"\]\["2.weight"\]'),
        (
            program((2, 3), (3, 4), extra={}),
            r'\["1.weight"\] is torch.float32 \[3, 3\], and not torch.float32 \[4, 3\]',
        ),
        (
            doubled | {"optimizer": torch.optim.SGD(plain.parameters()), "model": plain},
            "is of the class SGD, which was not so",
        ),
        (tied, r'state\["model"\] has 1.bias tied to 0.bias, which was not so'),
        (doubled, r'\["0.weight"\] is torch.float32 \[3, 2\], and not torch.float64'),
        (program((2, 3), (3, 3), reverse=True, extra={}), r'state\["optimizer"\] has 0.weight in the place of 1.bias'),
    ]:
        state["model"][0].bias.data.zero_()
        with pytest.raises(rw.RankwiseError, match=f"does not fit this program: .*{message}"):
            rw.Checkpoints(tmp_path, state).restore()
        assert not state["model"][0].bias.any()


@pytest.mark.ranks(3)
def test_on_another_number_of_ranks(tmp_path):
    """The checkpoint of the format's version 1, from two ranks, with FSDP2."""
    rw.run_on_main(lambda: shutil.copytree(VERSION_1, tmp_path / "run") and None)
    state = build("ddp")
    rw.seed(0, per_rank=False)
    assert rw.Checkpoints(tmp_path / "run", state).restore() == 6
    assert len(rw.all_gather(torch.rand(1)).unique()) == 3


@needs_fsdp
@pytest.mark.ranks(2)
def test_version_1_resumes_to_the_weights_of_its_time(tmp_path):
    rw.run_on_main(lambda: shutil.copytree(VERSION_1, tmp_path / "run") and None)
    before, after = rw.load_checkpoint(VERSION_1 / "step-00000006"), train(build("fsdp", seed=9), tmp_path / "run", 9)
    assert before["loader"] == {"step": 6, "epoch": 1, "position": 24, "length": 50, "seed": 0, "shuffle": True}
    assert after["model"]["6.weight"][0, :3].tolist() == pytest.approx([0.2050597, 0.0358544, -0.0659373], abs=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@needs_fsdp
@pytest.mark.ranks(2)
def test_torchs_own_tools_read_it(tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    whole, fresh = train(build("fsdp"), tmp_path, 2), build("fsdp", seed=1)
    model, optimizer = get_state_dict(fresh["model"], fresh["optimizer"])
    dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path / "step-00000002")
    assert torch.equal(model["0.weight"].full_tensor(), whole["model"]["0.weight"])
    moment = optimizer["state"]["0.weight"]["exp_avg"].full_tensor()
    assert torch.equal(moment, whole["optimizer"]["state"]["0.weight"]["exp_avg"])
    dcp_to_torch_save(tmp_path / "step-00000002", file := tmp_path / f"{rw.rank()}.pt")
    torch.testing.assert_close(torch.load(file, weights_only=False)["model"], whole["model"])


@pytest.mark.ranks(1)
def test_restoring_runs_no_code_from_the_metadata(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder = saved(tmp_path, {})
    manifest, data = folders.read_manifest(folder), pickle.dumps(Touch())
    (folder / ".metadata").write_bytes(data)
    (folder / "rankwise.json").unlink()
    files = manifest.files | {".metadata": folders.Checksum(len(data), zlib.crc32(data))}
    folders.commit(folder, manifest._replace(files=files))
    with pytest.raises(rw.RankwiseError, match=r"holds _?io\.open, and loading that could run code"):
        rw.Checkpoints(tmp_path, {}).restore()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: rw.Checkpoints("a", nn.Linear(1, 1)), TypeError, "state must be a dict"),
        (lambda: rw.Checkpoints("a", {"epoch": 3}), TypeError, r'state\["epoch"\] is of type int.*Put it in a dict'),
        (lambda: rw.Checkpoints("a", {"rankwise": {}}), ValueError, "other than"),
        (lambda: rw.Checkpoints("a", {}, keep=0), ValueError, "keep must be at least 1"),
        (lambda: rw.Checkpoints("s3://bucket/a", {}), ValueError, "is a URL"),
        (lambda: rw.Checkpoints("a", {}).save(1.5), TypeError, "step must be an integer"),
    ],
)
def test_a_bad_argument_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
