import pytest

from rankwise.process.threads import NodeCores, cpu_quota, cpuset_size, squeeze, thread_budget

BUDGETS = {
    "whole node": (NodeCores(mask=64, pool=64, ranks=4), 0, 16),
    "with workers": (NodeCores(mask=64, pool=64, ranks=4), 4, 12),
    "quota": (NodeCores(mask=64, pool=64, ranks=4, quota=8), 0, 2),
    "quota below one core": (NodeCores(mask=64, pool=64, ranks=1, quota=0.5), 0, 1),
    "mask per task": (NodeCores(mask=8, pool=64, ranks=4), 0, 8),
    "mask shared under torchrun": (NodeCores(mask=8, pool=8, ranks=4), 0, 2),
    "bound to a socket": (NodeCores(mask=32, pool=64, ranks=8), 0, 8),
    "srun with binding": (NodeCores(mask=8, pool=8, ranks=4, cpus_per_task=8, is_task=True), 0, 8),
    "srun without binding": (NodeCores(mask=64, pool=64, ranks=2, cpus_per_task=4, is_task=True), 0, 4),
    "torchrun in one task": (NodeCores(mask=32, pool=32, ranks=4, cpus_per_task=32), 0, 8),
    "ranks bound within one task": (NodeCores(mask=8, pool=32, ranks=4, cpus_per_task=32), 0, 8),
    "a worker per core": (NodeCores(mask=8, pool=8, ranks=1), 8, 1),
    "more ranks than cores": (NodeCores(mask=2, pool=2, ranks=3), 0, 1),
}


@pytest.mark.parametrize(("machine", "workers", "threads"), BUDGETS.values(), ids=BUDGETS)
def test_the_budget(machine, workers, threads):
    assert thread_budget(machine, workers) == threads
    assert squeeze(machine, workers) is None


def test_too_many_workers_are_told_with_the_numbers():
    assert squeeze(NodeCores(mask=64, pool=64, ranks=4, quota=10), 8) == (
        "This rank and its 8 loader worker(s) have 2.5 core(s): the affinity mask has 64 core(s), this node has "
        "4 rank(s), the cgroup's quota is 10 core(s). Ask for more cores, or use fewer workers."
    )


@pytest.mark.parametrize("workers", [0, 8])
def test_a_task_pinned_to_one_core_is_told_what_slurm_gave_it(workers):
    text = squeeze(NodeCores(mask=1, pool=64, ranks=1, cpus_per_task=8, is_task=True), workers)
    assert f"{workers} loader worker(s) have 1 core(s)" in text
    assert "SLURM_CPUS_PER_TASK=8. Pass --cpus-per-task=8 to srun" in text


V1 = "5:memory:/docker/1f\n4:cpu,cpuacct:/docker/1f\n3:cpuset:/docker/1f\n"
CGROUPS = {
    "none": ("", {}, None, None),
    "v2 container": ("0::/\n", {"cpu.max": "800000 100000", "cpuset.cpus.effective": "0-3,8,10-11"}, 8, 7),
    "v2 unlimited": ("0::/a\n", {"a/cpu.max": "max 100000"}, None, None),
    "v2 nested": (
        "0::/job/step/task\n",
        {
            "job/step/task/cpu.max": "400000 100000",
            "job/cpu.max": "150000 100000",
            "job/step/cpuset.cpus.effective": "4-7",
            "cpuset.cpus.effective": "0-63",
        },
        1.5,
        4,
    ),
    "v1 container": (
        V1,
        {
            "cpu,cpuacct/cpu.cfs_quota_us": "200000",
            "cpu,cpuacct/cpu.cfs_period_us": "50000",
            "cpuset/cpuset.effective_cpus": "2",
        },
        4,
        1,
    ),
    "v1 unlimited": (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, None, None),
}


@pytest.mark.parametrize(("groups", "files", "quota", "cores"), CGROUPS.values(), ids=CGROUPS)
def test_cgroups(tmp_path, groups, files, quota, cores):
    contents = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (cpu_quota(tmp_path), cpuset_size(tmp_path)) == (quota, cores)
