"""Rules that keep the source and the tests safe to change."""

import ast
import graphlib
import re
from pathlib import Path

TESTS = Path(__file__).parents[1]


def test_every_test_has_a_case_in_ci(request):
    """`thorough` means one more case. This sees the tests that were collected with it."""
    cases = [(item.nodeid.partition("[")[0], item.get_closest_marker("thorough")) for item in request.config.all_items]
    assert {name for name, _ in cases} == {name for name, is_thorough in cases if not is_thorough}


def test_no_test_assigns_a_private_name():
    """That would still pass after a renaming, and do nothing. `patch` and `monkeypatch` raise."""
    assignment = re.compile(
        r"(?:^|; )\s*(?!self\.|torch\.|comm\.)[\w.]+\._[A-Za-z]\w*(?:, [\w.]+)* [-+*/]*= ", re.MULTILINE
    )
    files = (file for file in TESTS.rglob("*.py") if "simulated_gpu" not in file.parts and "samples" not in file.parts)
    assert [(file.name, found) for file in files for found in assignment.findall(file.read_text())] == []


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions count, and so do those for types."""
    source = TESTS.parent / "src"
    files = {
        ".".join(file.relative_to(source).with_suffix("").parts).removesuffix(".__init__"): file
        for file in source.rglob("*.py")
    }

    def imported_by(file):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (each.name for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (
                    name if (name := f"{node.module}.{each.name}") in files else node.module for each in node.names
                )

    graph = {name: files.keys() & imported_by(file) for name, file in files.items()}
    assert len([*graphlib.TopologicalSorter(graph).static_order()]) == len(files)
