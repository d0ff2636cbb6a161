"""What `current_placement` adds to `detect`: host files, and who the Slurm task really is."""

import pytest

from rankwise import LaunchError
from rankwise.launchers.current import current_placement

PALS = {"PALS_RANKID": "5", "PALS_LOCAL_SIZE": "4", "PMI_SIZE": "8"}
REPORT = """
    import os
    from rankwise.launchers.current import current_placement
    found = current_placement(os.environ)
    print(f"<{found.launcher} {found.rank}/{found.world_size} {bool(found.notice)}>")
"""


@pytest.mark.parametrize(
    ("variable", "content"),
    [
        ("PBS_NODEFILE", b"n2\nn1\n"),
        ("PBS_NODEFILE", b"n2\nn2\nn1\nn1"),
        ("PBS_NODEFILE", b"\xef\xbb\xbf# nodes\r\n\r\n  n2 # first\r\nn1\t\r\n"),
        ("PBS_NODEFILE", b"n2:2\nn1:2\n"),
        ("PBS_NODEFILE", "# n\xe6uds\nn2 slots=2\nn1\n".encode("latin-1")),
        ("LSB_DJOB_RANKFILE", b"n2\nn1\n"),
        ("PE_HOSTFILE", b"n2 4 all.q@n2 UNDEFINED\nn1 4 all.q@n1 UNDEFINED\n"),
    ],
)
def test_a_host_file_gives_the_first_host(tmp_path, variable, content):
    (tmp_path / "hosts").write_bytes(content)
    placement = current_placement({**PALS, variable: str(tmp_path / "hosts")})
    assert placement.host == "n2"


@pytest.mark.parametrize("content", [b"n1,n2\n", b"n1\0\n", "n1\n".encode("utf-16")])
def test_an_unusable_host_file_is_named(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content)
    with pytest.raises(LaunchError, match=f"PBS_NODEFILE={tmp_path}/hosts"):
        current_placement({**PALS, "PBS_NODEFILE": str(tmp_path / "hosts")})


@pytest.mark.parametrize(
    "env", [{**PALS, "MASTER_ADDR": "n1"}, {**PALS, "PALS_LOCAL_SIZE": "8"}, {"RANK": "5", "WORLD_SIZE": "8"}]
)
def test_a_host_file_that_is_needless_is_not_read(tmp_path, env):
    (tmp_path / "hosts").write_bytes(b"n1,n2\n")
    assert current_placement({**env, "PBS_NODEFILE": str(tmp_path / "hosts")}).rank == 5


def test_a_host_file_may_be_missing_on_this_host(tmp_path):
    assert current_placement({**PALS, "PBS_NODEFILE": str(tmp_path / "hosts")}).host is None


def test_the_users_hosts_beat_the_file(tmp_path):
    (tmp_path / "hosts").write_text("n1\n")
    placement = current_placement({**PALS, "PBS_NODEFILE": str(tmp_path / "hosts"), "RANKWISE_HOSTS": "m[1-3]"})
    assert placement.host == "m1"


def test_python_typed_into_a_pty_shell_runs_alone(cluster, jobs):
    jobs.script(REPORT)
    shell = cluster.run("echo 'python train.py; exit' | script -qec 'srun -n4 --pty bash' /dev/null")
    assert "<none 0/1 True>" in shell.stdout


def test_a_task_behind_a_wrapper_script_is_a_rank(cluster, jobs):
    jobs.script(REPORT)
    step = cluster.run("srun -n2 bash -c 'python train.py; true'")
    assert sorted(step.stdout.splitlines()) == ["<slurm 0/2 False>", "<slurm 1/2 False>"]


def test_a_batch_script_submitted_from_a_step_on_the_same_host_runs_alone(cluster, jobs):
    jobs.script(REPORT)
    submit = "sbatch -n2 -w gpu-a01 -o out --wrap 'python train.py'"
    cluster.run(f'srun -n2 -w gpu-a01 bash -c "((SLURM_PROCID)) || {submit}"')
    cluster.run("while [[ $(squeue -h) ]]; do sleep 0.1; done")
    assert (jobs.folder / "out").read_text() == "<none 0/1 True>\n"
