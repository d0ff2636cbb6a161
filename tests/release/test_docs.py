"""Every Python block of the manual runs: on two ranks, unless a comment before it says `alone`, `pytest` or `login`."""

import re
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
ON_CPUS = {"RANKWISE_DEVICE": "cpu"}  # The cluster hands out GPUs that do not exist.
TUTORIAL = ROOT / "docs/tutorial.md"


def blocks(page, language):
    """Each with the comment before it, or an empty one."""
    return re.findall(rf"^(?:<!-- (\S+) -->\n+)?```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


SNIPPETS = [
    pytest.param(page, how, source, id=f"{page.stem}-{number}", marks=[pytest.mark.cluster] * (how == "login"))
    for page in PAGES
    for number, (how, source) in enumerate(blocks(page, "python"), 1)
]


@pytest.mark.parametrize(("page", "how", "source"), SNIPPETS)
def test_snippet(page, how, source, jobs, request):
    if "import fully_shard" in source and torch.__version__ < "2.8":
        pytest.skip("FSDP2 does not run on the CPU")
    if "import hydra" in source and sys.version_info >= (3, 14) and version("hydra-core").startswith("1.3."):
        pytest.skip("Hydra 1.3 does not start on Python 3.14")
    for name, text in blocks(page, "yaml"):
        if name:
            jobs.script(text, name)
    if how == "pytest":
        processes = [jobs.command([sys.executable, "-m", "pytest", jobs.script(source, "test_snippet.py")]).wait(120)]
    elif how == "alone":
        processes = [jobs.start(source).wait(120)]
    elif how == "login":
        processes = [request.getfixturevalue("cluster").run(f"python {jobs.script(source)}", env=ON_CPUS)]
    else:
        assert not how
        processes = jobs.run_ranks(
            source, 2, env={"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}, timeout=180
        )
    for process in processes:
        assert process.returncode == 0, process


def patched(source, diff):
    for hunk in diff.split("@@\n"):
        lines = [line or " " for line in hunk.splitlines()]
        old, new = ("".join(f"{line[1:]}\n" for line in lines if line[0] in marks) for marks in (" -", " +"))
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def test_the_tutorials_steps_run_and_lead_to_its_finished_script(jobs):
    (_, source), (_, finished) = blocks(TUTORIAL, "python")
    outputs = []
    for _, diff in blocks(TUTORIAL, "diff"):
        source = patched(source, diff)
        ranks = jobs.run_ranks(source, 2, timeout=180)
        assert [(rank.returncode, rank.stderr) for rank in ranks] == [(0, "")] * 2, ranks
        outputs.append(ranks[0].stdout)
    assert source == finished
    assert all(float(output.split()[-1]) > 0.9 for output in outputs[:-1])
    assert re.search(r"epoch 20: accuracy 0.9.*\nthe best step is [1-9]", outputs[-1])
    assert jobs.run_ranks(source, 2)[0].stdout == outputs[-1].splitlines(keepends=True)[-1]


def test_the_tutorials_batch_script(cluster, jobs):
    jobs.script(blocks(TUTORIAL, "python")[-1][1])
    job = cluster.sbatch(dict(blocks(TUTORIAL, "sh"))["sbatch"], env=ON_CPUS)
    assert (job.returncode, job.stdout.count("epoch 20: ")) == (0, 1), job


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
