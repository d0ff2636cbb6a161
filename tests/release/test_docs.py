"""Every Python block of the manual runs, on two ranks unless the line before it says `alone` or `pytest`."""

import re
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- (\w+) -->\n+)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
SNIPPETS = [
    pytest.param(*match.groups(), id=f"{page.stem}-{number}")
    for page in PAGES
    for number, match in enumerate(BLOCK.finditer(page.read_text()), 1)
]


@pytest.mark.parametrize(("how", "source"), SNIPPETS)
def test_snippet(how, source, jobs):
    if how == "pytest":
        processes = [jobs.command([sys.executable, "-m", "pytest", jobs.script(source, "test_snippet.py")]).wait(120)]
    elif how == "alone":
        processes = [jobs.start(source).wait(120)]
    else:
        assert how is None
        processes = jobs.run_ranks(source, 2)
    for process in processes:
        assert process.returncode == 0, process


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
