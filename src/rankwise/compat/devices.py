"""What open_clip and timm share: joining with a choice of device, and the launcher's numbers before that."""

from types import SimpleNamespace
from typing import Any

import torch

import rankwise as rw
from rankwise.compat import joining, placing
from rankwise.compat.fields import set_fields
from rankwise.compat.queries import is_dist_avail_and_initialized
from rankwise.launchers.inherited import launcher_placement


def join_on_device(args: Any, device: str, *, names_index: bool = True) -> torch.device:
    """One rank gets no group, under a launcher too. Its device keeps the name that it was given."""
    if rw.world_size() > 1 or is_dist_avail_and_initialized():
        request = placing.read_request(SimpleNamespace(dist_url=getattr(args, "dist_url", None)))
        world, _ = joining.join(request, device, backend=getattr(args, "dist_backend", None))
        device = str(world.device) if names_index else device
    else:
        world = joining.stay_alone(device)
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
    placement = launcher_placement()
    return placement.local_rank or 0, placement.rank, placement.world_size


def is_distributed_env() -> bool:
    """Whether the launcher has started several ranks."""
    return launcher_placement().world_size > 1


def is_primary(args: Any, local: bool = False) -> bool:
    """Tell whether `args` is that of the first rank.

    Args:
        args: Has `rank` and `local_rank`.
        local: Look at `args.local_rank`, and not at `args.rank`.

    Returns:
        Whether that number is 0.
    """
    return bool((args.local_rank if local else args.rank) == 0)


def is_local_primary(args: Any) -> bool:
    """Tell whether `args` is that of a node's first rank.

    Args:
        args: Has `local_rank`.

    Returns:
        Whether that number is 0.
    """
    return is_primary(args, local=True)
