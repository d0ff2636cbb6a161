"""The copies' ways to join a job."""

import os
from typing import Any

import torch

import rankwise as rw
from rankwise.compat import placing
from rankwise.compat.muting import setup_for_distributed
from rankwise.compat.queries import get_dist_info, is_dist_avail_and_initialized
from rankwise.launchers.parent import launcher_placement
from rankwise.launchers.variables import Variables, port_number
from rankwise.log import notify
from rankwise.rendezvous.address import TORCH_DEFAULT_PORT, endpoint

_TIMEOUT_WITHOUT_ARGS = 4800
_OPEN_MPI_NAMES = {"RANK": "RANK", "WORLD_SIZE": "SIZE", "LOCAL_RANK": "LOCAL_RANK"}


def init_distributed_mode(args: Any = None) -> None:
    """Join the job under any launcher, or the one that `args.rank`, `world_size` and `dist_url` describe.

    With `args`, it mutes `print` off rank 0 and sets `distributed`, `rank`, `world_size`, `local_rank`, `gpu`,
    `device`, `n_gpu`, `cpu_cont`, `dist_url` and `dist_backend`. A lone process gets no group.
    """
    request = placing.read_request(args)
    timeout = _TIMEOUT_WITHOUT_ARGS if args is None and "RANKWISE_TIMEOUT" not in Variables(os.environ) else None
    world, url = _join(request, getattr(args, "device", None), timeout)
    if args is None:
        return
    args.distributed = is_dist_avail_and_initialized()
    args.rank, args.world_size, args.local_rank = world.rank, world.size, world.local_rank
    args.gpu = world.local_rank if world.device.index is None else world.device.index
    args.device = {str: str(world.device), int: args.gpu}.get(type(getattr(args, "device", None)), world.device)
    args.n_gpu, args.cpu_cont = torch.cuda.device_count(), os.cpu_count()
    args.dist_url, args.dist_backend = url or _url_of(world), world.backend
    setup_for_distributed(world.rank == 0)


def setup_slurm(backend: str, port: str | int | None = None) -> None:
    """Join a Slurm step, meeting at `port`; without one, at MASTER_PORT or else 29500."""
    # Under `srun torchrun`, MASTER_PORT is that of a store that is already open.
    if not is_dist_avail_and_initialized() and launcher_placement().launcher != "torchrun":
        chosen = str(port) if port is not None else os.environ.get("MASTER_PORT") or str(TORCH_DEFAULT_PORT)
        os.environ["MASTER_PORT"] = str(Variables({"port": chosen}).required("port", port_number))
    if backend == "nccl" and not torch.cuda.device_count():
        backend = "gloo"
        if rw.is_main():
            notify("backend 'nccl' was asked for, but there is no GPU, so this runs on the CPU with gloo.")
    if rw.init(backend=backend).size == 1:
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")


def _join(request: placing.Request, device: Any, timeout: int | None) -> tuple[rw.World, str | None]:
    """The world, and `args.dist_url` if that stays as it is."""
    if is_dist_avail_and_initialized():
        placing.check_agrees(request, *get_dist_info(), "the group that already exists")
        return rw.init(device=_usable(device, any_index=get_dist_info()[1] > 1), timeout=timeout), request.url
    launched = _launched(request)
    device = _usable(device, any_index=launched.world_size > 1)
    if launched.launcher != "none":
        placement = placing.under_launcher(request, launched, os.environ)
        url = request.url if placing.uses_url(request, launched, os.environ) else None
        # Without a placement, a rank's child process knows not to join.
        return rw.init(device=device, timeout=timeout, placement=None if placement is launched else placement), url
    if explicit := placing.without_launcher(request, os.environ):
        return rw.init(device=device, timeout=timeout, placement=explicit), request.url
    # This selects the device and speaks of an unused allocation, but leaves no group behind.
    with rw.init(device=device, backend="gloo") as world:
        return world, request.url


def _launched(request: placing.Request) -> rw.Placement:
    env = Variables(os.environ)
    if request.on_open_mpi and "OMPI_COMM_WORLD_RANK" in env and "TORCHELASTIC_RUN_ID" not in env:
        for name, theirs in _OPEN_MPI_NAMES.items():  # Such platforms may have set ours to count nodes.
            if name in env:
                os.environ[name] = os.environ.get(f"OMPI_COMM_WORLD_{theirs}", "")
    if "RANK" in env and "WORLD_SIZE" not in env and (request.world_size or 1) > 1:
        os.environ["WORLD_SIZE"] = str(request.world_size)
    return launcher_placement()


def _usable(asked: Any, *, any_index: bool) -> str | None:
    """A parser's default of "cuda" or "cuda:0" must stop neither a CPU machine nor a second rank."""
    if asked is None:
        return None
    name = f"cuda:{asked}" if type(asked) is int else str(asked)
    kind = name.partition(":")[0]
    if kind == "cuda" and not torch.cuda.device_count():
        if rw.is_main():
            notify(f"args.device is {asked!r}, but this process sees no GPU, so it runs on the CPU.")
        return "cpu"
    return kind if any_index else name


def _url_of(world: rw.World) -> str:
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if world.launcher in ("torchrun", "env", "none") or not host or not port:
        return "env://"
    return f"tcp://{endpoint(host.strip('[]'), int(port))}"
