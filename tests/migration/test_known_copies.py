"""Which functions count as known copies, and what becomes of the others."""

import ast
import csv
import re

import pytest
from support.migrating import SAMPLES, know, migrate, sample, write

from rankwise.cli import main
from rankwise.migration import drop_ins, known_copies

INIT = "init_distributed_mode"
MUTE = "    setup_for_distributed(args.rank == 0)"
# The family, the text to replace, and its replacement.
RESTYLED = [
    ("detr", "room", "slots"),
    ("base", "dist.", "torch.distributed."),
    ("detr", "import torch.distributed as td", "from torch import distributed as td"),
    ("detr", '"""It has a docstring."""', "# It has a comment."),
    ("detr", "def all_gather(data):", "def all_gather(\n    data: object,\n) -> list:"),
    ("detr", "class MetricLogger:", "class MetricLogger(object):"),
    ("detr", "    plain = builtins.print", "    import builtins as b\n    plain: object = b.print"),
    ("detr", 'print("One process.")', 'print(f"{args.name} runs alone", flush=True)'),
    ("detr", '"', "'"),
]
# The same, and the definitions that must then stay.
CHANGED = [
    ("detr", "return not get_rank()", "return get_rank() == 1", "is_main_process"),
    ("detr", "    return 0\n", "    return False\n", "is_main_process save_on_master get_rank"),
    ("detr", "def save_on_master", "@torch.no_grad()\ndef save_on_master", "save_on_master"),
    ("detr", "def save_on_master", "save_on_master = 1\ndef save_on_master", "save_on_master"),
    ("detr", "    torch.save(*args, **kwargs)", "    torch.save(*args, **kwargs)\n    print(1)", "save_on_master"),
    ("detr", "return room", "return data", "all_gather"),
    ("detr", "zip(keys, stacked)", "zip(stacked, keys)", "reduce_dict"),
    ("detr", "average=True", "average=False", "reduce_dict"),
    ("detr", "window_size=20", "window_size=100", "SmoothedValue MetricLogger"),
    ("detr", "import time", "import mytime as time", "MetricLogger"),
    ("detr", "SEED = 3", "def sorted(keys): return keys", "reduce_dict"),
    ("detr", " or is_master", " and is_master", f"setup_for_distributed {INIT}"),
    ("detr", 'print("One process.")', "print(set_up_logging())", INIT),
    ("detr", 'print("One process.")', 'print("One process.", file=args.log)', INIT),
    ("detr", MUTE, f"{MUTE}\n    from torch_npu.contrib import transfer_to_npu", INIT),
    ("comm", "pickle.dumps(data)", "pickle.dumps(data.cpu())", "all_gather shared_random_seed"),
    ("comm", "_LOCAL_PROCESS_GROUP = None", "_LOCAL_PROCESS_GROUP = dist.new_group()", "get_local_rank"),
    ("edm", "return False", "return 1" + " + 1" * 900, "should_stop"),
    ("edm", "return False", "return 0x" + "f" * 9000, "should_stop"),
]


def test_each_row_is_well_formed():
    with known_copies.TABLE.open() as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        assert re.fullmatch(r"[0-9a-f]{16} [\w.-]+/[\w.-]+@\w+:.+\.py", f"{row['hash']} {row['seen']}"), row
        assert set(row["notes"].split()) <= {*known_copies.DIFFERENCES, *known_copies.REASONS}
        for family in row["families"].split():
            assert row["name"] in drop_ins.names_of(f"rankwise.compat.{family}".removesuffix(".base")), row
    assert {note for row in rows for note in row["notes"].split()} == {*known_copies.DIFFERENCES, *known_copies.REASONS}


def test_the_hashes_in_the_real_table_hold_in_this_python(tmp_path):
    text = """
        import torch as th, torch.distributed

        def get_rank():
            return th.distributed.get_rank()

        def dev():
            if th.cuda.is_available():
                return th.device(f"cuda")
            return th.device("cpu")
    """
    files = {"a.py": text.replace("def dev", "def other"), "b.py": text.replace("def get_rank", "def sync_params")}
    assert migrate(write(tmp_path, files))["going"] == {"get_rank", "dev"}


def test_a_hash_is_the_same_in_every_python(tmp_path):
    text = (
        "class SmoothedValue:\n    def f(self, *a, b=1.5):\n        return f'{self!r:>{b}} {b:.4f}', a[1:], lambda: -b"
    )
    assert (
        "e78834dcbfc57d41"
        in migrate(write(tmp_path, {"a.py": f"import torch.distributed\n{text}"}))["staying"]["SmoothedValue"]
    )


@pytest.mark.parametrize("family", sorted(file.stem for file in SAMPLES.glob("*.py")))
def test_a_file_of_known_copies_is_swapped_whole(tmp_path, family):
    found = migrate(write(tmp_path, {"utils.py": sample(family)}), "--write")
    module = f"rankwise.compat.{family}".removesuffix(".base")
    defined = {getattr(node, "name", None) for node in ast.parse(sample(family)).body}
    assert (found["staying"], found["code"], found["files"][0]["module"]) == ({}, 0, module)
    assert found["going"] == defined & drop_ins.all_names()
    again = migrate(tmp_path, "--write")
    assert (again["code"], again["diff"], again["written"]) == (0, "", False)


@pytest.mark.parametrize(("family", "old", "new"), RESTYLED, ids=[each[2][:40] for each in RESTYLED])
def test_style_does_not_matter(tmp_path, family, old, new):
    assert old in sample(family)
    assert migrate(write(tmp_path, {"utils.py": sample(family).replace(old, new)}))["code"] == 0


@pytest.mark.parametrize(("family", "old", "new", "names"), CHANGED, ids=[each[2][:40] for each in CHANGED])
def test_what_was_changed_stays_with_all_that_uses_it(tmp_path, family, old, new, names):
    found = migrate(write(tmp_path, {"utils.py": sample(family, old, new)}))
    assert (found["code"], {*found["staying"]}) == (1, {*names.split()})


def test_a_helper_is_followed_into_another_file(tmp_path):
    own = sample("comm").partition("def get_local_rank")[2].partition("\n\n\n")[2].partition("def _as_bytes")[0]
    user = f"from . import get_world_size\nimport torch.distributed as dist\n{own}"
    files = {"lib/__init__.py": "from lib.comm import get_world_size", "lib/comm.py": sample("comm"), "lib/a.py": user}
    assert migrate(write(tmp_path, files))["code"] == 0
    write(tmp_path, {"lib/comm.py": "def get_world_size():\n    return 1\n"})
    assert migrate(tmp_path)["staying"] == {"synchronize": "it uses the repo's own get_world_size, which stays"}
    write(tmp_path, {"lib/comm.py": "import torch.distributed\ndef get_world_size():\n    return 1\n"})
    assert migrate(tmp_path, "--swap", "get_world_size")["code"] == 0


def test_a_row_made_from_the_reported_hash_is_used(tmp_path, table):
    write(tmp_path, {"utils.py": sample("edm", "return False", "return bool(0)")})
    (found,) = re.findall(r"its hash is (\w+)", migrate(tmp_path)["staying"]["should_stop"])
    table.write_text(f"{table.read_text()}should_stop,{found},edm,,,a/b@c:utils.py\n")
    assert migrate(tmp_path)["code"] == 0


def test_a_copy_that_knows_no_slurm_is_swapped_only_on_the_owners_word(tmp_path):
    write(tmp_path, {"utils.py": know(sample("detr"), "detr", init_distributed_mode="sweep,")})
    assert "would merge them into one job" in migrate(tmp_path)["staying"][INIT]
    assert migrate(tmp_path, "--swap", INIT)["code"] == 0


def test_swap_takes_an_unknown_copy_and_what_only_waited_for_it(tmp_path, capfd):
    write(tmp_path, {"utils.py": sample("detr", "window_size=20", "window_size=100")})
    assert main(["migrate", str(tmp_path), "--write", "--swap", "SmoothValue"]) == 2
    assert "has 'SmoothValue', so nothing was changed" in capfd.readouterr().err
    assert "rankwise" not in (tmp_path / "utils.py").read_text()
    for written in (True, False):
        found = migrate(tmp_path, "--write", "--swap", "SmoothedValue")
        assert (found["code"], found["written"]) == (0, written)


def test_the_parameters_of_an_unknown_copy_choose_its_family(tmp_path):
    for parameter, module in (("x", "rankwise.compat"), ("data", "rankwise.compat.detr")):
        write(tmp_path, {"utils.py": f"import torch.distributed\ndef all_gather({parameter}): ..."})
        assert migrate(tmp_path)["files"][0]["module"] == module


def test_what_a_user_has_mended_goes_on_the_next_run(tmp_path):
    write(tmp_path, {"utils.py": sample("detr", MUTE, f"{MUTE}\n    torch.manual_seed(0)")})
    assert [*migrate(tmp_path, "--write")["staying"]] == [INIT]
    assert migrate(tmp_path)["diff"] == ""
    write(tmp_path, {"utils.py": (tmp_path / "utils.py").read_text().replace("    torch.manual_seed(0)\n", "")})
    assert migrate(tmp_path)["going"] == {INIT}


def test_what_was_swapped_by_hand_and_a_copy_of_rankwise_are_left_alone(tmp_path):
    by_hand = f"from rankwise.compat import detr\ndef {INIT}(args):\n    detr.{INIT}(args)\n    args.seed += 1"
    found = migrate(write(tmp_path, {"utils.py": by_hand, "third_party/rankwise/compat/detr.py": sample("detr")}))
    assert (found["code"], found["diff"]) == (0, "")
