"""What a launcher tells a process."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rankwise.errors import LaunchError

MOST_RANKS = 2**20  # The largest job so far has had about 200,000.


@dataclass(frozen=True, kw_only=True)
class Placement:
    """A process's place in its job, as far as the launcher knows it. What the launcher does not know is None.

    To use a launcher that rankwise does not know, make one on each rank and pass it to `init`.

    Args:
        rank: This process's number in the job, from 0.
        world_size: The number of ranks in the job.
        launcher: A name for the launcher. It appears in messages, and as `World.launcher`.
        local_rank: This process's number among the ranks on its node. `init` works it out if it is None.
        local_size: The number of ranks on this node.
        node_rank: This node's number in the job. `init` works it out if it is None.
        node_count: The number of nodes in the job.
        host: The host on which the ranks meet.
        port: The port on `host`. With None, it is derived from `job_id`.
        store_file: A file that all ranks can reach. They then meet in that file, and not at `host`.
        job_id: Processes with different ids never join each other.
        opens_store: Whether this process is the one that listens at `host`. With None, rank 0 does.
        variables: The environment variables from which the other fields were read.
        notice: What `init` tells the user if the launch may not be what they meant.

    Raises:
        LaunchError: If a number is no integer or is out of range, such as a `rank` that is not below `world_size`.

    >>> Placement(rank=3, world_size=8, launcher="ours", host="node1", job_id="run-17")
    """

    rank: int
    world_size: int
    launcher: str
    local_rank: int | None = None
    local_size: int | None = None
    node_rank: int | None = None
    node_count: int | None = None
    host: str | None = None
    port: int | None = None
    store_file: str | None = None
    job_id: str | None = None
    opens_store: bool | None = None
    variables: Mapping[str, str] = field(default_factory=dict, compare=False)
    notice: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        problem = self._problem()
        if problem:
            read = " ".join(f"{name}={value}" for name, value in self.variables.items())
            raise LaunchError(f"{problem}." + (f" Read from: {read}" if read else ""))

    def _problem(self) -> str | None:
        pairs = (("rank", "world_size"), ("local_rank", "local_size"), ("node_rank", "node_count"))
        for index_name, count_name in pairs:
            index, count = getattr(self, index_name), getattr(self, count_name)
            for name, value, least in ((index_name, index, 0), (count_name, count, 1)):
                unknown = value is None and index_name != "rank"
                if not unknown and (type(value) is not int or value < least):
                    return f"{name} must be an integer of at least {least}, not {value!r}"
            if index is not None and count is not None and index >= count:
                return f"{index_name} {index} is not below {count_name} {count}"
            if count is not None and count > self.world_size:
                return f"{count_name} {count} is above world_size {self.world_size}"
        if self.world_size > MOST_RANKS:
            return f"world_size {self.world_size} is above the limit of {MOST_RANKS:,}"
        if self.port is not None and (type(self.port) is not int or not 0 < self.port < 65536):
            return f"port must be an integer from 1 to 65535, not {self.port!r}"
        return None


def on_one_host(placement: Placement) -> bool:
    """Whether the launcher says that all ranks share this host."""
    return placement.node_count == 1 or placement.world_size in (1, placement.local_size)
