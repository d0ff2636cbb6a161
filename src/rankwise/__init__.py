"""One line starts a PyTorch job under any launcher. Names load on first use, so importing does nothing."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.2.0"

# Editors and type checkers read these imports. A test keeps them equal to the table below.
if TYPE_CHECKING:
    from rankwise import launchers as launchers
    from rankwise.allowed import allow as allow
    from rankwise.checkpoints.manager import Checkpoints as Checkpoints
    from rankwise.checkpoints.mapping import map as map
    from rankwise.checkpoints.single_file import load_checkpoint as load_checkpoint
    from rankwise.checkpoints.single_file import save_checkpoint as save_checkpoint
    from rankwise.checkpoints.warm_start import load_into as load_into
    from rankwise.checks.finite import assert_finite as assert_finite
    from rankwise.checks.replicas import check_replicas as check_replicas
    from rankwise.checks.same import assert_same as assert_same
    from rankwise.collectives.agreement import all_ranks as all_ranks
    from rankwise.collectives.agreement import any_rank as any_rank
    from rankwise.collectives.agreement import barrier as barrier
    from rankwise.collectives.dispatch import node_group as node_group
    from rankwise.collectives.gather import all_gather as all_gather
    from rankwise.collectives.metrics import average_metrics as average_metrics
    from rankwise.collectives.objects import all_gather_object as all_gather_object
    from rankwise.collectives.objects import broadcast as broadcast
    from rankwise.collectives.objects import gather_object as gather_object
    from rankwise.collectives.reduce import all_reduce as all_reduce
    from rankwise.coordination.debugger import breakpoint as breakpoint
    from rankwise.coordination.main_rank import main_first as main_first
    from rankwise.coordination.main_rank import run_on_main as run_on_main
    from rankwise.coordination.stop import StopSignal as StopSignal
    from rankwise.data.batches import concat_batches as concat_batches
    from rankwise.data.loader import TrainLoader as TrainLoader
    from rankwise.data.shards import ShardSampler as ShardSampler
    from rankwise.data.shards import shard as shard
    from rankwise.data.uneven import until_longest as until_longest
    from rankwise.data.uneven import until_shortest as until_shortest
    from rankwise.errors import LaunchError as LaunchError
    from rankwise.errors import MismatchError as MismatchError
    from rankwise.errors import NonFiniteError as NonFiniteError
    from rankwise.errors import PeerError as PeerError
    from rankwise.errors import RankwiseError as RankwiseError
    from rankwise.errors import RankwiseWarning as RankwiseWarning
    from rankwise.launchers import Placement as Placement
    from rankwise.lifecycle import init as init
    from rankwise.lifecycle import shutdown as shutdown
    from rankwise.process.logs import configure_logging as configure_logging
    from rankwise.process.output import print as print
    from rankwise.process.output import progress as progress
    from rankwise.process.threads import configure_threads as configure_threads
    from rankwise.runtime import World as World
    from rankwise.seeds import seed as seed
    from rankwise.spawning import spawn as spawn
    from rankwise.training.models import ddp as ddp
    from rankwise.training.models import evaluating as evaluating
    from rankwise.world import device as device
    from rankwise.world import is_local_main as is_local_main
    from rankwise.world import is_main as is_main
    from rankwise.world import local_rank as local_rank
    from rankwise.world import local_size as local_size
    from rankwise.world import node_count as node_count
    from rankwise.world import node_rank as node_rank
    from rankwise.world import rank as rank
    from rankwise.world import world_size as world_size
    from rankwise.wrappers import unwrap as unwrap
else:
    _NAMES = {
        "rankwise.allowed": "allow",
        "rankwise.checkpoints.manager": "Checkpoints",
        "rankwise.checkpoints.mapping": "map",
        "rankwise.checkpoints.single_file": "load_checkpoint save_checkpoint",
        "rankwise.checkpoints.warm_start": "load_into",
        "rankwise.checks.finite": "assert_finite",
        "rankwise.checks.replicas": "check_replicas",
        "rankwise.checks.same": "assert_same",
        "rankwise.collectives.agreement": "all_ranks any_rank barrier",
        "rankwise.collectives.gather": "all_gather",
        "rankwise.collectives.dispatch": "node_group",
        "rankwise.collectives.metrics": "average_metrics",
        "rankwise.collectives.objects": "all_gather_object broadcast gather_object",
        "rankwise.collectives.reduce": "all_reduce",
        "rankwise.coordination.debugger": "breakpoint",
        "rankwise.coordination.main_rank": "main_first run_on_main",
        "rankwise.coordination.stop": "StopSignal",
        "rankwise.data.batches": "concat_batches",
        "rankwise.data.loader": "TrainLoader",
        "rankwise.data.shards": "ShardSampler shard",
        "rankwise.data.uneven": "until_longest until_shortest",
        "rankwise.errors": "LaunchError MismatchError NonFiniteError PeerError RankwiseError RankwiseWarning",
        "rankwise.launchers": "Placement",
        "rankwise.lifecycle": "init shutdown",
        "rankwise.process.logs": "configure_logging",
        "rankwise.process.output": "print progress",
        "rankwise.process.threads": "configure_threads",
        "rankwise.runtime": "World",
        "rankwise.seeds": "seed",
        "rankwise.spawning": "spawn",
        "rankwise.training.models": "ddp evaluating",
        "rankwise.world": "device is_local_main is_main local_rank local_size node_count node_rank rank world_size",
        "rankwise.wrappers": "unwrap",
    }
    _HOMES = {"launchers": "rankwise"} | {name: module for module, names in _NAMES.items() for name in names.split()}
    __all__ = sorted(_HOMES.keys() - {"breakpoint", "map"})  # `import *` must leave the builtins alone.

    def __getattr__(name):
        if name in ("launchers", "compat"):
            return importlib.import_module(f"rankwise.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'rankwise' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return value

    def __dir__():
        return list(_HOMES)
