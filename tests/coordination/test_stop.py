"""StopSignal."""

import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from monitor.matrix import script

import rankwise as rw


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.ranks(1, 3)
def test_a_signal_to_one_rank_stops_all_at_one_step(number):
    answers = []
    with rw.StopSignal() as stop:
        for step in range(4):
            if step == 2 and rw.rank() == rw.world_size() - 1:
                signal.raise_signal(number)
            answers.append(stop.requested())
    assert answers == [False, False, True, True]
    assert stop.requested()
    with stop:
        assert not stop.requested()


@pytest.mark.ranks(1)
def test_earlier_handlers_come_back_and_run_after_the_block():
    calls = []
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, frame: calls.append(number))
    before = [signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM)]
    with rw.StopSignal() as stop:
        signal.raise_signal(signal.SIGUSR2)
        assert not stop.requested()
        signal.raise_signal(signal.SIGUSR1)
        assert calls == [signal.SIGUSR2]
    assert calls == [signal.SIGUSR2, signal.SIGUSR1]
    assert [signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM)] == before


@pytest.mark.ranks(1)
def test_ctrl_c_can_be_a_stop_signal():
    with rw.StopSignal(signal.SIGINT) as stop:
        signal.raise_signal(signal.SIGINT)
        assert stop.requested()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.ranks(1)
def test_a_forked_child_can_still_be_terminated():
    with rw.StopSignal() as stop:
        child = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[signal.SIGTERM])
        child.start()
        child.join()
        assert (child.exitcode, stop.requested()) == (-signal.SIGTERM, False)


@pytest.mark.ranks(1)
def test_misuse_is_named():
    with pytest.raises(ValueError, match="SIGKILL cannot be caught"):
        rw.StopSignal(signal.SIGKILL)
    with pytest.raises(RuntimeError, match="with StopSignal"):
        rw.StopSignal().requested()
    with ThreadPoolExecutor() as pool, pytest.raises(RuntimeError, match="main thread"):
        pool.submit(rw.StopSignal().__enter__).result()
    with rw.StopSignal() as stop, pytest.raises(RuntimeError, match="already in use"):
        stop.__enter__()


def test_at_exit_the_programs_own_daemons_get_the_time_that_they_need(jobs):
    source = script("""
        import multiprocessing
        def serve():
            signal.signal(signal.SIGTERM, lambda *_: (time.sleep(2), print("flushed", flush=True), os._exit(0)))
            touch("serving")
            until("never")
        with rw.StopSignal():
            multiprocessing.get_context("fork").Process(target=serve, daemon=True).start()
            until("serving")
    """)
    assert jobs.start(source).wait().stdout == "flushed\n"


@pytest.mark.parametrize("set_up", ["None", "stop.worker_init_fn"])
@pytest.mark.parametrize("persistent", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_loader_workers_outlive_a_signal_to_the_group_and_do_not_hold_up_the_exit(jobs, persistent, set_up):
    source = script(f"""
        import warnings
        warnings.filterwarnings("ignore", "This DataLoader will create")
        def rename(batch):
            with open("/proc/self/comm", "w") as name:
                name.write("renamed")
            return batch[0]
        rw.init()
        with rw.StopSignal() as stop:
            options = dict(num_workers=2, worker_init_fn={set_up}, persistent_workers={persistent})
            options |= dict(multiprocessing_context="fork", collate_fn=rename)
            batches = iter(torch.utils.data.DataLoader(range(100), **options))
            next(batches), next(batches)
            print("training", flush=True)
            while not stop.requested():
                time.sleep(0.01)
            print([int(next(batches)) for _ in range(20)][-1])
    """)
    ranks = jobs.start_ranks(source, 2)
    os.killpg([rank.wait_for("training") for rank in ranks][1].pid, signal.SIGTERM)
    assert [(rank.wait().returncode, rank.stdout, rank.stderr) for rank in ranks] == [(0, "training\n21\n", "")] * 2


@pytest.mark.slow
def test_submitit_requeues_after_the_checkpoint(jobs):
    source = script("""
        import pathlib, submitit

        class Train(submitit.helpers.Checkpointable):
            def __call__(self):
                rw.init()
                if os.path.exists("last.pt"):
                    return rw.load_checkpoint("last.pt")["step"]
                with rw.StopSignal(signal.SIGUSR2) as stop:
                    for step in range(100):
                        if step == 3:
                            signal.raise_signal(signal.SIGUSR2)
                        if stop.requested():
                            rw.save_checkpoint({"step": step}, "last.pt")
                            break

        executor = submitit.LocalExecutor("logs")
        executor.update_parameters(timeout_min=5)
        job = executor.submit(Train())
        while not job.paths.result_pickle.exists():
            time.sleep(0.05)
        print(job.result(), "Requeued job" in job.stdout())
    """)
    process = jobs.start(source).wait(120)
    assert process.stdout == "3 True\n", process
