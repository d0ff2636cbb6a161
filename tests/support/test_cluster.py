import signal

import pytest


@pytest.mark.parametrize(
    "launcher",
    ["srun -N3", "{0.openmpi} -H gpu-a01,gpu-a02,gpu-b7", "{0.mpich} -hosts gpu-a01,gpu-a02,gpu-b7"],
)
def test_each_launcher_reaches_every_node(cluster, launcher):
    process = cluster.run(f"{launcher.format(cluster)} hostname")
    assert sorted(process.stdout.split()) == list(cluster.nodes), process


def test_sbatch_gives_the_output_and_the_code(cluster):
    job = cluster.sbatch("srun hostname; echo oh >&2; exit 3", "-N2")
    assert (sorted(job.stdout.split()), job.stderr, job.returncode) == (["gpu-a01", "gpu-a02"], "oh\n", 3)


def test_etc_hosts_is_rewritten_and_restored(cluster):
    with cluster.etc_hosts("gpu-b7"):
        assert cluster.run("hostname -i", host="gpu-b7").stdout == "127.0.1.1\n"
    assert cluster.run("hostname -i", host="gpu-b7").stdout == "10.77.0.13\n"


def test_a_signal_reaches_the_command_and_closing_cancels_its_job(cluster):
    process = cluster.start("srun -N2 sh -c 'trap \"echo got\" USR1; echo up; while :; do sleep 1; done'")
    process.wait_for("up", count=2).signal(signal.SIGUSR1)
    process.wait_for("got", count=2)
    cluster.close()
    assert cluster.run("sinfo -h -o %T").stdout == "idle\n"
