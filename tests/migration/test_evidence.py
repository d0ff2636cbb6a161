"""Which functions count as doing the same as ours."""

import ast

import pytest
from support.migrating import SAMPLES, migrate, sample, write

from rankwise.migration import catalog
from rankwise.migration.tracing import paths

FAMILIES = sorted(file.stem for file in SAMPLES.glob("*.py"))
INIT = "init_distributed_mode"
MUTE = "    setup_for_distributed(args.rank == 0)"
# The family, the text to replace, its replacement, and the definition that must then stay.
EDITS = [
    ("detr", "return not get_rank()", "return get_rank() == 1", "is_main_process"),
    ("detr", "return not get_rank()", "return get_rank() % 8 == 0", "is_main_process"),
    ("detr", "    return 0\n", "    return -1\n", "get_rank"),
    ("detr", "    return 0\n", '    return int(os.environ.get("RANK", 0))\n', "get_rank"),
    ("detr", "def get_rank()", "@functools.lru_cache\ndef get_rank()", "get_rank"),
    ("detr", "def get_rank()", "def get_rank(group=None)", "get_rank"),
    ("detr", "def get_rank()", "get_rank = 1\ndef get_rank()", "get_rank"),
    ("detr", "if get_rank() > 0:", "if get_rank() > 1:", "save_on_master"),
    ("detr", "    torch.save(*args, **kwargs)", "    torch.save(*args, **kwargs)\n    upload()", "save_on_master"),
    ("detr", "    torch.save(*args, **kwargs)", "    torch.save(*args, **kwargs)\n    print(1)", "save_on_master"),
    ("detr", "    if get_rank() > 0:", "    td.barrier()\n    if get_rank() > 0:", "save_on_master"),
    ("detr", "return room", "return room[::-1]", "all_gather"),
    ("detr", "return room", "return sum(room, [])", "all_gather"),
    ("detr", "return room", "room.reverse()\n    return room", "all_gather"),
    ("detr", "return room", "return [each for each in room if each]", "all_gather"),
    ("detr", "return [data]", "return data", "all_gather"),
    ("detr", "ReduceOp.SUM", "ReduceOp.MAX", "reduce_dict"),
    ("detr", "stacked / size", "stacked / (size - 1)", "reduce_dict"),
    ("detr", "stacked / size", "stacked / size / size", "reduce_dict"),
    ("detr", "stacked / size", "(stacked / size).cpu()", "reduce_dict"),
    ("detr", "stacked / size", "stacked.half() / size", "reduce_dict"),
    ("detr", "    if average:", "    if not average:", "reduce_dict"),
    ("detr", "    if average:", "    for each in stacked:\n        each *= 2\n    if average:", "reduce_dict"),
    ("detr", "    if average:", "    assert stacked.isfinite().all()\n    if average:", "reduce_dict"),
    ("detr", "average=True", "average=False", "reduce_dict"),
    ("detr", "@torch.no_grad()\n", "", "reduce_dict"),
    ("detr", "zip(keys, stacked)", "zip(input_dict, stacked)", "reduce_dict"),
    ("detr", "    td.all_reduce(stacked, op=td.ReduceOp.SUM)\n", "", "reduce_dict"),
    ("detr", "total.item() / get_world_size()", "total / get_world_size()", "all_reduce_mean"),
    ("detr", "torch.tensor([x])", "torch.tensor([x], dtype=torch.long)", "all_reduce_mean"),
    ("detr", "td.all_reduce(total)", "td.all_reduce(total, group=GROUP)", "all_reduce_mean"),
    ("detr", "value * n", "value", "SmoothedValue"),
    ("detr", "window_size=20", "window_size=100", "SmoothedValue"),
    ("detr", "window_size=20", "window_size=100", "MetricLogger"),
    ("detr", "self.total / self.count", "self.total / (self.count + 1e-6)", "SmoothedValue"),
    ("detr", "    @property\n", "", "SmoothedValue"),
    ("detr", "    @property\n", "    def reset(self):\n        pass\n\n    @property\n", "SmoothedValue"),
    ("detr", "class MetricLogger:", "class MetricLogger(Base):", "MetricLogger"),
    ("detr", "yield batch", "yield step, batch", "MetricLogger"),
    ("detr", "yield batch", "yield batch\n            if step == 9:\n                break", "MetricLogger"),
    ("detr", "yield batch", "if step:\n                yield batch", "MetricLogger"),
    ("detr", "print(header,", "logger.info(header,", "MetricLogger"),
    ("detr", "print(header,", "print(wandb.log(self.meters), header,", "MetricLogger"),
    ("detr", " or is_master", " and is_master", "setup_for_distributed"),
    ("detr", "plain(*values, **options)", "plain(*values, flush=True, **options)", "setup_for_distributed"),
    ("detr", "plain(*values, **options)", "plain(get_rank(), *values, **options)", INIT),
    ("detr", MUTE, "    setup_for_distributed(args.gpu == 0)", INIT),
    ("detr", MUTE, f"{MUTE}\n    torch.manual_seed(args.rank)", INIT),
    ("detr", MUTE, f"{MUTE}\n    args.lr *= args.world_size", INIT),
    ("detr", MUTE, f"{MUTE}\n    os.environ['NCCL_DEBUG'] = 'INFO'", INIT),
    ("detr", MUTE, f"{MUTE}\n    torch.backends.cudnn.benchmark = True", INIT),
    ("detr", MUTE, f"{MUTE}\n    assert args.batch_size % args.world_size == 0", INIT),
    ("detr", MUTE, f"{MUTE}\n    return args", INIT),
    ("detr", MUTE, f"{MUTE}\n    if 'SLURM_PROCID' in os.environ:\n        handle_signals()", INIT),
    ("detr", '"RANK" in os.environ', '"RANK" in os.environ and not args.debug', INIT),
    ("detr", 'os.getenv("LOCAL_RANK", "0")', 'os.getenv("RANK", "0")', INIT),
    ("detr", "set_device(args.gpu)", "set_device(args.gpu + args.first_gpu)", INIT),
    ("detr", "rank=args.rank,", "rank=args.gpu,", INIT),
    ("detr", "rank=args.rank,", "rank=args.rank, init_method='tcp://node1:1',", INIT),
    ("detr", "rank=args.rank,", "rank=args.rank, timeout=args.timeout,", INIT),
    ("detr", "rank=args.rank,", "rank=args.rank, pg_options=options,", INIT),
    ("detr", '"nccl" if torch.cuda.is_available() else "gloo"', '"gloo"', INIT),
    (
        "detr",
        "        self.deque.append",
        "        if value > 9:\n            if get_rank():\n                sys.exit(1)\n        self.deque.append",
        "SmoothedValue",
    ),
    ("detr", "yield batch", "yield batch\n            assert time.time() - began < 3600", "MetricLogger"),
    (
        "detr",
        "yield batch",
        "yield batch\n            if os.getenv('DEBUG'):\n                raise SystemExit",
        "MetricLogger",
    ),
    ("detr", "yield batch", "with torch.no_grad():\n                yield batch", "MetricLogger"),
    (
        "detr",
        "    torch.save(*args, **kwargs)",
        "    global UP\n    UP.join()\n    torch.save(*args, **kwargs)",
        "save_on_master",
    ),
    ("detr", "torch.tensor([x])", "torch.tensor([x]).to(td.DTYPE)", "all_reduce_mean"),
    ("detr", MUTE, f"{MUTE}\n    args.device = torch.device('cuda:3')", INIT),
    ("comm", "dist.barrier()", "dist.barrier(_LOCAL_PROCESS_GROUP)", "synchronize"),
    ("comm", "dist.barrier()", "[each.wait() for each in np.pending]\n        dist.barrier()", "synchronize"),
    (
        "comm",
        "    dist.all_reduce(total)",
        "    if dist.is_initialized():\n        dist.all_reduce(total)",
        "reduce_sum",
    ),
    ("mmcv", "    @functools.wraps(func)", "    @torch.no_grad()\n    @functools.wraps(func)", "master_only"),
    ("timm", "continue", "break", "distribute_bn"),
    ("detr", "    total = torch.tensor([x])", "    total = torch.tensor([x if x == x else 0.0])", "all_reduce_mean"),
    ("detr", "print(header,", "print(header, file=sys.stderr) or print(", "MetricLogger"),
    ("dino", 'os.environ.get("RANK", 0)', 'os.environ.get("RANK", os.environ.get("SGE_TASK_ID", 0))', INIT),
    ("dino", '"29500"', "str(args.port)", INIT),
    ("guided_diffusion", '"29511"', '"29511"\n        os.environ["CUDA_VISIBLE_DEVICES"] = "3"', "setup_dist"),
    ("base", "slots[get_rank()] = x", "slots[get_rank()] = x.detach()", "all_gather"),
    ("base", "torch.stack(slots)", "torch.cat(slots)", "all_gather"),
    ("base", "torch.stack(slots)", "torch.stack(slots, dim=1)", "all_gather"),
    ("comm", "dist.barrier()", "dist.barrier()\n        torch.cuda.synchronize()", "synchronize"),
    ("comm", "else []", "else None", "gather"),
    ("comm", "2**31))[0]", "2**31))[1]", "shared_random_seed"),
    ("comm", "2**31", "2**16", "shared_random_seed"),
    ("comm", "total = tensor.clone()", "total = tensor", "reduce_sum"),
    ("comm", "loss.detach().clone()", "loss.detach()", "reduce_loss_dict"),
    ("comm", "dist.reduce(total, dst=0)", "dist.reduce(total, dst=1)", "reduce_loss_dict"),
    ("comm", "    return means", "        break\n    return means", "reduce_loss_dict"),
    ("comm", "pickle.dumps(data)", "pickle.dumps(data.cpu())", "all_gather"),
    ("mmcv", '"spawn"', '"fork"', "init_dist"),
    ("mmcv", '("slurm", "pytorch")', '("slurm", "pytorch", "mpi")', "init_dist"),
    ("mmcv", "(0, 1)", "(1, 0)", "get_dist_info"),
    ("mmcv", "            return None", "            dist.barrier()\n            return None", "master_only"),
    ("mmcv", "    @functools.wraps(func)", "    get_dist_info()\n\n    @functools.wraps(func)", "master_only"),
    ("open_clip", "return torch.device(args.device)", "return args.device", "init_distributed_device"),
    ("open_clip", "args.world_size > 1", "args.world_size > 0", "init_distributed_device"),
    ("open_clip", "src=src", "src=0", "broadcast_object"),
    ("open_clip", "if local else", "if not local else", "is_master"),
    ("timm", "total / n", "total", "reduce_tensor"),
    ("timm", ', "running_var")', ",)", "distribute_bn"),
    ("timm", "src=0", "src=1", "distribute_bn"),
    ("guided_diffusion", "(path, **kwargs)\n", "(path, **kwargs)['model']\n", "load_state_dict"),
    ("guided_diffusion", "dist.broadcast(param.data, 0)", "dist.all_reduce(param.data)", "sync_params"),
    ("edm", '"env://")', '"env://")\n    training_stats.init_multiprocessing(get_rank())', "init"),
    ("edm", "return False", "return os.path.exists('STOP')", "should_stop"),
    ("edm", "print(*args, **kwargs)", "print(*args)", "print0"),
]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_in_a_familys_manner_is_swapped_whole(tmp_path, family):
    found = migrate(write(tmp_path, {"utils.py": sample(family)}), "--write")
    module = f"rankwise.compat.{family}".removesuffix(".base")
    defined = {getattr(node, "name", None) for node in ast.parse(sample(family)).body}
    assert (found["staying"], found["code"], found["files"][0]["module"]) == ({}, 0, module)
    assert found["going"] == defined & catalog.ALL_NAMES
    again = migrate(tmp_path, "--write")
    assert (again["code"], again["diff"], again["written"]) == (0, "", False)


@pytest.mark.parametrize(("family", "old", "new", "name"), EDITS, ids=[f"{each[3]}: {each[2][-40:]}" for each in EDITS])
def test_a_function_that_was_changed_stays(tmp_path, family, old, new, name):
    found = migrate(write(tmp_path, {"utils.py": "import functools, sys\n" + sample(family, old, new)}))
    assert name in found["staying"]
    assert found["code"] == 1


def test_the_reason_gives_the_line_and_the_case(tmp_path):
    text = sample("detr", "    return 0\n", "    return -1\n")
    line = text.splitlines().index("    return -1") + 1
    reason = migrate(write(tmp_path, {"utils.py": text}))["staying"]["get_rank"]
    assert reason == f"line {line} may not return what the drop-in returns (before a group exists)"


@pytest.mark.parametrize(("timeout", "goes"), [("minutes=30", True), ("seconds=60 * 31", False), ("days=365", False)])
def test_a_longer_timeout_than_ours_keeps_the_copy(tmp_path, timeout, goes):
    text = "from datetime import timedelta\n" + sample("detr", "rank=args.rank,", f"timeout=timedelta({timeout}),")
    found = migrate(write(tmp_path, {"utils.py": text}))
    assert (INIT in found["going"], "RANKWISE_TIMEOUT" in found["staying"].get(INIT, "")) == (goes, not goes)


def test_a_name_that_means_something_else_stays(tmp_path):
    others = """
        import torch
        import torch.distributed as dist

        def get_rank():
            return dist.get_rank() if dist.is_initialized() else 0

        def all_gather(tensors):
            joined = []
            for each in tensors:
                slots = [torch.empty_like(each) for _ in range(dist.get_world_size())]
                dist.all_gather(slots, each)
                joined.append(torch.cat(slots))
            return joined

        def save_on_master(state, is_best, folder):
            if get_rank() == 0:
                torch.save(state, f"{folder}/last.pt")

        def get_world_size():
            import os
            return int(os.environ.get("WORLD_SIZE", 1))
    """
    found = migrate(write(tmp_path, {"utils.py": others}))
    assert (found["going"], [*found["staying"]]) == ({"get_rank"}, ["all_gather", "save_on_master", "get_world_size"])


def test_a_query_is_followed_into_another_file(tmp_path):
    user = "from . import get_world_size\ndef reduce_sum(tensor):\n    return tensor\n"
    user += (
        "import torch.distributed as dist\ndef synchronize():\n    if get_world_size() > 1:\n        dist.barrier()\n"
    )
    files = {"lib/__init__.py": "from lib.comm import get_world_size", "lib/comm.py": sample("base"), "lib/a.py": user}
    assert "synchronize" in migrate(write(tmp_path, files))["going"]
    write(tmp_path, {"lib/comm.py": "def get_world_size():\n    return 1\n"})
    assert "synchronize" in migrate(tmp_path)["staying"]


def test_what_a_user_has_mended_goes_on_the_next_run(tmp_path):
    write(tmp_path, {"utils.py": sample("detr", MUTE, f"{MUTE}\n    torch.manual_seed(0)")})
    assert [*migrate(tmp_path, "--write")["staying"]] == [INIT]
    assert migrate(tmp_path)["diff"] == ""
    write(tmp_path, {"utils.py": (tmp_path / "utils.py").read_text().replace("    torch.manual_seed(0)\n", "")})
    assert migrate(tmp_path)["going"] == {INIT}


@pytest.mark.parametrize(
    "body",
    [
        "x = (dist, dist)\n" + "    x = (x, x)\n" * 60,
        "x = 'ab'\n" + "    x = x + x\n" * 60,
        "x = [0, 0]\n" + "    x.append((*x, *x))\n" * 60,
        "x = 2**2**2**2**99 * 0x" + "f" * 9000 + "\n",
        "pass\n" + "".join(f"    if flags.f{n}: pass\n" for n in range(60)),
        "pass\n" + "".join(f"{'    ' * n}for i{n} in range(30):\n" for n in range(1, 12)) + "    " * 12 + "pass\n",
        "x = 1" + " + 1" * 900 + "\n",
    ],
    ids=["tuples", "text", "changes", "numbers", "branches", "loops", "depth"],
)
def test_a_function_that_is_too_much_to_follow_stays(tmp_path, monkeypatch, body):
    monkeypatch.setattr(paths, "_MOST_STEPS", 10_000)  # The real limit takes seconds to reach.
    text = f"import torch.distributed as dist\ndef should_stop():\n    {body}    return False\ndef print0(): pass"
    assert migrate(write(tmp_path, {"utils.py": text}))["staying"]["should_stop"].endswith(" to follow")


def test_what_was_swapped_by_hand_and_a_copy_of_rankwise_are_left_alone(tmp_path):
    by_hand = f"from rankwise.compat import detr\ndef {INIT}(args):\n    detr.{INIT}(args)\n    args.seed += 1"
    found = migrate(write(tmp_path, {"utils.py": by_hand, "third_party/rankwise/compat/detr.py": sample("detr")}))
    assert (found["code"], found["diff"]) == (0, "")
