"""What `rankwise migrate` reads, prints and writes."""

import os
import re
import subprocess
import sys

import pytest
from support.migrating import migrate, sample, write

from rankwise.cli import main
from rankwise.migration import drop_ins, editing, repo
from rankwise.migration.hints import ADVICE

BEFORE = '''\
def get_rank():  # It goes with this comment.
\treturn dist.get_rank() if dist.is_initialized() else 0
# Ünïcode stays, as does this page break.
\f
import torch.distributed as dist

def own( a ,b ):   return "get_rank"


def get_world_size():
\t"""One."""
\treturn dist.get_world_size() if dist.is_initialized() else 1

LAST = 1'''
AFTER = """\
from rankwise.compat import get_rank, get_world_size
# Ünïcode stays, as does this page break.
\f
import torch.distributed as dist

def own( a ,b ):   return "get_rank"

LAST = 1"""


@pytest.mark.parametrize("name", ["utils.py", 'a b/"é\t\x1b[2J.py'], ids=["plain", "odd name"])
@pytest.mark.parametrize(
    ("start", "end"),
    [("", "\n"), ("", "\r\n"), ("\ufeff", "\r\n"), ("# coding: latin-1\n", "\n")],
    ids=["LF", "CRLF", "BOM", "latin-1"],
)
def test_the_diff_and_write_change_the_same_bytes_and_no_others(tmp_path, capfdbinary, name, start, end):
    before, after = (
        (start + text.replace("\n", end)).encode("latin-1" if "latin" in start else "utf-8") for text in (BEFORE, AFTER)
    )
    patched, written = (write(tmp_path / folder, {name: before}) for folder in "ab")
    (written / name).chmod(0o750)
    assert main(["migrate", str(patched)]) == 0
    output = capfdbinary.readouterr().out
    assert ((patched / name).read_bytes(), b"\x1b" in output) == (before, False)
    subprocess.run(["git", "apply"], input=output, cwd=patched, check=True)
    assert main(["migrate", str(written), "--write"]) == 0
    assert (patched / name).read_bytes() == (written / name).read_bytes() == after
    assert ((written / name).stat().st_mode & 0o777, len(os.listdir((written / name).parent))) == (0o750, 1)


def test_the_report(tmp_path, capfd):
    text = sample("comm", "total = tensor.clone()", "total = upload(tensor)  # \x1b[2J")
    line = text.splitlines().index("def reduce_sum(tensor):") + 1
    assert main(["migrate", str(write(tmp_path, {"comm.py": text, "old.py": "print 1"}))]) == 1
    assert re.sub("[0-9a-f]{16}", "HASH", capfd.readouterr().out).partition("\ncomm.py: ")[2].splitlines() == [
        "rankwise.compat.comm replaces 8 of 9.",
        "  reduce_loss_dict: The drop-in gives the result on every rank, and not on rank 0 alone.",
        "  reduce_loss_dict: The drop-in sorts the keys.",
        f"  comm.py:{line}: reduce_sum stays:",
        "    - it is not a known copy (its hash is HASH).",
        "      | def reduce_sum(tensor):",
        r"      |     total = upload(tensor)  # \x1b[2J",
        "      |     dist.all_reduce(total)",
        "      |     return total",
        f"    The drop-in is {drop_ins.describe('rankwise.compat.comm', 'reduce_sum')}",
        "    If that is what you want, add --swap reduce_sum.",
        "  Nothing uses these any more, so you can delete them: _as_bytes.",
        "",
        f"The drop-ins do not fix this. {ADVICE['own_join']}",
        "  comm.py:1",
        "",
        "Read 1 Python file(s).",
        "Skipped 1 (syntax error): old.py",
        "Some definitions stay, for you to look at. The rest is safe to swap. "
        "It makes rankwise a dependency of the repo. Add --write to apply it.",
    ]


def test_no_pasted_file(tmp_path, capfd):
    write(
        tmp_path,
        {
            "a.py": "import torch.distributed\ndef init(): pass\ndef gather(x): return x",
            "b.py": "def get_rank(card): pass",
        },
    )
    assert (migrate(tmp_path)["code"], migrate(tmp_path)["status"]) == (2, "not_found")
    assert main(["migrate", str(tmp_path / "typo")]) == 2
    assert "There is no folder or file" in capfd.readouterr().err


def test_what_is_skipped_is_counted_and_left_alone(tmp_path):
    pasted = sample("edm")
    outside = write(tmp_path / "outside", {"utils.py": pasted})
    files = {"utils.py": pasted, "env/pyvenv.cfg": "", "env/a.py": pasted, "lib/site-packages/a.py": pasted}
    files |= {"latin.py": b"\n\n# \xe9", "wide.py": "pass".encode("utf-16"), "null.py": b"\0"}
    root = write(tmp_path / "repo", files | {"broken.py": "(", "large.py": "#" * (repo.LARGEST_FILE + 1)})
    for name, target in {"out": outside, "out.py": outside / "utils.py", "in.py": "utils.py", "loop": "."}.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe.py")
    found = migrate(root, "--write")
    assert ([file["file"] for file in found["files"]], found["read"]) == (["utils.py"], 1)
    assert found["skipped"] == {
        "syntax error": 3,
        "unreadable": 1,
        "larger than 1 MB": 1,
        "not UTF-8": 1,
    } | dict.fromkeys(["link out of the repo", "virtual environment"], 2)
    assert ((outside / "utils.py").read_text(), (root / "in.py").is_symlink()) == (pasted, True)


def test_one_file_is_changed_alone_but_all_its_callers_count(tmp_path):
    files = {"lib/utils.py": sample("base"), "lib/other.py": sample("edm"), ".git/HEAD": ""}
    write(tmp_path, files | {"train.py": "from lib import utils\nutils.all_gather(a, b)"})
    found = migrate(tmp_path / "lib/utils.py", "--write")
    assert ([*found["staying"]], (tmp_path / "lib/other.py").read_text()) == (["all_gather"], sample("edm"))


def test_if_one_file_cannot_be_written_none_is(tmp_path, monkeypatch, capfd):
    def edit_meanwhile(swap, real=editing.unified_diff):
        write(tmp_path, {"b.py": "edited"})
        return real(swap)

    write(tmp_path, {"a.py": sample("edm"), "b.py": sample("edm")})
    monkeypatch.setattr(editing, "unified_diff", edit_meanwhile)
    assert main(["migrate", str(tmp_path), "--write"]) == 1
    assert "'b.py' has changed meanwhile" in capfd.readouterr().err
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"a.py": sample("edm"), "b.py": "edited"}


def test_only_the_files_that_matter_get_a_syntax_tree(tmp_path, monkeypatch):
    others = {f"m{n}.py": "def f(data, x, device, rank):\n    return data(x=device).gpu" for n in range(50)}
    parsed, real = [], repo.Source
    monkeypatch.setattr(repo, "Source", lambda path, content: parsed.append(path) or real(path, content))
    assert migrate(write(tmp_path, {**others, "utils.py": sample("detr")}))["read"] == 51
    assert parsed == ["utils.py"]


def test_it_runs_nothing_of_the_repo_and_loads_no_torch(jobs):
    trap = "open('ran', 'w')\n"
    write(jobs.folder, {"repo/utils.py": trap + sample("detr", "    return 0\n", f"    {trap}    return 0\n")})
    source = "import sys, rankwise.cli as c; c.main(['migrate', 'repo', '--swap', 'get_rank']); "
    source += "print({'torch', 'numpy'} & {*sys.modules})"
    assert jobs.command([sys.executable, "-c", source]).wait().stdout.endswith("apply it.\nset()\n")
    assert not list(jobs.folder.rglob("ran"))


TRAIN = """
    import types, torch, utils

    args = types.SimpleNamespace()
    utils.init_distributed_mode(args)
    torch.manual_seed(utils.SEED)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
    optimizer, log = torch.optim.SGD(model.parameters(), 0.1), utils.MetricLogger()
    for batch in log.log_every(torch.rand(2, 5, 4, 3)[utils.get_rank()], 9):
        loss = model(batch).square().mean()
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        log.update(loss=loss)
        print("loss", utils.reduce_dict({"loss": loss})["loss"].item(), utils.all_gather(loss.item()))
    log.synchronize_between_processes()
    print("loss", log.meters["loss"].global_avg)
    print("module", utils.reduce_dict.__module__)
    torch.distributed.barrier()
"""


def test_a_repo_trains_with_the_same_losses_afterwards(jobs):
    def train():
        first, second = jobs.run_ranks(TRAIN, 2)
        assert (first.returncode, second.returncode, "loss" in second.stdout) == (0, 0, False), (first, second)
        return [line for line in first.stdout.splitlines() if line.startswith(("loss", "module"))]

    write(jobs.folder, {"utils.py": sample("detr")})
    *before, old = train()
    assert migrate(jobs.folder, "--write")["code"] == 0
    *after, new = train()
    assert (after, len(after), old, new) == (before, 6, "module utils", "module rankwise.compat._collectives")
