"""The limits that Linux's control groups, version 1 or 2, put on this process's cores."""

from collections.abc import Iterator
from pathlib import Path


def cpu_quota(root: Path = Path("/")) -> float | None:
    """The cores' worth of time that the tightest group around this process allows."""
    quotas = []
    for folder in _folders(root, "cpu"):
        # "800000 100000" or "max 100000". Version 1 has two files, and -1 for no limit.
        text = _read(folder / "cpu.max") or _read(folder / "cpu.cfs_quota_us") + _read(folder / "cpu.cfs_period_us")
        match text.split():
            case [quota, period] if quota.isdigit():
                quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def cpuset_size(root: Path = Path("/")) -> int | None:
    """The number of cores that this process's group is confined to."""
    for folder in _folders(root, "cpuset"):
        text = _read(folder / "cpuset.cpus.effective") or _read(folder / "cpuset.effective_cpus")
        if text.strip():  # 0-3,8
            spans = [span.split("-") for span in text.split(",")]
            return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)
    return None


def _folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's group, then each one above it.

    A container often has its own group mounted as the top one, so the first few may not exist.
    """
    for line in _read(root / "proc/self/cgroup").splitlines():  # 4:cpu,cpuacct:/docker/1f2e or 0::/user.slice
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / each for each in (path, *path.parents))


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
