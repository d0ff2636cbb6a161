"""What the rest of the repo does with a pasted file's names, and the faults that the drop-ins do not fix."""

import pytest
from support.migrating import know, migrate, sample, write

from rankwise.migration.repo import LARGEST_FILE

INIT = "init_distributed_mode"
MUTE = "    setup_for_distributed(args.rank == 0)"
RENAMED = sample("base").replace("(x)", "(own)").replace(" x\n", " own\n").replace(" x)", " own)")
EXPORTING = sample("detr", MUTE, f"{MUTE}\n    os.environ['LOCAL_SIZE'] = '4'\n    args.local_rank = args.gpu")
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
    (sample("detr"), "f(utils, get_rank=1)", "patch.multiple(utils, get_rank=f)", "save_on_master"),
    (sample("detr"), "m = other; m.get_rank = f", "m = utils; m.get_rank = f", "save_on_master"),
    (sample("detr"), "table['get_rank'] = f", "vars(utils)['get_rank'] = f", "save_on_master"),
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
    (sample("detr"), "meter.global_avg", "meter.global_avg.item()", "SmoothedValue"),
    (EXPORTING, "os.environ['LOCAL_RANK']", "os.environ.get('LOCAL_SIZE', 1)", INIT),
    (EXPORTING, f"utils.{INIT}(opt); other.local_rank", f"utils.{INIT}(opt); opt.local_rank", INIT),
    (EXPORTING, "hasattr(args, 'local_rank')", f"utils.{INIT}(args); hasattr(args, 'local_rank')", INIT),
    (sample("detr"), "args.device == 'cuda'; print 1", "utils.get_rank = lambda: 0; print 1", "is_main_process"),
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

    know(RENAMED, "base")
    know(EXPORTING, "detr", init_distributed_mode=",LOCAL_SIZE args.local_rank")
    know(WITH_LOCAL_RANK, "detr", get_local_rank="before_joining,")
    assert with_caller(harmless)["staying"] == {}
    assert "train.py" in with_caller(harmful)["staying"][name]


def test_a_reader_that_goes_too_keeps_nothing_in_another_file(tmp_path):
    reader = "import os, torch.distributed\ndef get_local_size():\n    return int(os.environ['LOCAL_SIZE'])"
    know(EXPORTING, "detr", init_distributed_mode=",LOCAL_SIZE"), know(reader, "base")
    assert migrate(write(tmp_path, {"a.py": EXPORTING, "b.py": reader}), "--write")["code"] == 0
    assert migrate(tmp_path)["diff"] == ""


@pytest.mark.parametrize(
    ("rest", "words"),
    [(b"# \xe9", "mentions it"), (b"#" * LARGEST_FILE, "mentions it"), (b"(", "mentions it"), (None, "replaces it")],
    ids=["not UTF-8", "large", "syntax", "declared"],
)
def test_a_patch_counts_in_a_file_that_is_hard_to_read(tmp_path, rest, words):
    patch = b"import utils\nutils.print0 = print\n"
    content = patch + rest if rest else b"# coding: latin-1\n" + patch + b"name = '\xe9'"
    staying = migrate(write(tmp_path, {"utils.py": sample("edm"), "train.py": content}))["staying"]
    assert ([*staying], words in staying["print0"]) == (["print0"], True)


def test_all_reasons_come_at_once(tmp_path):
    files = {
        "utils.py": sample("edm", "False", "None"),
        "a.py": "import utils\nutils.should_stop(1)\nutils.should_stop = 2",
    }
    assert migrate(write(tmp_path, files))["staying"]["should_stop"].split("; ")[1:] == [
        "a.py:3 replaces it",
        "a.py:2 passes arguments that the drop-in does not take",
    ]


def hints(folder, rule, files):
    found = migrate(write(folder, {"utils.py": sample("edm"), **files}))
    return [f"{hint['file']}:{hint['line']}" for hint in found["hints"] if hint["rule"] == rule]


@pytest.mark.parametrize(
    ("script", "places"),
    [("utils.init()", []), ("torch.distributed.init_process_group()", ["train.py:2"]), ("Trainer()", ["utils.py:1"])],
)
def test_a_job_that_no_drop_in_joins_is_pointed_to_watch(tmp_path, script, places):
    assert hints(tmp_path, "own_join", {"train.py": f"import torch, utils\n{script}"}) == places


def test_a_pin_below_what_rankwise_needs_is_pointed_at(tmp_path):
    old = ["torch==2.5.1+cu118", "Torch <2.6", "  - pytorch=1.7.1=py3.8", "- python=3.9", "python_requires='<3.10'"]
    old += ['requires-python = "==3.8.*"', "torch>=1.7,<2", "torch~=1.13"]
    fine = ["torch>=1.7", "torch==2.6", "torchvision==0.8", "# torch==1.0", "opencv-python==3.4", "python=3"]
    fine += ["pytorch-lightning==1.0", "python=3.10", "torch<3", "torch~=2.1", "torch>=1.7,<3"]
    found = hints(tmp_path, "old_version", {"requirements.txt": "\n".join(old + fine)})
    assert found == [f"requirements.txt:{line + 1}" for line in range(len(old))]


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
    found = migrate(write(tmp_path, {"a.py": FAULTS, "utils.py": sample("edm") + "init()"}))
    marked = {(line.partition("  # ")[2], "a.py", n) for n, line in enumerate(FAULTS.splitlines(), 1) if "  # " in line}
    assert {(hint["rule"], hint["file"], hint["line"]) for hint in found["hints"]} == marked
    assert found["code"] == 0


def test_a_gather_that_was_swapped_is_still_pointed_at(tmp_path):
    write(tmp_path, {"utils.py": sample("base")})
    for _ in range(2):
        assert [hint["rule"] for hint in migrate(tmp_path, "--write")["hints"]] == ["partial_gradient", "own_join"]
