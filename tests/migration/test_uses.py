"""What the rest of the repo does with a pasted file's names, and the faults that the drop-ins do not fix."""

import pytest
from support.migrating import migrate, sample, write

INIT = "init_distributed_mode"
MUTE = "    setup_for_distributed(args.rank == 0)"
RENAMED = sample("base").replace("(x)", "(own)").replace(" x\n", " own\n").replace(" x)", " own)")
EXPORTING = sample("detr", MUTE, f"{MUTE}\n    os.environ['LOCAL_SIZE'] = '4'")
WITH_LOCAL_RANK = (
    sample("detr") + "def get_local_rank():\n    return int(os.environ['LOCAL_RANK']) * 1 if td.is_initialized() else 0"
)
PAIRED = """
    import torch, utils
    def load():
        if utils.get_rank() > 0:
            utils.synchronize()
        download()
        if utils.get_rank() == 0:
            WAIT()
"""
EARLY = """
    import torch, utils
    def build():
        if not utils.is_main_process():
            return utils.synchronize()
        WAIT()
"""
LONE = "p.add_argument('--world_size', default=1); p.add_argument('--dist_url', default="
WITH_DEVICE = sample(
    "detr", "set_device(args.gpu)", "set_device(args.gpu)\n        args.device = torch.device('cuda', args.gpu)"
)
# The pasted file, a caller that is harmless, one that is not, and the definition that must then stay.
CALLERS = [
    (RENAMED, "utils.all_gather(a)", "utils.all_gather(own=a)", "all_gather"),
    (RENAMED, "other(own=a)", "partial(utils.all_gather, own=a)", "all_gather"),
    (RENAMED, "utils.all_gather(*a)", "utils.all_gather(**a)", "all_gather"),
    (RENAMED, "getattr(utils, name)(a)", "getattr(utils, name)(own=a)", "all_gather"),
    (sample("base"), "torch.distributed.get_rank(group)", "utils.get_rank(group)", "get_rank"),
    (sample("base"), "from utils import get_rank as r; r()", "from utils import get_rank as r; r(group=1)", "get_rank"),
    (sample("detr"), "self.get_rank = 1", "utils.get_rank = lambda: 0", "is_main_process"),
    (sample("detr"), "patch('torch.get_rank')", "mock.patch('utils.get_rank')", "save_on_master"),
    (sample("comm"), "utils.get_local_rank()", "utils._LOCAL_PROCESS_GROUP = group", "get_local_rank"),
    (
        sample("comm"),
        PAIRED.replace("WAIT", "utils.synchronize"),
        PAIRED.replace("WAIT", "torch.distributed.barrier"),
        "synchronize",
    ),
    (
        sample("comm"),
        EARLY.replace("WAIT", "utils.synchronize"),
        EARLY.replace("WAIT", "torch.distributed.barrier"),
        "synchronize",
    ),
    (sample("comm"), "utils.reduce_loss_dict(d)['a']", "a, b = utils.reduce_loss_dict(d).values()", "reduce_loss_dict"),
    (sample("detr"), "p.add_argument('--world_size', default=1)", "p.add_argument('--world-size', default=8)", INIT),
    (sample("detr"), "p.add_argument('--gpus')", "p.add_argument('--gpu', type=int)", INIT),
    (sample("detr"), f"{LONE}'env://')", f"{LONE}'tcp://localhost:1')", INIT),
    (sample("detr"), "hasattr(other, 'gpu')", "hasattr(args, 'gpu')", INIT),
    (sample("detr"), "opt.device == 'cuda'", f"utils.{INIT}(opt); opt.device == 'cuda'", INIT),
    (WITH_DEVICE, "args.device.type", "p.add_argument('--device')", INIT),
    (sample("detr"), "meter.global_avg", "meter.global_avg.item()", "SmoothedValue"),
    (sample("detr"), "d = args.device\nd == 'cpu'", "d = args.device\nd == 'cuda'", INIT),
    (EXPORTING, "os.environ['LOCAL_RANK']", "os.environ.get('LOCAL_SIZE', 1)", INIT),
    (sample("detr"), "args.device == 'cpu'", "args.device == 'cuda'", INIT),
    (sample("detr"), "'cuda' in args.device", "torch.autocast(device_type=args.device)", INIT),
    (sample("detr"), "torch.device(args.device)", "f'{args.device}:{args.gpu}'", INIT),
    (sample("detr"), "args.local_rank == 0", "args.local_rank != -1", INIT),
    (sample("detr"), "model.cuda(args.gpu)", "args.gpu is not None", INIT),
    (sample("detr"), f"utils.{INIT}(args); print(vars(args))", f"utils.{INIT}(args); json.dumps(vars(args))", INIT),
    (
        WITH_LOCAL_RANK,
        f"utils.{INIT}(args)\nutils.get_local_rank()",
        f"utils.get_local_rank()\nutils.{INIT}(args)",
        "get_local_rank",
    ),
]


@pytest.mark.parametrize(("pasted", "harmless", "harmful", "name"), CALLERS, ids=[each[2][-50:] for each in CALLERS])
def test_a_caller_that_would_notice_keeps_the_copy(tmp_path, pasted, harmless, harmful, name):
    def with_caller(code):
        return migrate(
            write(tmp_path, {"utils.py": pasted, "train.py": code if "\n " in code else f"import utils\n{code}"})
        )

    assert with_caller(harmless)["staying"] == {}
    assert "train.py" in with_caller(harmful)["staying"][name]


def test_a_reader_that_goes_too_keeps_nothing_in_another_file(tmp_path):
    reader = "import os, torch.distributed\ndef get_local_size():\n    return int(os.environ['LOCAL_SIZE'])"
    assert migrate(write(tmp_path, {"a.py": EXPORTING, "b.py": reader}), "--write")["code"] == 0
    assert migrate(tmp_path)["diff"] == ""


def test_a_helper_is_called_unused_only_if_nothing_else_uses_it(tmp_path):
    assert migrate(write(tmp_path, {"comm.py": sample("comm")}))["files"][0]["unused"] == ["_as_bytes"]
    assert migrate(write(tmp_path, {"a.py": "from comm import _as_bytes"}))["files"][0]["unused"] == []


FAULTS = """
    import torch
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel as DDP
    from torch.utils.data import DistributedSampler

    a = DistributedSampler(dataset_val)  # padding_sampler
    test_sampler = DistributedSampler(data, shuffle=False)  # padding_sampler
    b = DistributedSampler(train_set, shuffle=False)
    c = DistributedSampler(interval_data)
    d = DistributedSampler(dataset_val, drop_last=True)
    if is_training:
        e = DistributedSampler(data, shuffle=False)
    else:
        e = DistributedSampler(data, shuffle=False)  # padding_sampler

    model = DDP(model, device_ids=[args.gpu])  # device_ids
    model = DDP(model, device_ids=None)
    model = DDP(model, device_ids=[gpu] if on_gpu else None)
    model = torch.nn.DataParallel(model, device_ids=[0, 1])
    if device.type == "cuda":
        model = DDP(model, device_ids=[args.gpu])

    def features(own, rank):
        dist.all_gather(slots, own)
        slots[rank] = own  # partial_gradient

    def labels(own):
        dist.all_gather(slots, own)
        return torch.cat(slots)

    class OwnSlot(torch.autograd.Function):
        def forward(context, own):
            dist.all_gather(slots, own)
        def backward(context, *grads):  # partial_gradient
            return grads[dist.get_rank()]

    class Summed(torch.autograd.Function):
        def forward(context, own):
            dist.all_gather(slots, own)
        def backward(context, grads):
            dist.all_reduce(grads)
            return grads[dist.get_rank()]

    class Scaled(torch.autograd.Function):
        def forward(context, own):
            dist.all_gather(slots, own)
        def backward(context, *grads):
            return grads[dist.get_rank()] * dist.get_world_size()
"""


def test_what_the_drop_ins_do_not_fix_is_pointed_at_and_leaves_the_swap_safe(tmp_path):
    found = migrate(write(tmp_path, {"a.py": FAULTS, "utils.py": sample("edm")}))
    marked = {(line.partition("  # ")[2], "a.py", n) for n, line in enumerate(FAULTS.splitlines(), 1) if "  # " in line}
    assert {(hint["rule"], hint["file"], hint["line"]) for hint in found["hints"]} == marked
    assert found["code"] == 0


def test_a_gather_that_was_swapped_is_still_pointed_at(tmp_path):
    write(tmp_path, {"utils.py": sample("base")})
    for _ in range(2):
        assert [hint["rule"] for hint in migrate(tmp_path, "--write")["hints"]] == ["partial_gradient"]
