"""Drop-ins for the `distributed.py` that research repos paste: `from rankwise.compat import *`, and keep every call."""

from rankwise.compat._collectives import all_gather, barrier, sync_string_across_gpus, sync_tensor_across_gpus
from rankwise.compat._join import init_distributed_mode, setup_slurm
from rankwise.compat._print import setup_for_distributed
from rankwise.compat._queries import (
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
from rankwise.compat._weights import load_state_dict
from rankwise.compat._workers import setup_multi_processes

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
