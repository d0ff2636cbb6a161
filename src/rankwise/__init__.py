"""One line starts a PyTorch job under any launcher. Names load on first use, so importing does nothing."""

import functools
import importlib
import sys
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# The public names. Editors and type checkers read these lines, and so does `_homes`.
if TYPE_CHECKING:
    from rankwise import launchers as launchers
    from rankwise.allowed import allow as allow
    from rankwise.checkpoints.manager import Checkpoints as Checkpoints
    from rankwise.checkpoints.single_file import load_checkpoint as load_checkpoint
    from rankwise.checkpoints.single_file import save_checkpoint as save_checkpoint
    from rankwise.checks.finite import assert_finite as assert_finite
    from rankwise.checks.replicas import check_replicas as check_replicas
    from rankwise.checks.same import assert_same as assert_same
    from rankwise.collectives.agreement import all_ranks as all_ranks
    from rankwise.collectives.agreement import any_rank as any_rank
    from rankwise.collectives.agreement import barrier as barrier
    from rankwise.collectives.gather import all_gather as all_gather
    from rankwise.collectives.groups import node_group as node_group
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
    from rankwise.seeds import seed as seed
    from rankwise.spawning import spawn as spawn
    from rankwise.training.evaluation import evaluating as evaluating
    from rankwise.training.models import ddp as ddp
    from rankwise.world import World as World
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
    _CODE = sys._getframe().f_code  # Not the source file, which an installation may lack.

    @functools.cache
    def _homes():
        """The module that each public name comes from, by the import statements above."""
        import dis

        homes, module = {}, ""
        for instruction in dis.get_instructions(_CODE):
            if instruction.opname == "IMPORT_NAME":
                module = instruction.argval
            elif instruction.opname == "IMPORT_FROM" and module.startswith("rankwise"):
                homes[instruction.argval] = module
        return homes

    def __getattr__(name):
        if name in ("launchers", "compat"):
            return importlib.import_module(f"rankwise.{name}")
        if name == "__all__":
            return sorted(_homes().keys() - {"breakpoint"})  # `import *` must leave the builtin alone.
        if name not in _homes():
            raise AttributeError(f"module 'rankwise' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_homes()[name]), name)
        return value

    def __dir__():
        return list(_homes())
