import signal

import pytest

STOPPED = 128 + signal.SIGUSR1


@pytest.mark.parametrize(
    ("save", "code"),
    [("rw.save_checkpoint({}, 'last.pt')", STOPPED), ("rw.Checkpoints('run', {}).save(1)", STOPPED), ("pass", 0)],
)
def test_a_block_that_has_saved_for_a_stop_ends_the_program(jobs, save, code):
    source = f"""
        import signal, rankwise as rw
        rw.init()
        with rw.StopSignal() as stop:
            rw.rank() and signal.raise_signal(signal.SIGUSR1)
            if stop.requested():
                {save}
        print("final result")
    """
    assert [(each.returncode, bool(each.stdout)) for each in jobs.run_ranks(source, 2)] == [(code, not code)] * 2


@pytest.mark.parametrize("has_block", [True, False])
def test_slurms_warning_is_kept_for_the_block(jobs, has_block):
    source = f"""
        import signal, rankwise as rw
        rw.init()
        signal.raise_signal(signal.SIGUSR1)
        if {has_block}:
            with rw.Checkpoints("run", {{}}) as checkpoints:
                for batch in checkpoints.loop(rw.TrainLoader(range(9), 1), epochs=1):
                    print("batch")
    """
    done = jobs.start(source, env={"SLURM_JOB_ID": "7", "PATH": ""}).wait()
    assert (done.returncode, done.stdout) == ((STOPPED, "batch\n") if has_block else (0, "")), done


def test_a_job_with_no_step_to_go_on_from_is_not_requeued(jobs):
    source = """
        import signal, rankwise as rw
        with rw.StopSignal(requeue=True) as stop, rw.Checkpoints("run", {}) as checkpoints:
            checkpoints.restore()
            signal.raise_signal(signal.SIGUSR1)
            stop.requested()
    """
    done = jobs.start(source, env={"SLURM_JOB_ID": "7", "PATH": ""}).wait()
    assert (done.returncode, "is not requeued: it has saved no step" in done.stderr) == (1, True), done


@pytest.mark.parametrize(("ending", "code"), [("pass", 0), ("1 / 0", 1)])
def test_a_program_with_torchdatas_workers_exits(jobs, ending, code):
    pytest.importorskip("torchdata")
    source = f"""
        import rankwise as rw
        from torchdata.stateful_dataloader import StatefulDataLoader
        with rw.StopSignal():
            batches = iter(StatefulDataLoader(range(99), num_workers=2, multiprocessing_context="fork"))
            next(batches)
            {ending}
    """
    assert jobs.start(source, cold=True).wait().returncode == code
