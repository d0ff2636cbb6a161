import json
import re

from support.probe import noise


def test_a_healthy_job(cluster):
    job = cluster.run("srun -N2 rankwise doctor", env={"API_TOKEN": "hunter2"})
    assert (job.returncode, noise(job)) == (0, []), job
    assert job.stdout.count("Launcher: slurm (rank 0 of 2)\n") == job.stdout.count("Launcher") == 1
    assert "  SLURM_STEP_NODELIST=gpu-a[01-02]\n" in job.stdout
    rows = re.findall(r"^  (\d) +(\S+) +cpu +(\S+) +\d+$", job.stdout, re.MULTILINE)
    assert rows == [("0", "gpu-a01", "eth0"), ("1", "gpu-a02", "eth0")]
    assert re.search(r"the sum is right, latency [\d.]+ ms, bandwidth [\d,]+ MB/s\n\nNo problem found.\n$", job.stdout)
    assert "hunter2" not in job.stdout


def test_sbatch_without_srun(cluster):
    job = cluster.sbatch("rankwise doctor", "-N2", "-n4")
    assert (job.returncode, job.stderr) == (1, ""), job
    assert "Launcher: none (rank 0 of 1)" in job.stdout
    assert re.search(r"Problem: this Slurm allocation has SLURM_NTASKS=4.*put `srun` before", job.stdout)


def test_an_interface_that_leads_nowhere(cluster):
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    job = cluster.run("srun -N2 rankwise doctor --json", env=env)
    assert job.returncode == 1, job
    reports = sorted(map(json.loads, job.stdout.splitlines()), key=lambda report: report["launcher"]["rank"])
    assert [report["interfaces"]["eth0"] for report in reports] == [["10.77.0.11"], ["10.77.0.12"]]
    for report in reports:
        [problem] = report["problems"]
        assert problem.startswith("GLOO_SOCKET_IFNAME=lo on ranks 0-1 is the loopback interface, but this job runs on")
        assert (report["healthy"], report["ranks"][0]["interface"]) == (False, "lo")
