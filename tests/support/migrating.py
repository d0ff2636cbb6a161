"""Small repos for `rankwise migrate`, and what it says of them."""

import contextlib
import io
import json
import textwrap
from pathlib import Path

from rankwise.cli import main

SAMPLES = Path(__file__).parents[1] / "migration/samples"


def sample(family, old=None, new=None):
    """A file in a family's manner, with one edit."""
    text = (SAMPLES / f"{family}.py").read_text()
    if old is None:
        return text
    assert text.count(old) == 1, old
    return text.replace(old, new)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
    return folder


def migrate(path, *options):
    """The JSON, with the exit code as "code", and by name what is "going" and the reasons for what is "staying"."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        code = main(["migrate", str(path), "--json", *options])
    facts = json.loads(output.getvalue())
    going = {each["name"] for file in facts["files"] for each in file["replaced"]}
    staying = {each["name"]: each["reason"] for file in facts["files"] for each in file["kept"]}
    return {**facts, "code": code, "going": going, "staying": staying}
