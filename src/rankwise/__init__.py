"""One line starts a PyTorch job under any launcher. Names load on first use, so importing does nothing."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = [
    "Checkpoints",
    "LaunchError",
    "MismatchError",
    "NonFiniteError",
    "PeerError",
    "Placement",
    "RankwiseError",
    "RankwiseWarning",
    "ShardSampler",
    "StopSignal",
    "TrainLoader",
    "World",
    "all_gather",
    "all_gather_object",
    "all_ranks",
    "all_reduce",
    "any_rank",
    "assert_finite",
    "assert_same",
    "average_metrics",
    "barrier",
    "broadcast",
    "check_replicas",
    "concat_batches",
    "configure_logging",
    "configure_threads",
    "ddp",
    "device",
    "evaluating",
    "gather_object",
    "init",
    "is_local_main",
    "is_main",
    "launchers",
    "load_checkpoint",
    "local_rank",
    "local_size",
    "main_first",
    "node_count",
    "node_group",
    "node_rank",
    "print",
    "progress",
    "rank",
    "run_on_main",
    "save_checkpoint",
    "seed",
    "shard",
    "shutdown",
    "spawn",
    "until_longest",
    "until_shortest",
    "unwrap",
    "world_size",
]

if TYPE_CHECKING:
    from rankwise import launchers
    from rankwise.checkpoints.manager import Checkpoints
    from rankwise.checkpoints.single_file import load_checkpoint, save_checkpoint
    from rankwise.collectives.agreement import all_ranks, any_rank, assert_same, barrier
    from rankwise.collectives.finite import assert_finite
    from rankwise.collectives.gather import all_gather
    from rankwise.collectives.groups import node_group
    from rankwise.collectives.metrics import average_metrics
    from rankwise.collectives.objects import all_gather_object, broadcast, gather_object
    from rankwise.collectives.reduce import all_reduce
    from rankwise.coordination.debugger import breakpoint as breakpoint  # Not in __all__, which would hide the builtin.
    from rankwise.coordination.main_rank import main_first, run_on_main
    from rankwise.coordination.stop import StopSignal
    from rankwise.data.batches import concat_batches
    from rankwise.data.loader import TrainLoader
    from rankwise.data.shards import ShardSampler, shard
    from rankwise.data.uneven import until_longest, until_shortest
    from rankwise.errors import LaunchError, MismatchError, NonFiniteError, PeerError, RankwiseError, RankwiseWarning
    from rankwise.launchers import Placement
    from rankwise.lifecycle import init, shutdown
    from rankwise.process.logs import configure_logging
    from rankwise.process.output import print, progress
    from rankwise.process.threads import configure_threads
    from rankwise.spawning import spawn
    from rankwise.training.checks import check_replicas
    from rankwise.training.evaluation import evaluating
    from rankwise.training.models import ddp, unwrap
    from rankwise.training.seeds import seed
    from rankwise.world import (
        World,
        device,
        is_local_main,
        is_main,
        local_rank,
        local_size,
        node_count,
        node_rank,
        rank,
        world_size,
    )
else:
    _HOMES = {
        "checkpoints.manager": "Checkpoints",
        "checkpoints.single_file": "load_checkpoint save_checkpoint",
        "collectives.agreement": "all_ranks any_rank assert_same barrier",
        "collectives.finite": "assert_finite",
        "collectives.gather": "all_gather",
        "collectives.groups": "node_group",
        "collectives.metrics": "average_metrics",
        "collectives.objects": "all_gather_object broadcast gather_object",
        "collectives.reduce": "all_reduce",
        "coordination.debugger": "breakpoint",
        "coordination.main_rank": "main_first run_on_main",
        "coordination.stop": "StopSignal",
        "data.batches": "concat_batches",
        "data.loader": "TrainLoader",
        "data.shards": "ShardSampler shard",
        "data.uneven": "until_longest until_shortest",
        "errors": "LaunchError MismatchError NonFiniteError PeerError RankwiseError RankwiseWarning",
        "launchers": "Placement",
        "lifecycle": "init shutdown",
        "process.logs": "configure_logging",
        "process.output": "print progress",
        "process.threads": "configure_threads",
        "spawning": "spawn",
        "training.checks": "check_replicas",
        "training.evaluation": "evaluating",
        "training.models": "ddp unwrap",
        "training.seeds": "seed",
        "world": "World device is_local_main is_main local_rank local_size node_count node_rank rank world_size",
    }

    def __getattr__(name):
        if name in ("launchers", "compat"):
            return importlib.import_module(f"rankwise.{name}")
        for home, names in _HOMES.items():
            if name in names.split():
                value = globals()[name] = getattr(importlib.import_module(f"rankwise.{home}"), name)
                return value
        raise AttributeError(f"module 'rankwise' has no attribute {name!r}")

    def __dir__():
        return [*__all__, "breakpoint"]
