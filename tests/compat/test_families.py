"""The drop-ins of the other families. test_references.py compares their results with plain torch."""

import json
import re
import types

import pytest
import torch
import torch.distributed as dist
from support.families import JOINS, cases, joining

import rankwise as rw
from rankwise import compat
from rankwise.compat import comm, detr, dino, guided_diffusion, mae, mmcv, timm

FIELDS = {
    "dino": lambda rank, size: {"rank": rank, "world_size": size, "gpu": rank},
    "timm": lambda rank, size: {"rank": rank, "world_size": size, "local_rank": rank, "distributed": size > 1},
}
FIELDS["open_clip"] = FIELDS["timm"]
FIELDS["detr"] = FIELDS["mae"] = lambda rank, size: (
    {**FIELDS["dino"](rank, size), "distributed": True, "dist_backend": "gloo"} if size > 1 else {"distributed": False}
)


def seen_by(ranks):
    assert [rank.returncode for rank in ranks] == [0] * len(ranks), ranks
    return [json.loads(rank.stderr.splitlines()[-1]) for rank in ranks]


# Every way runs at one size at least. The tests below also join with detr and mae on two ranks.
ALONE = ["detr.init_distributed_mode", "mae.init_distributed_mode", "dino.init_distributed_mode", "comm.setup_slurm"]
ALONE += ["mmcv.init_dist", "open_clip.init_distributed_device", "guided_diffusion.setup_dist", "edm.init"]


@pytest.mark.parametrize(("name", "size"), cases(alone=ALONE, together=JOINS.keys() - ALONE))
def test_joining(jobs, name, size):
    source = joining(name, "cpu")
    ranks = jobs.run_ranks(source, size) if size > 1 else [jobs.start(source).wait()]
    family = name.partition(".")[0]
    for rank, seen in enumerate(seen_by(ranks)):
        assert (seen["place"], seen["device"]) == ([rank, size], "cpu")
        assert seen["group"] == (size > 1 or family not in ("detr", "mae", "open_clip", "timm"))
        assert ("hello" in ranks[rank].stdout) == (rank == 0 or family not in ("detr", "mae", "dino", "dinov2"))
        assert (seen["start"] == "spawn") == (name in ("mmcv.init_dist", "mmcv.init_dist_pytorch", "mmcv.with_options"))
        if family in FIELDS:
            assert seen["args"] == {"device": "cpu", **FIELDS[family](rank, size)}
        assert seen["result"] == {
            "mmcv.setup_distributed": [rank, size],
            "mmcv.init_dist_slurm": [size, rank],
            "mmcv.init_dist_pytorch": [size, rank],
            "open_clip.init_distributed_device": "device(type='cpu')",
            "timm.init_distributed_device": "device(type='cpu')",
        }.get(name)
        if family in ("dinov2", "edm", "guided_diffusion"):
            assert None not in seen["exported"]


def test_with_no_gpu_open_clip_takes_the_cpu_and_timm_refuses(jobs):
    process = jobs.start(joining("open_clip.init_distributed_device", "cuda")).wait()
    assert (seen_by([process])[0]["args"]["device"], "so it runs on the CPU" in process.stderr) == ("cpu", True)
    with pytest.raises(rw.LaunchError, match="sees no such device"):
        timm.init_distributed_device(types.SimpleNamespace(device="cuda"))


def test_a_second_call_and_a_wrong_launcher(jobs):
    source = """
        import pytest
        from rankwise.compat import dinov2, guided_diffusion, mmcv
        with pytest.raises(ValueError, match="'pytorch' or 'slurm', not 'mpi'"):
            mmcv.init_dist("mpi")
        dinov2.enable()
        guided_diffusion.setup_dist()
        with pytest.raises(RuntimeError, match="already been enabled"):
            dinov2.enable()
    """
    assert jobs.start(source).wait().returncode == 0


@pytest.mark.ranks(1)
def test_maes_print_is_muted_with_8_ranks_and_not_with_9(monkeypatch, capsys):
    for size in (8, 9):
        monkeypatch.setattr(mae, "get_world_size", lambda size=size: size)
        mae.setup_for_distributed(is_master=False)
        print(size)
    assert capsys.readouterr().out.split()[1:] == ["9"]


@pytest.mark.parametrize(("size", "printing"), [(2, 1), pytest.param(9, 9, marks=pytest.mark.thorough)])
def test_maes_print_shows_the_time_and_is_muted_up_to_8_ranks(jobs, size, printing):
    lines = "".join(rank.stdout for rank in jobs.run_ranks(joining("mae.init_distributed_mode", "cpu"), size))
    assert re.fullmatch(r"(\[\d\d:\d\d:\d\d[.\d]*\] hello\n)" + f"{{{printing}}}", lines)


def test_nodist_leaves_each_process_alone(jobs):
    seen = seen_by(jobs.run_ranks(joining("mae.init_distributed_mode", "cpu", nodist=True), 2))
    assert [(each["place"], each["args"]["distributed"]) for each in seen] == [([0, 1], False)] * 2


FROM_A_CHECKPOINT = {"rank": 0, "world_size": 4, "gpu": None, "dist_url": "env://", "distributed": True}


def test_args_from_a_larger_job_give_way_to_the_launcher(jobs):
    source = joining("mae.init_distributed_mode", "cpu", **FROM_A_CHECKPOINT)
    alone, *ranks = seen_by([jobs.start(source).wait(), *jobs.run_ranks(source, 1), *jobs.run_ranks(source, 2)])
    assert alone["args"] == {**FROM_A_CHECKPOINT, "device": "cpu", "distributed": False}
    assert [[each["args"][name] for name in ("rank", "world_size")] for each in ranks] == [[0, 1], [0, 2], [1, 2]]


def test_a_parsers_defaults_make_no_group(jobs):
    source = joining("detr.init_distributed_mode", "cpu", world_size=4, dist_url="tcp://127.0.0.1:1")
    assert seen_by([jobs.start(source).wait()])[0]["group"] is False


def test_world_info_answers_with_only_a_local_rank(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert (timm.world_info_from_env(), timm.is_distributed_env()) == ((3, 0, 1), False)
    for name, value in {"RANK": "2", "WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(rw.LaunchError):
        timm.is_distributed_env()


def test_hydras_and_omegaconfs_configs(jobs):
    source = """
        from omegaconf import OmegaConf
        from rankwise.compat import init_distributed_mode

        closed, open_ = OmegaConf.create({"rank": -1, "distributed": None, "device": None}), OmegaConf.create({})
        OmegaConf.set_struct(closed, True)
        init_distributed_mode(closed), init_distributed_mode(open_)
        assert closed == {"rank": 0, "distributed": False, "device": "cpu"}
        assert (open_.world_size, open_.device) == (1, "cpu")
        OmegaConf.set_readonly(closed, True)
        init_distributed_mode(closed)
    """
    assert "read-only" in jobs.start(source).wait().stderr.rpartition("Traceback")[2]


@pytest.mark.ranks(2)
def test_reduce_dict_promotes_and_sorts():
    def on_rank_1(dtype):
        return torch.tensor(3, dtype=dtype if rw.rank() else torch.float32, device=rw.device())

    halves = torch.tensor(40_000, dtype=torch.half, device=rw.device())
    values = {"int": on_rank_1(torch.long), "half": on_rank_1(torch.half), "big": halves, "a": on_rank_1(None).float()}
    totals = detr.reduce_dict(values, average=False)
    assert [(key, each.item()) for key, each in totals.items()] == [("a", 6), ("big", 80_000), ("half", 6), ("int", 6)]
    assert {each.dtype for each in totals.values()} == {torch.float32}
    assert detr.reduce_dict({"only": on_rank_1(torch.bfloat16)})["only"].item() == 3
    assert detr.reduce_dict({"n": on_rank_1(None).long(), "a": halves}, False)["n"].dtype == torch.long
    with pytest.raises(rw.MismatchError, match="keys"):
        detr.reduce_dict({str(rw.rank()): halves})


@pytest.mark.ranks(2)
def test_what_would_hang_or_crash_a_copy_is_explained():
    with pytest.raises(TypeError, match=r"got bytes.*rankwise\.compat\.detr"):
        compat.all_gather(b"key")
    with pytest.raises(rw.MismatchError):
        guided_diffusion.sync_params([torch.ones(1 + rw.rank(), device=rw.device())])
    param = torch.ones(1, device=rw.device())
    param.grad = param.clone() if rw.rank() else None
    with pytest.raises(rw.MismatchError):
        comm.gather_grad([param])


@pytest.mark.ranks(2)
def test_a_sums_gradient_passes_through_to_this_rank_alone():
    own = torch.ones(1, device=rw.device(), requires_grad=True)
    mean = timm.reduce_tensor(own * (1 + rw.rank()), 2)
    if rw.rank():  # It does not communicate.
        mean.backward()
    assert (mean.item(), own.grad) == (1.5, 1 if rw.rank() else None)


@pytest.mark.ranks(2)
def test_node_groups_and_turns(tmp_path):
    for number, place in ((None, (rw.rank(), 2)), (1, (0, 1)), (2, (rw.rank(), 2))):
        comm.create_local_process_group(number)
        group = comm.get_local_process_group()
        comm.create_local_process_group(number)
        assert (comm.get_local_rank(), comm.get_local_size(), comm.get_local_process_group()) == (*place, group)
        assert comm.all_gather(rw.rank(), group) == dist.get_process_group_ranks(group)
    with comm.wait_for_the_master():
        assert (tmp_path / "data").exists() == (rw.rank() > 0)
        (tmp_path / "data").touch()


@pytest.mark.ranks(2)
def test_rank_0_alone_may_save_and_load(tmp_path):
    saved = mmcv.master_only(lambda: torch.save({"a": torch.ones(1)}, tmp_path / "a.pt") or True)()
    assert saved is (True if rw.is_main() else None)
    if saved:
        assert guided_diffusion.load_state_dict(str(tmp_path / "a.pt"), map_location="meta")["a"].is_meta
    assert guided_diffusion.dev() == rw.device()


def test_a_group_that_the_program_made_needs_no_other_set_up(jobs):
    source = """
        import sys, torch.distributed as dist
        from rankwise.compat import comm

        rank = int(sys.argv[1])
        dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
        comm._LOCAL_PROCESS_GROUP = dist.new_group([0, 1])  # As YOLOX's launcher does.
        assert rank == 0 or comm.get_local_rank() == 1
        with comm.wait_for_the_master():
            print(comm.get_local_size())
        print(comm.gather(rank))
        comm.synchronize()
    """
    url = f"tcp://127.0.0.1:{jobs.free_port()}"
    ranks = [jobs.start(source, rank, url) for rank in range(2)]
    assert [rank.wait().stdout.splitlines()[-2:] for rank in ranks] == [["2", "[0, 1]"], ["2", "[]"]], ranks


def test_meters(capsys):
    log = dino.MetricLogger(delimiter="|")
    log.update(lr=0.00002, loss=1)
    assert (str(log), log.global_avg()) == (
        "lr: 0.000020 (0.000020)|loss: 1.000000 (1.000000)",
        "lr: 0.0000|loss: 1.0000",
    )
    assert list(detr.MetricLogger().log_every(range(9), 1, max_iter=2)) == [0, 1, 2]
    assert re.findall(r"\[\d/\d\]", capsys.readouterr().out) == ["[0/2]", "[1/2]", "[2/2]"]
