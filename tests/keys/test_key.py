"""Where a process gets its key, and that a job with another key is kept out."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.restarts import run

from rankwise import keys
from rankwise.errors import LaunchError

SECRET = "0123456789abcdef0123"
STRANGER = Path(__file__).with_name("with_a_stranger.py")
SUM = "import rankwise as rw; rw.init(); print(rw.all_gather_object(rw.rank()))"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    return tmp_path / ".config/rankwise/key"


def test_all_that_make_the_file_at_once_get_one_key_that_others_cannot_read(file):
    with ThreadPoolExecutor(200) as pool:
        found = {*pool.map(keys.find_key, [1000] * 1000)}
    assert [key.secret for key in found] == [file.read_bytes().strip()]
    assert (file.stat().st_mode & 0o777, os.listdir(file.parent)) == (0o600, ["key"])
    assert file.read_text().strip() not in repr(found)


@pytest.mark.parametrize("mode", [0o640, 0o604, 0o620])
def test_a_file_that_others_can_read_or_change_is_refused(file, mode):
    keys.find_key(2)
    file.chmod(mode)
    with pytest.raises(LaunchError, match="Delete the file"):
        keys.find_key(2)


@pytest.mark.parametrize("typed", ["{}", "{}\n", " {}\r\n", '"{}"', "'{}'"])
def test_the_variable_may_hold_the_files_content_as_people_type_it(file, typed):
    from_file = keys.find_key(2).secret
    os.environ["RANKWISE_KEY"] = typed.format(from_file.decode())
    assert keys.find_key(2) == keys.Key(from_file, "the key in RANKWISE_KEY")


def test_a_short_key_is_refused_and_not_shown(file):
    os.environ["RANKWISE_KEY"] = "hunter2"
    with pytest.raises(LaunchError, match="could be guessed") as error:
        keys.find_key(2)
    assert "hunter2" not in str(error.value)


def test_without_a_home_there_is_no_fallback(file):
    os.environ["HOME"] = "/dev/null"
    with pytest.raises(LaunchError, match=r"cannot be read or made.*set RANKWISE_KEY"):
        keys.find_key(2)


TORCHRUN = {"TORCHELASTIC_RUN_ID": "a", "RANK": "0", "WORLD_SIZE": "2"}
PRIVATE = [
    {"SM_HOSTS": '["a", "b"]', "SM_CURRENT_HOST": "a", **TORCHRUN},
    {"CLUSTER_SPEC": json.dumps({"cluster": {"workerpool0": ["a:1"]}, "task": {"type": "workerpool0", "index": 0}})},
    {"AWS_BATCH_JOB_NODE_INDEX": "0", "AWS_BATCH_JOB_NUM_NODES": "2"},
    {"SKYPILOT_NODE_RANK": "0", "SKYPILOT_NUM_NODES": "2"},
]


@pytest.mark.parametrize("env", PRIVATE, ids=lambda env: next(iter(env)))
def test_a_platform_in_the_users_own_account_uses_a_key_only_if_it_is_set(file, env):
    os.environ.update(env)
    assert (keys.find_key(2), file.exists()) == (keys.NO_KEY, False)
    os.environ["RANKWISE_KEY"] = SECRET
    assert keys.find_key(2).secret == SECRET.encode()


def test_a_launchs_key_does_not_follow_a_rank_into_another_job(file):
    os.environ.update(TORCHRUN)
    keys.hand_to_ranks(keys.Key(b"of the launchers", ""), "a")
    assert "rankwise run" in keys.find_key(2).source
    assert str(file) in keys.find_key(4).source
    os.environ["TORCHELASTIC_RUN_ID"] = "b"
    assert str(file) in keys.find_key(2).source


@pytest.mark.slow
def test_run_spawn_and_a_lone_process_need_no_file(jobs):
    spawn = "import rankwise as rw; rw.init(); rw.shutdown(); print(rw.spawn(lambda: rw.all_reduce(1), nprocs=2))"
    env = {"HOME": "/dev/null"}
    launched, spawned = run(jobs, "-n", 2, jobs.script(SUM), env=env), jobs.start(spawn, env=env)
    assert (launched.wait(120).stdout.count("[0, 1]"), spawned.wait(120).stdout) == (2, "[2, 2]\n"), (launched, spawned)


@pytest.mark.parametrize(
    "advice", [{"RANKWISE_KEY": SECRET}, {"RANKWISE_ALLOW": "no-key"}], ids=lambda each: str(*each)
)
def test_with_no_shared_home_both_sides_name_the_variable_and_that_works(jobs, advice):
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": jobs.free_port()}

    def start(env):
        return [jobs.start(SUM, env=job | env | {"RANK": rank, "HOME": jobs.folder / str(rank)}) for rank in range(2)]

    first, second = start({})
    assert "set RANKWISE_KEY" in second.wait().stderr
    first.wait_for("with another key, and was turned away. If the hosts share no home folder, set RANKWISE_KEY")
    first.kill_all()
    assert [rank.wait().stdout for rank in start(advice)] == ["[0, 1]\n"] * 2


def test_no_key_on_one_side_does_not_open_the_other(jobs):
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": jobs.free_port()}
    jobs.start(SUM, env=job | {"RANK": 0})
    other = jobs.start(SUM, env=job | {"RANK": 1, "RANKWISE_ALLOW": "no-key"}).wait()
    assert "This process has no key, and rank 0 has another" in other.stderr


def test_a_group_that_the_script_has_made_needs_the_key_too(jobs):
    source = """
        import os, torch.distributed as dist, rankwise as rw
        os.environ["HOME"] += os.environ["RANK"]
        dist.init_process_group("gloo")
        print(rw.all_gather_object(1))
    """
    for rank in jobs.run_ranks(source, 2):
        assert (rank.stdout, "set RANKWISE_KEY" in rank.stderr) == ("", True), rank


def check_that_the_stranger_is_kept_out(*processes):
    stdout, stderr = ("".join(getattr(each.wait(240), name) for each in processes) for name in ("stdout", "stderr"))
    assert [each.returncode for each in processes] == [0] * len(processes), processes
    assert ("stranger refused" in stdout, stdout.count("['own', 'own']")) == (True, 2), processes
    assert "with another key, and was turned away" in stderr


def test_a_process_with_another_home_is_turned_away_and_the_job_finishes(jobs):
    check_that_the_stranger_is_kept_out(*jobs.start_ranks(STRANGER, 2))


@pytest.mark.parametrize(
    "launcher",
    [
        "srun -N2 python",
        *(
            pytest.param(each, marks=pytest.mark.thorough)
            for each in (
                "srun -N2 rankwise run",
                "rankwise run -n 2",
                "torchrun --nproc-per-node=2",
                "{cluster.openmpi} -x PATH -H gpu-a01,gpu-a02 python",
                "{cluster.mpich} -hosts gpu-a01,gpu-a02 -genv MASTER_ADDR gpu-a01 python",
            )
        ),
    ],
)
def test_that_holds_under_each_launcher(cluster, launcher):
    check_that_the_stranger_is_kept_out(cluster.start(f"{launcher.format(cluster=cluster)} {STRANGER}"))


def test_the_key_is_in_no_store_status_or_report(jobs):
    source = """
        import os, rankwise as rw
        from rankwise import runtime
        from rankwise.cli import main
        rw.init()
        store = runtime.current().meeting.connection.store
        print(store.multi_get(store.list_keys()) if hasattr(store, "list_keys") else "", dict(os.environ))
        rw.shutdown()
        main(["doctor"])
    """
    ranks = jobs.run_ranks(source, 2)
    key = (jobs.home / ".config/rankwise/key").read_text().strip()
    told = [*map(repr, ranks), *(each.read_text() for each in jobs.status_folder.glob("*/*.json"))]
    assert ("The ranks have met with the key in" in told[0], key in "".join(told)) == (True, False), ranks


@pytest.mark.skipif(torch.__version__ < "2.16", reason="torch's store has no TLS")
@pytest.mark.parametrize("secrets", ["aa", "ab", "a-", "-a"])
def test_the_errors_name_a_wrong_key_of_torchs_own(jobs, secrets):
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": jobs.free_port()}
    envs = [job | {"RANK": n, "TORCH_TCPSTORE_TLS_PSK": each.strip("-") * 64 or None} for n, each in enumerate(secrets)]
    _, second = (jobs.command([sys.executable, jobs.script(SUM)], env=env) for env in envs)
    second.wait_for("[0, 1]" if secrets == "aa" else "TORCH_TCPSTORE_TLS_PSK", 120)
    assert ("[0, 1]" in second.stdout) == (secrets == "aa")
