"""The copies' ways to join a job."""

import contextlib
import multiprocessing
import os
from datetime import timedelta
from typing import Any

import torch

import rankwise as rw
from rankwise.compat import placing
from rankwise.compat.fields import set_fields
from rankwise.compat.muting import setup_for_distributed
from rankwise.compat.queries import get_dist_info, is_dist_avail_and_initialized
from rankwise.launchers.detection import ALONE
from rankwise.launchers.inherited import launcher_placement
from rankwise.launchers.variables import Variables, port_number
from rankwise.log import notify
from rankwise.rendezvous.address import TORCH_DEFAULT_PORT, endpoint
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
        LaunchError: `args` contradicts the launcher, or the job cannot start.
    """
    join_and_describe(args)


def join_and_describe(args: Any) -> rw.World:
    """`init_distributed_mode`, which also returns the world."""
    device = getattr(args, "device", None)
    timeout = _TIMEOUT_WITHOUT_ARGS if args is None and "RANKWISE_TIMEOUT" not in Variables(os.environ) else None
    if getattr(args, "nodist", False) and not is_dist_avail_and_initialized():
        world, url = stay_alone(_usable_device(device, ignore_index=False), ALONE), getattr(args, "dist_url", None)
    else:
        world, url = join(placing.read_request(args), device, timeout=timeout)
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
    return world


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
    request: placing.Request,
    device: Any,
    *,
    backend: str | None = None,
    timeout: int | None = None,
    always_group: bool = False,
) -> tuple[rw.World, str | None]:
    """The world, and `args.dist_url` if that stays as it is. A lone process gets a group only with `always_group`."""
    if is_dist_avail_and_initialized():
        rank, size = get_dist_info()
        placing.check_agrees(request, rank, size, "the group that already exists")
        return rw.init(device=_usable_device(device, ignore_index=size > 1), timeout=timeout), request.url
    launched = _placement_by_launcher(request)
    device = _usable_device(device, ignore_index=launched.world_size > 1)
    placement: rw.Placement | None
    if launched.launcher == "none":
        placement, url = placing.without_launcher(request, os.environ), request.url
        if placement is None and not always_group:
            return stay_alone(device), url
    else:
        placement = placing.under_launcher(request, launched, os.environ)
        url = request.url if placing.uses_url(request, launched, os.environ) else None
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


def _placement_by_launcher(request: placing.Request) -> rw.Placement:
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
