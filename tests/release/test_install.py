"""The package as a user gets it: built, and installed outside the checkout."""

import ast
import importlib.metadata
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import jedi
import pytest

import rankwise

ROOT = Path(__file__).parents[2]


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)  # The wheel is made from the sdist.
    return folder


def install(folder, requirement):
    """A new environment's programs. It borrows torch and the rest from ours, but not the checkout's rankwise."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    (site,) = folder.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "bin/python"
    run(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", requirement)
    assert run(python, "-c", "import rankwise; print(rankwise.__file__)", cwd=folder).startswith(str(site))
    return folder / "bin"


@pytest.fixture(scope="module")
def from_wheel(built, tmp_path_factory):
    return install(tmp_path_factory.mktemp("wheel"), next(built.glob("*.whl")))


@pytest.fixture(scope="module")
def from_git(built, tmp_path_factory):
    folder = tmp_path_factory.mktemp("git")
    with tarfile.open(next(built.glob("*.tar.gz"))) as sdist:
        sdist.extractall(folder, filter="data")
    (source,) = folder.iterdir()
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m source"):
        run("git", *command.split(), cwd=source)
    return install(folder / "env", f"git+{source.as_uri()}")


@pytest.mark.parametrize("origin", ["from_wheel", pytest.param("from_git", marks=pytest.mark.thorough)])
@pytest.mark.slow
def test_both_commands_run_the_example(origin, request, jobs):
    programs = request.getfixturevalue(origin)
    example = shutil.copy(ROOT / "examples/train_digits.py", jobs.folder)
    commands = {1: [programs / "python", "-m", "rankwise"], 2: [programs / "rankwise"]}
    arguments = example, "--epochs", 1, "--directory"
    runs = {n: jobs.command([*command, "run", "-n", n, *arguments, f"run-{n}"]) for n, command in commands.items()}
    for size, process in runs.items():
        assert process.wait(120).returncode == 0, process
        assert f"after 1 epochs on {size} rank(s)" in process.stdout


@pytest.mark.slow
def test_mypy_sees_the_type_of_every_public_name(from_wheel, tmp_path):
    (tmp_path / "user.py").write_text(
        "import rankwise\n" + "".join(f"reveal_type(rankwise.{n})\n" for n in rankwise.__all__)
    )
    # Reading torch would take most of a minute.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\n[mypy-torch.*]\nfollow_imports = skip\nfollow_imports_for_stubs = true\n"
    )
    report = run(
        sys.executable, "-m", "mypy", "--strict", "--python-executable", from_wheel / "python", "user.py", cwd=tmp_path
    )
    types = dict(zip(rankwise.__all__, re.findall(r'Revealed type is "(.*)"', report), strict=True))
    assert types.pop("launchers") == "types.ModuleType"
    assert {name: found for name, found in types.items() if not found.startswith(("def ", "Overload(def "))} == {}
    assert "return_sizes: " in types["all_gather"]


@pytest.mark.slow
def test_an_editor_finds_every_public_name(from_wheel, tmp_path):
    (site,) = from_wheel.parent.glob("lib/python*/site-packages")
    project = jedi.Project(tmp_path, environment_path=str(from_wheel / "python"))
    for name in rankwise.__all__:
        script = jedi.Script(f"import rankwise\nrankwise.{name}", project=project)
        (found,) = script.goto(follow_imports=True)
        assert found.module_path.is_relative_to(site)
        assert found.docstring(raw=True), name


def test_the_dependencies_are_exactly_those_that_the_source_imports():
    imported = set()
    for file in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    optional = {"pytest", "cv2", "blobfile"}  # Each is imported only where the user has it.
    required = {
        re.match(r"[\w-]+", line)[0].replace("-", "_")
        for line in importlib.metadata.requires("rankwise")
        if "extra" not in line
    }
    assert imported - sys.stdlib_module_names - optional - {"rankwise"} == required
