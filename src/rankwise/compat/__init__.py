"""Drop-ins for the `distributed.py` that research repos paste: `from rankwise.compat import *`, and keep every call."""

from rankwise.compat.gathers import all_gather, barrier, sync_string_across_gpus, sync_tensor_across_gpus
from rankwise.compat.joining import init_distributed_mode, setup_slurm
from rankwise.compat.muting import setup_for_distributed
from rankwise.compat.processes import setup_multi_processes
from rankwise.compat.queries import (
    get_dist_info,
    get_local_rank,
    get_local_size,
    get_rank,
    get_world_size,
    is_dist_avail_and_initialized,
    is_main_process,
    is_rank_zero,
    nodename_to_ip,
    parse_nodelist,
)
from rankwise.compat.weights import load_state_dict

__all__ = [
    "all_gather",
    "barrier",
    "get_dist_info",
    "get_local_rank",
    "get_local_size",
    "get_rank",
    "get_world_size",
    "init_distributed_mode",
    "is_dist_avail_and_initialized",
    "is_main_process",
    "is_rank_zero",
    "load_state_dict",
    "nodename_to_ip",
    "parse_nodelist",
    "setup_for_distributed",
    "setup_multi_processes",
    "setup_slurm",
    "sync_string_across_gpus",
    "sync_tensor_across_gpus",
]
