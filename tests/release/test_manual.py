"""What a user looks up can be found: a message by its first words, and a call's arguments in its docstring."""

import ast
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import rankwise
import rankwise.compat

SOURCE = Path(__file__).parents[2] / "src/rankwise"
MESSAGES = Path(__file__).parents[2] / "docs/errors.md"
SPEAKS = re.compile(r"\w*(Error|Warning)|notify\w*|warn|Cause|fail|skip")
FIRST_WORDS = 5
ALWAYS_CAUGHT = "The store has closed"


def plain(text):
    return " ".join(re.findall(r"[\w=-]+", text))


def first_words(node):
    """Of a message's first fixed part that has three words or more. The parts between are values."""
    if isinstance(node, ast.BinOp):
        return first_words(node.left) or first_words(node.right)
    for part in node.values if isinstance(node, ast.JoinedStr) else [node]:
        if isinstance(part, ast.Constant) and isinstance(part.value, str):
            words = plain(part.value).split()
            if len(words) >= 3:
                return " ".join(words[:FIRST_WORDS])
    return None


def messages_in(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Call) and node.args and SPEAKS.fullmatch(ast.unparse(node.func).rpartition(".")[2]):
            yield first_words(node.args[0])


@pytest.mark.parametrize("part", sorted(path.name for path in SOURCE.iterdir() if not path.name.startswith("__")))
def test_every_message_is_in_the_manual(part):
    files = [SOURCE / part] if part.endswith(".py") else (SOURCE / part).rglob("*.py")
    listed = plain(MESSAGES.read_text() + ALWAYS_CAUGHT)
    assert [words for file in files for words in messages_in(file) if words and words not in listed] == []


def public_calls():
    names = [each.name for each in pkgutil.iter_modules(rankwise.compat.__path__)]
    families = [importlib.import_module(f"rankwise.compat.{name}") for name in names]
    found = {rankwise.breakpoint}
    for module in rankwise, rankwise.launchers, rankwise.compat, *families:
        found.update(filter(callable, (getattr(module, name) for name in getattr(module, "__all__", ()))))
    for kind in [*filter(inspect.isclass, found)]:
        found.update(each for name, each in vars(kind).items() if inspect.isfunction(each) and name[0] != "_")
    return sorted(found, key=lambda each: (each.__module__, each.__qualname__))


@pytest.mark.parametrize("call", public_calls(), ids=lambda each: f"{each.__module__}.{each.__qualname__}")
def test_a_docstring_gives_the_arguments_and_the_result(call):
    text = call.__doc__
    assert text
    if inspect.isclass(call) and "__init__" not in vars(call):
        return
    signature = inspect.signature(call)
    names = [name for name in signature.parameters if name != "self"]
    assert [name for name in names if not re.search(rf"^ +(\**\w+, )*\**{name}(, \**\w+)*: ", text, re.MULTILINE)] == []
    if inspect.isfunction(call) and names and signature.return_annotation not in (None, "None"):
        assert re.search(r"^ *(Returns|Yields):", text, re.MULTILINE)
