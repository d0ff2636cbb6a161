"""The copies' ways to join a job."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import torch

import rankwise as rw
from rankwise import LaunchError, Placement
from rankwise.compat._print import setup_for_distributed
from rankwise.compat._queries import get_world_size, is_dist_avail_and_initialized
from rankwise.launchers.detection import ALONE
from rankwise.launchers.inherited import launcher_placement
from rankwise.launchers.registry import task_claim
from rankwise.launchers.variables import UNSET, Variables, host_and_port, host_name, port_number, whole_number
from rankwise.messages import notify
from rankwise.rendezvous.address import TORCH_DEFAULT_PORT, derived_ports, endpoint
from rankwise.rendezvous.devices import refuse_to_miss_gpus

_TIMEOUT_WITHOUT_ARGS = 4800
_OPEN_MPI_NAMES = {"RANK": "RANK", "WORLD_SIZE": "SIZE", "LOCAL_RANK": "LOCAL_RANK"}


def init_distributed_mode(args: Any = None) -> None:
    """Join the job under any launcher, or the job that `args` describes. Every rank must call this.

    A process that runs alone gets no group. With `args`, `print` is muted except on rank 0.

    Args:
        args: It may have `rank`, `world_size`, `dist_url`, `device`, `dist_on_itp` and `nodist` (run alone). It gets
            `distributed`, `rank`, `world_size`, `local_rank`, `gpu`, `device`, `n_gpu`, `cpu_cont`, `dist_url` and
            `dist_backend`.

    Raises:
        LaunchError: The job cannot start.
    """
    device = getattr(args, "device", None)
    timeout = _TIMEOUT_WITHOUT_ARGS if args is None and "RANKWISE_TIMEOUT" not in Variables(os.environ) else None
    if _asks_to_stay_alone(args):
        world, url = stay_alone(_usable_device(device, ignore_index=False), ALONE), getattr(args, "dist_url", None)
    else:
        world, url = join(read_request(args, os.environ), device, timeout=timeout)
    if args is not None:
        set_fields(
            args,
            distributed=is_dist_avail_and_initialized(),
            rank=world.rank,
            world_size=world.size,
            local_rank=world.local_rank,
            gpu=gpu_index(world),
            device=_device_like(device, world),
            n_gpu=torch.cuda.device_count(),
            cpu_cont=os.cpu_count(),
            dist_url=url or _url_of(world),
            dist_backend=world.backend,
        )
        setup_for_distributed(world.rank == 0)


def join_as_detr(args: Any) -> None:
    """A lone process gets only `distributed=False`, and keeps its device."""
    request = read_request(args)
    if request.world_size == 1 or request.rank is None:  # They are a parser's defaults.
        request = replace(request, world_size=None)
    device = str(getattr(args, "device", None))
    if device.startswith("cuda") and not torch.cuda.device_count():
        refuse_to_miss_gpus()
    is_alone = not is_dist_avail_and_initialized() and _is_alone(request)
    if is_alone or _asks_to_stay_alone(args):
        stay_alone("cpu", None if is_alone else ALONE)
        set_fields(args, distributed=False)
        return
    world, _ = join(request, "cpu" if device == "cpu" else None)
    place = {"rank": world.rank, "world_size": world.size, "gpu": gpu_index(world)}
    set_fields(args, distributed=True, dist_backend=world.backend, **place)


def _is_alone(request: Request) -> bool:
    return _placement_by_launcher(request).launcher == "none" and without_launcher(request, os.environ) is None


def _asks_to_stay_alone(args: Any) -> bool:
    return getattr(args, "nodist", False) and not is_dist_avail_and_initialized()


def setup_slurm(backend: str, port: str | int | None = None) -> None:
    """Join a Slurm step, or make a group of one. Every rank must call this.

    Args:
        backend: Such as "nccl", which becomes "gloo" if there is no GPU.
        port: Where the ranks meet. By default MASTER_PORT, or else 29500. Under torchrun it is not used.

    Raises:
        LaunchError: The port is not valid, or the job cannot start.
    """
    meet_at(port)
    join_with_group(backend)


def join(
    request: Request,
    device: Any,
    *,
    backend: str | None = None,
    timeout: int | None = None,
    always_group: bool = False,
) -> tuple[rw.World, str | None]:
    """The world, and `args.dist_url` if that stays as it is. A lone process gets a group only with `always_group`."""
    if is_dist_avail_and_initialized():
        return rw.init(device=_usable_device(device, ignore_index=get_world_size() > 1), timeout=timeout), request.url
    launched = _placement_by_launcher(request)
    device = _usable_device(device, ignore_index=launched.world_size > 1)
    placement: rw.Placement | None
    if launched.launcher == "none":
        placement, url = without_launcher(request, os.environ), request.url
        if placement is None and not always_group:
            return stay_alone(device), url
    else:
        placement = under_launcher(request, launched, os.environ)
        url = request.url if uses_url(request, launched, os.environ) else None
    # Without a placement, a rank's child process knows not to join.
    placement = None if placement is launched else placement
    return rw.init(device=device, backend=usable_backend(backend), timeout=timeout, placement=placement), url


def join_with_group(
    backend: str | None = None, *, device: torch.device | None = None, timeout: timedelta | None = None
) -> rw.World:
    """For the families in which a lone process has a group too, and finds all of torch's variables set."""
    world = rw.init(device=device, backend=usable_backend(backend), timeout=timeout)
    if world.size == 1:
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        os.environ.setdefault("MASTER_PORT", str(TORCH_DEFAULT_PORT))
    return world


def stay_alone(device: str | None, placement: rw.Placement | None = None) -> rw.World:
    """Select the device and warn of an unused Slurm allocation, as `rw.init` does, but leave no group behind."""
    with rw.init(device=device, backend="gloo", placement=placement) as world:
        return world


def meet_at(port: str | int | None, default: int = TORCH_DEFAULT_PORT) -> None:
    """Set MASTER_PORT for the job that is about to be joined."""
    # Under `srun torchrun`, MASTER_PORT is that of a store that is already open.
    if not is_dist_avail_and_initialized() and launcher_placement().launcher != "torchrun":
        chosen = str(port) if port is not None else os.environ.get("MASTER_PORT") or str(default)
        os.environ["MASTER_PORT"] = str(Variables({"port": chosen}).required("port", port_number))


def prefer_spawn() -> None:
    """Make "spawn" the start method, unless the program has chosen one."""
    with contextlib.suppress(RuntimeError):
        multiprocessing.set_start_method("spawn")


def gpu_index(world: rw.World) -> int:
    """The device's index; on the CPU, the local rank."""
    return world.local_rank if world.device.index is None else world.device.index


def usable_backend(backend: str | None) -> str | None:
    if backend != "nccl" or torch.cuda.device_count():
        return backend
    if rw.is_main():
        notify("backend 'nccl' was asked for, but there is no GPU, so this runs on the CPU with gloo.")
    return "gloo"


def _placement_by_launcher(request: Request) -> rw.Placement:
    """It first corrects or completes the launcher's variables from `args`, as the copies do."""
    env = Variables(os.environ)
    if request.on_open_mpi and "OMPI_COMM_WORLD_RANK" in env and "TORCHELASTIC_RUN_ID" not in env:
        for name, theirs in _OPEN_MPI_NAMES.items():  # On such platforms, RANK and WORLD_SIZE may count nodes.
            if name in env:
                os.environ[name] = os.environ.get(f"OMPI_COMM_WORLD_{theirs}", "")
    if "RANK" in env and "WORLD_SIZE" not in env and (request.world_size or 1) > 1:
        os.environ["WORLD_SIZE"] = str(request.world_size)
    return launcher_placement()


def _usable_device(asked: Any, *, ignore_index: bool) -> str | None:
    """A parser's default of "cuda" or "cuda:0" must stop neither a CPU machine nor a second rank."""
    if asked is None:
        return None
    name = f"cuda:{asked}" if type(asked) is int else str(asked)
    kind = name.partition(":")[0]
    if kind == "cuda" and not torch.cuda.device_count():
        refuse_to_miss_gpus()
        if rw.is_main():
            notify(f"args.device is {asked!r}, but this process sees no GPU, so it runs on the CPU.")
        return "cpu"
    return kind if ignore_index else name


def _device_like(given: object, world: rw.World) -> torch.device | str | int:
    """This rank's device, in the type that `args.device` had."""
    if type(given) is str:
        return str(world.device)
    return gpu_index(world) if type(given) is int else world.device


def _url_of(world: rw.World) -> str:
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if world.launcher in ("torchrun", "env", "none") or not host or not port:
        return "env://"
    return f"tcp://{endpoint(host.strip('[]'), int(port))}"


# From the copies' `args` and variables to a Placement: pure choices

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
    keeps_url: bool
    """Whether the URL counts under Slurm too."""
    port_offset: str


def read_request(args: object, env: Mapping[str, str] | None = None) -> Request:
    """`env` is for DINOv's family, which alone has variables of its own."""
    env = env or {}
    url = getattr(args, "dist_url", None) or None
    return Request(
        _number(args, "rank"),
        _number(args, "world_size"),
        url,
        {} if url in (None, "env://") else _address(str(url)),
        bool(getattr(args, "dist_on_itp", False)),
        env.get("HAND_DEFINE_DIST_URL", "").strip() == "1",
        env.get("FIX_DISTRIBUTED_PORT_NUMBER", "").strip(),
    )


def without_launcher(request: Request, env: Mapping[str, str]) -> Placement | None:
    """The job that `args` alone describes, if it describes one."""
    rank, size = request.rank, request.world_size
    if size is None and rank:
        raise LaunchError(f"args.rank is {rank}, but neither args.world_size nor a launcher gives the number of ranks.")
    read = Variables(env).parse
    # A parser's defaults, and the args in a checkpoint, have numbers too. But they have no address.
    if size is None or not (request.address or rank or (size > 1 and rank == 0 and "MASTER_ADDR" in Variables(env))):
        return None
    if rank is None and size > 1:
        raise LaunchError(
            f"args.world_size is {size}, but no launcher started this process, and args.rank is not set. "
            "Start the script with torchrun or srun, or give each process its args.rank."
        )
    address = request.address or {"host": read("MASTER_ADDR", host_name), "port": read("MASTER_PORT", port_number)}
    return Placement(rank=rank or 0, world_size=size, launcher="args", **address)


def under_launcher(request: Request, launched: Placement, env: Mapping[str, str]) -> Placement:
    """The launcher's placement, with the address that the request asks for."""
    if launched.world_size == 1 and (request.address or request.rank) and (request.world_size or 1) > 1:
        raise LaunchError(  # The script may have started its own ranks, each of which would train alone.
            f"args describes a job of {request.world_size} ranks, but the launcher ({launched.launcher}) has started "
            "one rank. Set args.world_size to 1, or let the launcher start all ranks."
        )
    if uses_url(request, launched, env):
        return replace(launched, opens_store=None, variables={}, **request.address)
    offset = request.port_offset
    if not offset or launched.launcher not in _SLURM or request.keeps_url:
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
        return request.keeps_url
    return launched.launcher != "torchrun" and not (request.on_open_mpi and "OMPI_COMM_WORLD_RANK" in env)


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


# Writing to the copies' `args`, which may be a namespace or a config with rules of its own

_REFUSALS = (AttributeError, KeyError, TypeError, ValueError)


def set_fields(args: Any, **fields: object) -> None:
    """A config that takes no new fields, such as Hydra's, gets those that it has."""
    for name, value in fields.items():
        try:
            _set_field(args, name, value)
        except _REFUSALS:
            if hasattr(args, name):
                raise


def _set_field(args: Any, name: str, value: object) -> None:
    try:
        setattr(args, name, value)
    except _REFUSALS:
        if not isinstance(value, torch.device):
            raise
        setattr(args, name, str(value))  # OmegaConf holds plain values only.


# What open_clip and timm share: joining with a choice of device, and the launcher's numbers before that


def join_on_device(args: Any, device: str, *, names_index: bool = True) -> torch.device:
    """One rank gets no group, under a launcher too. Its device keeps the name that it was given."""
    if rw.world_size() > 1 or is_dist_avail_and_initialized():
        request = read_request(SimpleNamespace(dist_url=getattr(args, "dist_url", None)))
        world, _ = join(request, device, backend=getattr(args, "dist_backend", None))
        device = str(world.device) if names_index else device
    else:
        world = stay_alone(device)
    set_fields(
        args,
        distributed=world.size > 1,
        rank=world.rank,
        world_size=world.size,
        local_rank=world.local_rank,
        device=device,
    )
    return torch.device(device)


def world_info_from_env() -> tuple[int, int, int]:
    """The local rank, the rank and the size that the launcher gives. A local rank that it does not tell is 0."""
    try:
        placement = launcher_placement()
    except LaunchError:
        env = Variables(os.environ)
        if "RANK" in env or task_claim(os.environ):  # A guess could make each rank of a real job run alone.
            raise
        return env.parse("LOCAL_RANK", whole_number) or 0, 0, env.parse("WORLD_SIZE", whole_number) or 1
    return placement.local_rank or 0, placement.rank, placement.world_size


def is_distributed_env() -> bool:
    """Whether the launcher has started several ranks."""
    return world_info_from_env()[2] > 1


def is_primary(args: Any, local: bool = False) -> bool:
    """Whether `args.rank`, or with `local` `args.local_rank`, is 0."""
    return bool((args.local_rank if local else args.rank) == 0)


def is_local_primary(args: Any) -> bool:
    """Whether `args.local_rank` is 0."""
    return is_primary(args, local=True)
