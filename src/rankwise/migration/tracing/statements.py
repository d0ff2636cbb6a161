"""Following statements along one path."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from rankwise.migration.source import imported_names, walk_scope
from rankwise.migration.tracing import containers, job, terms
from rankwise.migration.tracing.names import Closure, Scope, name_term
from rankwise.migration.tracing.paths import Raises, Unsure, Value
from rankwise.migration.tracing.terms import Term, head

if TYPE_CHECKING:
    from rankwise.migration.tracing.tracer import Tracer

_MAY_ACT = (ast.Call, ast.Yield, ast.AugAssign, ast.Attribute, ast.Subscript, ast.Raise, ast.Assert, ast.Return)
NO_GRAD = ("torch.no_grad", "torch.inference_mode")


class Return(Exception):
    def __init__(self, value: Value) -> None:
        self.value = value


class _Break(Exception):
    pass


class _Continue(Exception):
    pass


def run(tracer: Tracer, body: Sequence[ast.stmt], scope: Scope) -> None:
    for statement in body:
        if scope.source is tracer.source:  # What happens in another file is put down to the line that calls it.
            tracer.path.line = statement.lineno
            tracer.path.statements.add(statement)
        _execute(tracer, statement, scope)


def _execute(tracer: Tracer, node: ast.stmt, scope: Scope) -> None:
    match node:
        case ast.Expr(value):
            tracer.evaluate(value, scope)
        case ast.Assign(targets, value):
            result = tracer.evaluate(value, scope)
            for target in targets:
                _assign(tracer, target, result, scope)
        case ast.AnnAssign(target, _, ast.expr() as value):
            _assign(tracer, target, tracer.evaluate(value, scope), scope)
        case ast.AugAssign(target, operator, value):
            old = tracer.evaluate(target, scope)
            new = tracer.operate(operator, old.term, tracer.term(value, scope))
            if terms.is_constant(old.term) or terms.is_whole(old.term):
                _assign(tracer, target, Value(new), scope)
            else:
                tracer.path.change(old, new)
        case ast.Return(value):
            raise Return(tracer.evaluate(value, scope) if value else Value(None))
        case ast.If(test, body, otherwise):
            with _guarded(tracer, test, scope) as holds:
                run(tracer, body if holds else otherwise, scope)
        case ast.For(target, iterable, body, []):
            loop(tracer, target, iterable, scope, lambda: run(tracer, body, scope), body)
        case ast.With(items, body):
            _with(tracer, items, body, scope)
        case ast.Try(body, [], [], final):
            try:
                run(tracer, body, scope)
            except Return:
                run(tracer, final, scope)
                raise
            run(tracer, final, scope)
        case ast.Assert(test):
            with _guarded(tracer, test, scope) as holds:
                if not holds:
                    raise Raises(on_purpose=True)
        case ast.Raise():
            raise Raises(on_purpose=True)
        case ast.Break():
            raise _Break
        case ast.Continue():
            raise _Continue
        case ast.FunctionDef(name):
            scope.variables[name] = tracer.names.function(Closure(node, scope))
        case ast.Import() | ast.ImportFrom():
            scope.variables.update(
                {name: tracer.names.imported(dotted, scope.source) for name, dotted in imported_names(node)}
            )
        case ast.Global(names):
            scope.globals.update(names)
        case ast.Pass():
            pass
        case _:
            raise Unsure("has a kind of statement that migrate cannot follow")


@contextlib.contextmanager
def _guarded(tracer: Tracer, test: ast.expr, scope: Scope) -> Iterator[bool]:
    path, start = tracer.path, len(tracer.path.asked)
    holds = tracer.holds(test, scope)
    path.guards.append(path.asked[start:])
    try:
        yield holds
    except (Return, _Break, _Continue):
        path.guards.pop()
        raise
    path.guards.pop()


def _with(tracer: Tracer, items: Sequence[ast.withitem], body: Sequence[ast.stmt], scope: Scope) -> None:
    turns_off = False
    for item in items:
        opened = item.context_expr
        if isinstance(opened, ast.Call) and scope.source.dotted(opened.func) in NO_GRAD:
            turns_off = True
            continue
        value = tracer.evaluate(opened, scope)
        if not isinstance(opened, ast.Call):  # A call that we do not know is an effect already.
            tracer.path.cause(("enters", value.term))
        if item.optional_vars:
            _assign(tracer, item.optional_vars, value, scope)
    with tracer.path.gradients(off=turns_off):
        run(tracer, body, scope)


def loop(
    tracer: Tracer,
    target: ast.expr,
    over: ast.expr,
    scope: Scope,
    turn: Callable[[], None],
    body: Sequence[ast.stmt] = (),
) -> None:
    path, whole = tracer.path, tracer.evaluate(over, scope)
    items = containers.known_items(whole.term)
    if items is not None:
        with contextlib.suppress(_Break):
            for item in items:
                _assign(tracer, target, containers.element_value(path, whole, item), scope)
                with contextlib.suppress(_Continue):
                    turn()
        return
    source, element = containers.any_element(whole.term)
    if source in path.loops:
        raise Unsure("has two nested loops over the same values")
    _forget_assigned(body, scope)
    path.loops.append(source)
    _assign(tracer, target, containers.element_value(path, whole, element), scope)
    try:
        turn()
    except (_Break, Return) as early:
        if isinstance(early, Return) or not _only_searches(body):
            path.cause(("leaves the loop over", source))
        if isinstance(early, Return):
            raise
    except _Continue:
        pass
    path.loops.pop()
    _forget_assigned(body, scope)


def _only_searches(body: Sequence[ast.stmt]) -> bool:
    """Then all that a `break` changes is the variables, which are unknown after the loop in any case."""
    return not any(isinstance(node, _MAY_ACT) for node in walk_scope(body))


def _forget_assigned(body: Sequence[ast.stmt], scope: Scope) -> None:
    """The body is read once, so what it carries from one turn to the next is unknown."""
    for node in walk_scope(body):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id in scope.variables:
            scope.variables[node.id] = Value(("from an earlier turn", node.id))


def _assign(tracer: Tracer, target: ast.expr, value: Value, scope: Scope) -> None:
    path = tracer.path
    match target:
        case ast.Name(name) if name in scope.globals:
            path.names.add(name)
            path.write(("global", name), value.term)
        case ast.Name(name):
            scope.variables[name] = value
        case ast.Starred(inner):
            _assign(tracer, inner, value, scope)
        case ast.Tuple(targets) | ast.List(targets):
            star_at = next((i for i, each in enumerate(targets) if isinstance(each, ast.Starred)), None)
            for inner, item in zip(targets, containers.unpack(value.term, len(targets), star_at), strict=True):
                _assign(tracer, inner, containers.element_value(path, value, item), scope)
        case ast.Attribute(owner, name):
            _store(tracer, tracer.evaluate(owner, scope), "attr", name, value)
        case ast.Subscript(owner, key):
            _store(tracer, tracer.evaluate(owner, scope), "item", tracer.term(key, scope), value)


def _store(tracer: Tracer, owner: Value, kind: str, key: Term, value: Value) -> None:
    if owner.term == job.ENVIRON:
        job.set_variable(tracer.path, key, value.term)
    elif head(owner.term) == "name" and kind == "attr":
        tracer.path.write(name_term(f"{owner.term[1]}.{key}"), value.term)
    elif owner.place is not None:
        tracer.path.write((kind, owner.place, key), value.term)
    else:
        containers.set_item(tracer.path, owner, key, value.term)
        value.is_stored = True
