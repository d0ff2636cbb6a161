"""Every public call has a docstring."""

import importlib
import inspect
import pkgutil

import rankwise
import rankwise.compat


def test_every_public_call_has_a_docstring():
    names = [each.name for each in pkgutil.iter_modules(rankwise.compat.__path__)]
    families = [importlib.import_module(f"rankwise.compat.{name}") for name in names]
    found = {rankwise.breakpoint}
    for module in rankwise, rankwise.launchers, rankwise.compat, *families:
        found.update(filter(callable, (getattr(module, name) for name in getattr(module, "__all__", ()))))
    for kind in [*filter(inspect.isclass, found)]:
        found.update(each for name, each in vars(kind).items() if inspect.isfunction(each) and name[0] != "_")
    assert [each.__qualname__ for each in found if not each.__doc__] == []
