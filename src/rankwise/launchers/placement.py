"""What a launcher tells a process."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rankwise.errors import LaunchError


@dataclass(frozen=True, kw_only=True)
class Placement:
    """A process's place in its job, as far as the launcher knows it; None where it does not.

    An unusual site builds its own and passes it to `init`:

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
    """Where the ranks meet."""
    port: int | None = None
    """None derives one from `job_id`."""
    store_file: str | None = None
    """A file that all ranks can reach, to meet in instead of at `host`."""
    job_id: str | None = None
    """Processes with different ids never join each other."""
    opens_store: bool | None = None
    """Whether this process listens at `host`. None means that rank 0 does."""
    variables: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The environment variables that decided all this."""
    notice: str | None = field(default=None, compare=False)
    """What `init` should tell the user about a launch that may not be what they meant."""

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
        if self.port is not None and (type(self.port) is not int or not 0 < self.port < 65536):
            return f"port must be an integer from 1 to 65535, not {self.port!r}"
        return None


def on_one_host(placement: Placement) -> bool:
    """Whether the launcher says that all ranks share this host."""
    return placement.node_count == 1 or placement.world_size in (1, placement.local_size)
