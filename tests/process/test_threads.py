import os
import subprocess
import sys

import pytest
import threadpoolctl
import torch

import rankwise as rw
from rankwise.process import threads

# Not many real cores are here, so the masks are described. The process tree and the pools are real.
DESCRIBE = """
import os
from rankwise.process import threads

os.sched_getaffinity = lambda pid: set(range(12))
threads.cpu_quota = threads.cpuset_size = lambda: None
"""


@pytest.fixture
def twelve_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(12)), raising=False)
    monkeypatch.setattr(threads, "cpu_quota", lambda: None)
    monkeypatch.setattr(threads, "cpuset_size", lambda: None)
    for name in [name for name in os.environ if "THREAD" in name or name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


def pools(api):
    return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["internal_api"] == api}


@pytest.mark.ranks(2)
@pytest.mark.usefixtures("twelve_cores")
def test_loaded_pools_and_children_follow_each_call():
    for workers, count in ((4, 2), (1, 5)):
        assert rw.configure_threads(workers=workers) == torch.get_num_threads() == count
        assert pools("openblas") | pools("openmp") == {count}
        assert subprocess.check_output("echo $OMP_NUM_THREADS", shell=True, text=True) == f"{count}\n"


@pytest.mark.ranks(1)
@pytest.mark.usefixtures("twelve_cores")
def test_opencv_follows_whether_imported_before_or_after():
    rw.configure_threads(workers=9)
    cv2 = pytest.importorskip("cv2")
    assert cv2.getNumThreads() == 3
    rw.configure_threads(workers=8)
    assert cv2.getNumThreads() == 4


@pytest.mark.ranks(1)
@pytest.mark.usefixtures("twelve_cores")
@pytest.mark.parametrize(
    ("name", "value", "in_torch", "in_blas"),
    [
        ("OMP_NUM_THREADS", "1", 1, 1),
        ("OMP_NUM_THREADS", "3,2", 3, 3),
        ("MKL_NUM_THREADS", "3", 3, 4),
        ("OPENBLAS_NUM_THREADS", "3", 4, 3),
    ],
)
def test_the_users_setting_wins_even_if_it_came_late(name, value, in_torch, in_blas):
    rw.configure_threads(workers=10)
    os.environ[name] = value
    assert rw.configure_threads(workers=8) == in_torch
    assert pools("openblas") <= {in_blas}
    assert os.environ[name] == value


@pytest.mark.ranks(4)
@pytest.mark.usefixtures("twelve_cores")
def test_a_quota_is_shared(monkeypatch):
    monkeypatch.setattr(threads, "cpu_quota", lambda: 8.0)
    assert rw.configure_threads() == 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs an affinity mask")
@pytest.mark.ranks(1)
def test_a_pinned_rank_warns_and_stays_pinned():
    one = {min(os.sched_getaffinity(0))}
    os.sched_setaffinity(0, one)
    os.environ["SLURM_CPUS_PER_TASK"] = "8"
    with pytest.warns(RuntimeWarning, match=r"8 loader worker\(s\) have 1 core.*SLURM_CPUS_PER_TASK=8"):
        rw.configure_threads(workers=8)
    assert os.sched_getaffinity(0) == one


@pytest.mark.slow
def test_a_mask_per_rank_is_not_divided_again_even_behind_a_wrapper(jobs):
    script = jobs.script(
        DESCRIBE
        + """
import rankwise as rw

os.sched_getaffinity = lambda pid: set(range(8 if pid in (0, os.getppid()) else 64))
print(rw.configure_threads())
"""
    )
    env = {"RANK": 1, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 4}  # Before init, so the others need not exist.
    wrapped = jobs.command(["sh", "-c", f"python {script}; true"], env=env)
    assert jobs.start(script, env=env).wait().stdout == "2\n"  # Here the parent is the launcher, and has the mask too.
    assert wrapped.wait().stdout == "8\n", wrapped


@pytest.mark.slow
def test_torchruns_default_is_not_the_users_own_1(jobs):
    script = jobs.script(DESCRIBE + "import rankwise as rw\nrw.print(rw.configure_threads(), rw.configure_threads())")
    torchrun = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    default, own = (
        jobs.command([*torchrun, f"--master-port={jobs.free_port()}", script], env={"OMP_NUM_THREADS": value})
        for value in (None, 1)
    )
    assert default.wait(120).stdout == "6 6\n", default
    assert own.wait(120).stdout == "1 1\n", own


def test_what_a_parent_exported_is_not_the_users(jobs):
    source = """
import rankwise as rw

print(rw.configure_threads(), flush=True)
if os.fork() == 0:
    os.environ.update(RANK="0", WORLD_SIZE="3", LOCAL_WORLD_SIZE="3")
    print(rw.configure_threads(), flush=True)
    os._exit(0)
os.wait()
"""
    assert jobs.start(DESCRIBE + source).wait().stdout == "12\n4\n"


@pytest.mark.ranks(1)
def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"workers must be .* not -1"):
        rw.configure_threads(workers=-1)
    os.environ["OMP_NUM_THREADS"] = "many"
    with pytest.raises(ValueError, match="OMP_NUM_THREADS='many' is not a number of threads"):
        rw.configure_threads()


def test_an_unknown_local_size_is_not_guessed(jobs):
    process = jobs.start("import rankwise as rw; rw.configure_threads()", env={"RANK": 1, "WORLD_SIZE": 2}).wait()
    assert "does not tell the local size. Call rankwise.init() first" in process.stderr
