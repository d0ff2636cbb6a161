"""From the copies' `args` and variables to a Placement: pure choices."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from rankwise import LaunchError, Placement
from rankwise.launchers.variables import UNSET, Variables, host_and_port, host_name, port_number, whole_number
from rankwise.rendezvous.address import derived_ports

_SLURM = ("slurm", "submitit")


@dataclass(frozen=True)
class Request:
    """What `args` asks for; None where it does not say."""

    rank: int | None
    world_size: int | None
    url: str | None
    address: Mapping[str, Any]
    """The URL as fields of a Placement. Empty for env://."""
    on_open_mpi: bool


def read_request(args: object) -> Request:
    url = getattr(args, "dist_url", None) or None
    return Request(
        _number(args, "rank"),
        _number(args, "world_size"),
        url,
        {} if url in (None, "env://") else _address(str(url)),
        bool(getattr(args, "dist_on_itp", False)),
    )


def check_agrees(request: Request, rank: int, size: int, source: str) -> None:
    """Rank 0 and size 1 are what parsers default to, so they contradict nothing."""
    for name, asked, allowed in (("world_size", request.world_size, (1, size)), ("rank", request.rank, (0, rank))):
        if asked is not None and asked not in allowed:
            raise LaunchError(
                f"args.{name} is {asked}, but {source} makes this process rank {rank} of {size}. "
                f"Leave args.{name} at its default, or start the job to match."
            )


def without_launcher(request: Request, env: Mapping[str, str]) -> Placement | None:
    """The job that `args` alone describes, if it describes one."""
    rank, size = request.rank, request.world_size
    if size is None and rank:
        raise LaunchError(f"args.rank is {rank}, but neither args.world_size nor a launcher gives the number of ranks.")
    is_parsers_default = size == 1 and not request.address and not rank
    if size is None or is_parsers_default:
        return None
    if rank is None and size > 1:
        raise LaunchError(
            f"args.world_size is {size}, but no launcher started this process, and args.rank is not set. "
            "Start the script with torchrun or srun, or give each process its args.rank."
        )
    read = Variables(env).parse
    address = request.address or {"host": read("MASTER_ADDR", host_name), "port": read("MASTER_PORT", port_number)}
    return Placement(rank=rank or 0, world_size=size, launcher="args", **address)


def under_launcher(request: Request, launched: Placement, env: Mapping[str, str]) -> Placement:
    """The launcher's placement, with the address that `args` or the copies' variables ask for."""
    check_agrees(request, launched.rank, launched.world_size, f"the launcher ({launched.launcher})")
    if uses_url(request, launched, env):
        return replace(launched, opens_store=None, variables={}, **request.address)
    offset = env.get("FIX_DISTRIBUTED_PORT_NUMBER", "").strip()
    if not offset or launched.launcher not in _SLURM or _is_hand_defined(env):
        return launched
    base = launched.port or derived_ports(launched.job_id)[0]
    with contextlib.suppress(ValueError):
        return replace(launched, port=port_number(str(base + int(offset))))
    raise LaunchError(f"FIX_DISTRIBUTED_PORT_NUMBER={offset} must be an integer that gives a port if added to {base}.")


def uses_url(request: Request, launched: Placement, env: Mapping[str, str]) -> bool:
    """A tcp:// URL is often a parser's default, so it gives way to a launcher that knows better."""
    if "host" not in request.address:
        return bool(request.address)
    if launched.launcher in _SLURM:
        return _is_hand_defined(env)
    return launched.launcher != "torchrun" and not (request.on_open_mpi and "OMPI_COMM_WORLD_RANK" in env)


def _is_hand_defined(env: Mapping[str, str]) -> bool:
    return env.get("HAND_DEFINE_DIST_URL", "").strip() == "1"


def _number(args: object, name: str) -> int | None:
    value = getattr(args, name, None)
    try:
        return None if value is None or str(value) in UNSET else whole_number(str(value))
    except ValueError as error:
        raise LaunchError(f"args.{name}={value!r} cannot be used: {error}.") from None


def _address(url: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        scheme, netloc, path, query, fragment = urlsplit(url)
        if scheme == "file" and path and not (netloc or query or fragment):
            return {"store_file": url2pathname(path)}
        if scheme == "tcp" and not (path.strip("/") or query or fragment):
            host, port = host_and_port(netloc)
            return {"host": host, "port": port}
    raise LaunchError(f"args.dist_url is {url!r}, but must be env://, tcp://HOST:PORT or file:///PATH.")
