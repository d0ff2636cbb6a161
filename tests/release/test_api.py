"""The public names and their signatures. Programs are written against them, so a line here may only grow."""

import dataclasses
import importlib
import inspect
import operator
import py_compile
import re
import sys
from pathlib import Path

import pytest

import rankwise

SIGNATURES = """
init(*, seed=None, device=None, backend=None, timeout=None, startup_timeout=None, stall_warning=None, placement=None)
shutdown()
rank(group=None)
world_size(group=None)
local_rank()
local_size()
node_rank()
node_count()
is_main()
is_local_main()
device()
node_group()
launchers.detect(env)
launchers.expand_hostlist(text)
all_gather(value, *, dim=0, return_sizes=False, group=None, pad=None)
all_reduce(value, op='sum', *, group=None)
broadcast(value, source=0, *, group=None)
all_gather_object(value, *, group=None)
gather_object(value, destination=0, *, group=None)
average_metrics(metrics, *, weight=1, group=None)
any_rank(flag, *, group=None)
all_ranks(flag, *, group=None)
assert_same(value, *, group=None)
barrier(name=None, *, timeout=None, group=None)
breakpoint(rank=0)
main_first(*, per_node=False)
run_on_main(fn, /, *args, **kwargs)
StopSignal(*signals, requeue=False)
TrainLoader(dataset, global_batch_size=None, *, seed=None, shuffle=True, drop_last=True, group=None, sampler=None, \
batch_sampler=None, lengths=None, **loader_options)
Checkpoints(directory, state, *, per_rank=None, keep=3, keep_best=1, keep_every=None, background=True)
shard(sequence, *, group=None)
ShardSampler(dataset, *, group=None)
concat_batches(batches, *, dim=0, pad=None)
until_shortest(iterable, *, group=None)
until_longest(iterable, *, group=None)
check_replicas(model)
assert_finite(value)
allow(*names)
ddp(model, **options)
unwrap(model)
evaluating(model)
seed(value, *, per_rank=None, group=None)
save_checkpoint(state, path, *, weights_only=True)
load_checkpoint(path, *, restore_random=True, weights_only=True)
load_into(state, path)
map(fn, items, directory, *, batch_size=None, seed=None)
print(*values, all_ranks=False, **print_options)
configure_logging(level='INFO', *, directory=None)
progress(iterable, **tqdm_options)
configure_threads(*, workers=0)
spawn(fn, *args, nprocs, device=None)
PeerError(message, ranks=(), recoverable=False)
NonFiniteError(message, ranks=())
""".strip().splitlines()
RECORDS = {
    "World": "rank size local_rank local_size node_rank node_count device backend launcher",
    "Placement": "rank world_size launcher local_rank local_size node_rank node_count host port store_file job_id "
    "opens_store variables notice",
}
MEMBERS = {
    "TrainLoader": "ends_epoch epoch load_state_dict(self,state) skip(self,batches) state_dict(self) step",
    "Checkpoints": "best loop(self,loader,*,epochs=None,steps=None,save_every='10m',save_steps=None) "
    "restore(self,step=None) save(self,step=None,*,score=None,loss=None) steps wait(self)",
    "StopSignal": "reason requested(self) signalled worker_init_fn",
}
ERRORS = ["RankwiseError", "LaunchError", "MismatchError", "PeerError", "NonFiniteError", "RankwiseWarning"]
REFERENCE = (Path(__file__).parents[2] / "docs/api.md").read_text().replace('"', "'")


def test_the_public_names():
    called = {line.partition("(")[0].partition(".")[0] for line in SIGNATURES}
    assert sorted([*rankwise.__all__, "breakpoint", "map"]) == dir(rankwise) == sorted({*called, *RECORDS, *ERRORS})
    assert rankwise.launchers.__all__ == ["Placement", "detect", "expand_hostlist"]


def test_editors_see_the_names_that_load():
    imports = re.findall(r"from (rankwise\S*) import (\w+) as", Path(rankwise.__file__).read_text())
    assert {name: module for module, name in imports} == rankwise._HOMES


def without_annotations(function):
    parameters = inspect.signature(function).parameters
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters.values()]))


@pytest.mark.parametrize("line", SIGNATURES, ids=lambda line: line.partition("(")[0])
def test_signature(line):
    name = line.partition("(")[0]
    assert name + without_annotations(operator.attrgetter(name)(rankwise)) == line
    assert f"`{line}" in REFERENCE


@pytest.mark.parametrize("name", MEMBERS)
def test_members(name):
    public = {key: member for key, member in inspect.getmembers(getattr(rankwise, name)) if not key.startswith("_")}
    found = [key + (without_annotations(member) if callable(member) else "") for key, member in public.items()]
    assert [each.replace(" ", "") for each in found] == MEMBERS[name].split()


@pytest.mark.parametrize("name", RECORDS)
def test_record(name):
    record = getattr(rankwise, name)
    assert [field.name for field in dataclasses.fields(record)] == RECORDS[name].split()
    assert record.__dataclass_params__.frozen
    assert all(f"`{field}`" in REFERENCE for field in RECORDS[name].split())


def test_errors():
    bases = [getattr(rankwise, name).__base__ for name in ERRORS]
    assert bases == [RuntimeError, *[rankwise.RankwiseError] * 4, UserWarning]


def test_importing_does_nothing(jobs):
    source = "import sys; before = set(sys.modules); import rankwise; print(*set(sys.modules) - before)"
    loaded = jobs.command([sys.executable, "-c", source]).wait().stdout.split()
    assert [name for name in loaded if name.partition(".")[0] not in sys.stdlib_module_names] == ["rankwise"]


RELEASED = """
    all_gather barrier get_dist_info get_local_rank get_local_size get_rank get_world_size init_distributed_mode
    is_dist_avail_and_initialized is_main_process is_rank_zero load_state_dict nodename_to_ip parse_nodelist
    setup_for_distributed setup_multi_processes setup_slurm sync_string_across_gpus sync_tensor_across_gpus
"""
OF_DETR = """
    MetricLogger SmoothedValue all_gather all_reduce_mean barrier get_rank get_world_size init_distributed_mode
    is_dist_avail_and_initialized is_main_process reduce_dict save_on_master setup_for_distributed
"""
# What `import *` gives. A new name could replace a program's own, so it needs a line in the changelog.
DROP_INS = {
    "": RELEASED,
    ".detr": OF_DETR
    + """
        all_gather_batch all_gather_batch_with_grad get_local_rank get_local_size load_state_dict main_process
        reduce_across_processes scaled_all_reduce
    """,
    ".mae": OF_DETR,
    ".dino": OF_DETR,
    ".comm": """
        all_gather barrier create_local_process_group gather gather_grad get_dist_info get_local_process_group
        get_local_rank get_local_size get_rank get_world_size is_dist_avail_and_initialized is_main_process is_rank_zero
        reduce_dict reduce_loss_dict reduce_sum setup_slurm shared_random_seed sync_string_across_gpus
        sync_tensor_across_gpus synchronize wait_for_the_master
    """,
    ".mmcv": """
        all_gather gather_grad get_dist_info get_rank get_world_size init_dist init_dist_pytorch init_dist_slurm
        master_only merge_results_dist reduce_loss_dict reduce_sum setup_distributed
    """,
    ".open_clip": """
        all_gather_object broadcast_object init_distributed_device is_distributed_env is_global_master is_local_master
        is_master is_using_distributed world_info_from_env
    """,
    ".timm": """
        distribute_bn init_distributed_device is_distributed_env is_global_primary is_local_primary is_primary
        reduce_tensor world_info_from_env
    """,
    ".guided_diffusion": "dev load_state_dict setup_dist sync_params",
    ".dinov2": "enable get_global_rank get_global_size get_local_rank get_local_size is_enabled is_main_process",
    ".edm": "get_rank get_world_size init print0 should_stop update_progress",
}


@pytest.mark.parametrize("family", DROP_INS)
def test_the_drop_ins(family):
    """tests/compat/test_references.py pins their parameters."""
    module = importlib.import_module(f"rankwise.compat{family}")
    assert sorted(module.__all__) == sorted(set(DROP_INS[family].split()))
    page = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    for name in module.__all__:
        assert callable(getattr(module, name))
        assert f"`{name}" in page


def test_the_names_load_without_their_source_file(jobs):
    package = jobs.folder / "rankwise"
    package.mkdir()
    for name in "__init__", "errors":
        py_compile.compile(Path(rankwise.__file__).with_name(f"{name}.py"), package / f"{name}.pyc")
    source = "import rankwise; print(rankwise.PeerError.__name__, rankwise.__file__)"
    assert jobs.command([sys.executable, "-c", source]).wait().stdout == f"PeerError {package / '__init__.pyc'}\n"
