"""Small repos for `rankwise migrate`, and what it says of them."""

import contextlib
import io
import json
import textwrap
from pathlib import Path

from rankwise.cli import main
from rankwise.migration import drop_ins, known_copies
from rankwise.migration.hashing import identify
from rankwise.migration.repo import Repo
from rankwise.migration.source import Defined, Source

SAMPLES = Path(__file__).parents[1] / "migration/samples"


def sample(family, old=None, new=None):
    """A file in a family's manner, with one edit."""
    text = (SAMPLES / f"{family}.py").read_text()
    if old is None:
        return text
    assert text.count(old) == 1, old
    return text.replace(old, new)


def know(text, family, **rows):
    """Add a file's definitions to the test's table. A keyword gives a definition's "notes,unshared"."""
    table, source = known_copies.TABLE, Source("utils.py", textwrap.dedent(text).encode())
    repo = Repo(table.parent)
    with table.open("a") as file:
        for name in source.definitions.keys() & drop_ins.all_names():
            found = identify(repo, Defined(source, source.definitions[name]))
            file.write(f"{name},{found.hash},{family},{rows.get(name, ',')},a/b@c:utils.py\n")
    return text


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
