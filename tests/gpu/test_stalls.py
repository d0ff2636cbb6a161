"""Stalls and deaths on nccl, where a rank waits at whichever line first needs a result."""

import signal

import pytest
import torch
from monitor.matrix import alarms, at, blamed, last_words, script, thorough, thorough_except

pytestmark = pytest.mark.slow
QUICK = {"RANKWISE_STALL_WARNING": 4, "TORCH_FR_BUFFER_SIZE": 2000}  # The recorder is off by default before 2.11.
CALLS = {
    "raw": "dist.all_reduce(x); x.sum().item()",
    "ddp": "model(x).sum().backward(); model.module.bias.grad.item()",
    "ours": "rw.all_reduce(x).sum().item()",
}


def program(call, fault, backend="nccl"):
    """Rank 1 has the fault before the fourth step."""
    return script(f"""
        record_blame()
        rw.init(backend={backend!r})
        model, x = rw.ddp(torch.nn.Linear(2, 1)), torch.zeros(1, 2, device="cuda")
        for step in range(5):
            if step == 3 and rw.rank() == 1:
                {fault}
            {CALLS[call]}
    """)


@pytest.mark.parametrize("call", thorough_except(["ddp"], CALLS))
def test_a_late_rank_is_named_and_the_job_goes_on(gpu, call):
    source = program(call, 'until("go")')
    ranks = gpu.start_ranks(source, 3, env=QUICK)
    ranks[0].wait_for(f"{at(source, 'until(')} in <module>")
    (gpu.folder / "go").touch()
    assert [rank.wait().returncode for rank in ranks] == [0, 0, 0], ranks
    assert blamed(ranks[0]) == {1}, ranks
    assert f"at {at(source, CALLS[call])} for rank 1 (" in ranks[0].stderr, ranks


def test_a_collective_that_all_have_started_and_that_does_not_end_is_reported(gpu):
    source = script("""
        rw.init()
        x = torch.ones(1, device="cuda")
        torch.cuda._sleep(60 * 10**9)
        dist.all_reduce(x)
        x.item()
    """)
    first, _ = gpu.start_ranks(source, 2, env=QUICK)
    first.wait_for("NCCL_P2P_DISABLE=1")
    assert f"at {at(source, 'x.item()')}. No rank is late, but the GPUs do not finish the call." in first.stderr, first


def test_ranks_that_work_for_long_after_a_collective_are_not_reported(gpu):
    source = script("""
        rw.init(stall_warning=2)
        x = torch.ones(1, device="cuda")
        dist.all_reduce(x)
        time.sleep(5)
        torch.cuda._sleep(5 * 10**9)
        print(x.item())
    """)
    for rank in gpu.run_ranks(source, 2):  # With so short a warning, a slow `init` may be reported.
        assert (rank.returncode, rank.stdout, "train.py" in alarms(rank)) == (0, "2.0\n", False), rank
        assert "busy" not in rank.stderr.partition("no rank has moved")[2], rank


ENDS = {
    "raises": ("raise ValueError('bad batch')", 1, "raised ValueError: bad batch"),
    "exits": ("sys.exit(7)", 7, "has left the job"),
    "is killed": ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL, "was killed or crashed"),
}


@pytest.mark.parametrize("end", thorough_except(["raises"], ENDS))
def test_our_call_raises_when_a_rank_ends(gpu, end):
    fault, code, words = ENDS[end]
    first, second = gpu.run_ranks(program("ours", fault), 2)
    assert (first.returncode, second.returncode) == (1, code), (first, second)
    assert (blamed(first, kinds=["error"]), words in last_words(first)) == ({1}, True), first


@pytest.mark.parametrize("end", thorough_except(["is killed"], ENDS))
def test_a_rank_that_waits_on_nccl_says_who_has_ended(gpu, end):
    fault, code, words = ENDS[end]
    first, second = gpu.start_ranks(program("ddp", fault), 2)
    first.wait_for(words)
    assert (second.wait().returncode, blamed(first)) == (code, {1}), (first, second)


def test_with_a_mixed_backend_a_rank_that_has_left_is_named(gpu):
    first, second = gpu.start_ranks(program("raw", "sys.exit()", "cpu:gloo,cuda:nccl"), 2)
    first.wait_for("has left the job")
    assert (second.wait().returncode, blamed(first)) == (0, {1}), (first, second)


def test_a_rank_that_exits_with_a_collective_that_nobody_joins_keeps_its_exit_code(gpu):
    source = script("""
        rw.init()
        if rw.is_main():
            dist.all_reduce(torch.ones(1, device="cuda"))
            sys.exit(7)
    """)
    first, second = gpu.run_ranks(source, 2)
    assert (first.returncode, second.returncode) == (7, 0), (first, second)
    assert "was aborted, so its last results are wrong: rank 1 (" in first.stderr, first


SAVES_AFTER_A_CRASH = script("""
    rw.init(timeout=float(sys.argv[1]))
    model = rw.ddp(torch.nn.Linear(2, 1, bias=False))
    optimizer, x = torch.optim.SGD(model.parameters(), 0.5), torch.ones(1, 2, device="cuda")
    try:
        for step in range(9):
            if step == 2:
                rw.save_checkpoint({"step": step, **model.state_dict()}, "last.pt")
            if step == 3 and rw.rank():
                torch.cuda.synchronize()  # Or it may die with its part of the last step still queued.
                os.kill(os.getpid(), signal.SIGKILL)
            if step == 3 and sys.argv[2] == "between steps":
                rw.barrier()
            model(x).sum().backward()
            optimizer.step()
            rw.barrier()
    except rw.PeerError:
        rw.save_checkpoint({"step": step, **model.state_dict()}, "last.pt")
""")


def step_in(path):
    return torch.load(path, map_location="cpu")["state"]["step"]


def test_a_save_after_a_crash_leaves_the_file_if_a_collective_cannot_finish(gpu):
    first, _ = gpu.run_ranks(SAVES_AFTER_A_CRASH, 2, 600, "in a step", timeout=120)
    assert (first.returncode != 0, "last.pt is untouched" in first.stderr) == (True, True), first
    assert step_in(gpu.folder / "last.pt") == 2


def test_a_save_after_a_crash_leaves_the_file_if_a_collective_was_aborted(simulated):
    first, _ = simulated.run_ranks(SAVES_AFTER_A_CRASH, 2, 9, "in a step", env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": 1})
    assert "nccl has aborted a collective (TIMEOUT)" in first.stderr, first
    assert [step_in(simulated.folder / name) for name in ("last.pt", "last.pt.refused")] == [2, 3]


def test_a_save_after_a_crash_is_written_if_all_is_well_on_the_gpu(simulated):
    first, _ = simulated.run_ranks(SAVES_AFTER_A_CRASH, 2, 600, "between steps")
    assert (first.returncode, step_in(simulated.folder / "last.pt")) == (0, 3), first


def test_no_step_is_saved_from_the_garbage_of_a_collective_that_timed_out(simulated):
    source = script("""
        rw.init()
        from datetime import timedelta
        group, x = dist.new_group(timeout=timedelta(seconds=6)), torch.ones(1, device="cuda")
        with rw.Checkpoints("run", {"values": {"x": x}}, keep=1) as checkpoints:
            checkpoints.save(1)
            os.environ["SIMULATED_GPU_FAULT"] = "link"
            dist.all_reduce(x, group=group)
            checkpoints.save(2)
    """)
    for rank in simulated.run_ranks(source, 2, env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": 1}):
        assert "has written nothing: nccl has aborted a collective" in rank.stderr, rank
    assert [path.name for path in (simulated.folder / "run").iterdir()] == ["step-00000001"]


def test_a_program_does_not_go_on_with_the_garbage_of_an_aborted_call(gpu):
    source = script("""
        with rw.init():
            x = torch.ones(1, device="cuda")
            if rw.is_main():
                dist.all_reduce(x)
        print(x.item())
    """)
    first, second = gpu.run_ranks(source, 2)
    assert (first.returncode, first.stdout, second.returncode, second.stdout) == (1, "", 0, "1.0\n"), (first, second)
    assert last_words(first).startswith("PeerError: this rank's queued work on the GPU was aborted"), first


@pytest.mark.parametrize(("how", "code"), [("raise", 1), ("exit in a block", 7), thorough("exit", 7)])
def test_a_rank_that_fails_with_an_unfinished_collective_exits_while_the_others_live(gpu, how, code):
    source = script("""
        world = rw.init(timeout=30 if sys.argv[1] == "exit" else None)
        if rw.rank() == 1:
            dist.all_reduce(torch.ones(1, device="cuda"))
            if sys.argv[1] == "exit in a block":
                with world:
                    sys.exit(7)
            sys.exit(7) if sys.argv[1] == "exit" else 1 / 0
        until("go")
    """)
    ranks = gpu.start_ranks(source, 2, how)
    assert ranks[1].wait(90).returncode == code, ranks
