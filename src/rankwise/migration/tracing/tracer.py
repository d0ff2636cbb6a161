"""Following a function's statements and expressions along one path."""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rankwise.migration.source import Defined, Source, imported_names, walk_scope
from rankwise.migration.tracing import conditions, containers, distributed, job, library, terms
from rankwise.migration.tracing.binding import bind
from rankwise.migration.tracing.library import Arguments, Keywords
from rankwise.migration.tracing.paths import Path, Raises, Step, Unsure, Value
from rankwise.migration.tracing.terms import ARGS, EMPTY_DICT, EMPTY_LIST, KWARGS, Term, head

PRINT = ("name", "print")
METER_CLASSES = ("SmoothedValue", "MetricLogger")

_MOST_STEPS, _LONGEST_TERM = 5000, 20_000
_OURS = "rankwise.migration.references.marks"
_NO_GRAD = ("torch.no_grad", "torch.inference_mode")
_SYNONYMS = {"builtins.": "", "__builtin__.": "", "torch.multiprocessing.": "multiprocessing."}
_MARKS = ("property", "staticmethod", "functools.wraps", *(f"{_OURS}.{name}" for name in ("variant_of", "joins")))


@dataclass
class Scope:
    source: Source
    variables: ChainMap[str, Value] = field(default_factory=ChainMap)
    globals: set[str] = field(default_factory=set)


class Closure(NamedTuple):
    node: ast.FunctionDef
    scope: Scope


class _Return(Exception):
    def __init__(self, value: Value) -> None:
        self.value = value


class _Break(Exception):
    pass


class _Continue(Exception):
    pass


class Tracer:
    """`find` gives the reference behind a dotted name, such as one that the file imports from rankwise.compat."""

    def __init__(self, path: Path, find: Callable[[str], Defined | None]) -> None:
        self.path, self._find = path, find
        self._closures: list[Closure] = []
        self._classes: dict[str, Defined] = {}
        self._stack: list[Closure] = []
        self._counter = itertools.count()
        self._result_line = 0

    def trace(
        self, source: Source, node: ast.FunctionDef, arguments: Sequence[Term], keywords: dict[str, Term]
    ) -> None:
        """A function that it returns, or puts in the place of `print`, is followed as well."""
        path = self.path
        path.line = node.lineno
        given = [path.value(each) for each in arguments]
        result = self._enter(Closure(node, Scope(source)), given, {k: path.value(v) for k, v in keywords.items()}).term
        if head(result) == "function":
            if path.last_question == job.HAS_GROUP or path.last_question == job.PLACE:
                raise Unsure("reads the rank when it decorates, and ours at each call")
            result = self._later_call(result)
        path.result = Step(terms.without(result, "copy"), self._result_line)
        if (replaced := path.changes.get(PRINT)) and head(replaced.term) == "function":
            path.changes[PRINT] = Step(self._later_call(replaced.term), replaced.line)

    def _later_call(self, function: Term) -> Term:
        earlier, self.path.effects = self.path.effects, []
        result = self._enter(self._closures[function[1]], [Value(("star", ARGS))], {"**": Value(KWARGS)})
        effects, self.path.effects = self.path.effects, earlier
        return ("does", ("list", *(step.term for step in effects)), result.term)

    def _enter(self, closure: Closure, arguments: Arguments, keywords: Keywords) -> Value:
        node, path = closure.node, self.path
        if any(node is each.node for each in self._stack):
            again = terms.call(("itself",), [each.term for each in arguments], {})
            return library.unknown_call(path, again, arguments)
        if self._stack and _is_generator(node):
            raise Unsure(f"uses the generator {node.name}")
        decorators = [self._decorator(each, closure.scope) for each in node.decorator_list]
        own = bind(node, arguments, keywords, lambda default: self._evaluate(default, closure.scope))
        scope = Scope(closure.scope.source, closure.scope.variables.new_child(own))
        line, depth = path.line, len(path.loops)
        self._stack.append(closure)
        try:
            with self._gradients(off=any(name in _NO_GRAD for name in decorators)):
                self._run(node.body, scope)
            result, self._result_line = Value(None), node.end_lineno or 0
        except _Return as returned:
            result, self._result_line = returned.value, path.line
        self._stack.pop()
        del path.loops[depth:]
        if "functools.lru_cache" in decorators and result.term is not None:
            raise Unsure(f"keeps the first result of {node.name}, and ours does not")
        path.line = line
        return result

    def _decorator(self, node: ast.expr, scope: Scope) -> str:
        name = scope.source.dotted(node.func if isinstance(node, ast.Call) else node)
        if name == "contextlib.contextmanager":
            self.path.cause(("is a context manager",))
        elif name not in (*_MARKS, *_NO_GRAD, "functools.lru_cache"):
            self.path.line = node.lineno
            raise Unsure("has a decorator that we do not know")
        return name

    @contextlib.contextmanager
    def _gradients(self, *, off: bool) -> Iterator[None]:
        before = self.path.tracks_gradients
        self.path.tracks_gradients &= not off
        try:
            yield
        finally:
            self.path.tracks_gradients = before

    # Statements

    def _run(self, body: Sequence[ast.stmt], scope: Scope) -> None:
        for statement in body:
            self.path.line = statement.lineno
            self._execute(statement, scope)

    def _execute(self, node: ast.stmt, scope: Scope) -> None:
        match node:
            case ast.Expr(value):
                self._evaluate(value, scope)
            case ast.Assign(targets, value):
                result = self._evaluate(value, scope)
                for target in targets:
                    self._assign(target, result, scope)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self._evaluate(value, scope), scope)
            case ast.AugAssign(target, operator, value):
                old = self._evaluate(target, scope)
                new = self._operate(operator, old.term, self._term(value, scope))
                if terms.is_constant(old.term) or terms.is_whole(old.term):
                    self._assign(target, Value(new), scope)
                else:
                    self.path.change(old, new)
            case ast.Return(value):
                raise _Return(self._evaluate(value, scope) if value else Value(None))
            case ast.If(test, body, otherwise):
                self._run(body if self._holds(test, scope) else otherwise, scope)
            case ast.For(target, iterable, body, []):
                self._loop(target, iterable, scope, lambda: self._run(body, scope), body)
            case ast.With(items, body):
                self._with(items, body, scope)
            case ast.Try(body, [], [], final):
                try:
                    self._run(body, scope)
                except _Return:
                    self._run(final, scope)
                    raise
                self._run(final, scope)
            case ast.Assert(test):
                if not self._holds(test, scope):
                    raise Raises(on_purpose=True)
            case ast.Raise():
                raise Raises(on_purpose=True)
            case ast.Break():
                raise _Break
            case ast.Continue():
                raise _Continue
            case ast.FunctionDef(name):
                scope.variables[name] = self._function(Closure(node, scope))
            case ast.Import() | ast.ImportFrom():
                scope.variables.update({name: self._imported(dotted) for name, dotted in imported_names(node)})
            case ast.Global(names):
                scope.globals.update(names)
            case ast.Pass():
                pass
            case _:
                raise Unsure("has a kind of statement that we do not follow")

    def _with(self, items: Sequence[ast.withitem], body: Sequence[ast.stmt], scope: Scope) -> None:
        turns_off = False
        for item in items:
            opened = item.context_expr
            if isinstance(opened, ast.Call) and scope.source.dotted(opened.func) in _NO_GRAD:
                turns_off = True
                continue
            value = self._evaluate(opened, scope)
            if not isinstance(opened, ast.Call):  # A call that we do not know is an effect already.
                self.path.cause(("enters", value.term))
            if item.optional_vars:
                self._assign(item.optional_vars, value, scope)
        with self._gradients(off=turns_off):
            self._run(body, scope)

    def _loop(
        self, target: ast.expr, over: ast.expr, scope: Scope, turn: Callable[[], None], body: Sequence[ast.stmt] = ()
    ) -> None:
        path, whole = self.path, self._evaluate(over, scope)
        items = containers.known_items(whole.term)
        if items is not None:
            with contextlib.suppress(_Break):
                for item in items:
                    self._assign(target, containers.element_value(path, whole, item), scope)
                    with contextlib.suppress(_Continue):
                        turn()
            return
        source, element = containers.any_element(whole.term)
        if source in path.loops:
            raise Unsure("has two nested loops over the same values")
        self._forget_assigned(body, scope)
        path.loops.append(source)
        self._assign(target, containers.element_value(path, whole, element), scope)
        writes = path.writes
        try:
            turn()
        except (_Break, _Return) as early:
            if path.writes > writes or isinstance(early, _Return):
                path.cause(("leaves the loop over", source))
            if isinstance(early, _Return):
                raise
        except _Continue:
            pass
        path.loops.pop()
        self._forget_assigned(body, scope)

    def _forget_assigned(self, body: Sequence[ast.stmt], scope: Scope) -> None:
        """The body is read once, so what it carries from one turn to the next is unknown."""
        for node in walk_scope(body):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id in scope.variables:
                scope.variables[node.id] = Value(("from an earlier turn", node.id))

    def _assign(self, target: ast.expr, value: Value, scope: Scope) -> None:
        path = self.path
        match target:
            case ast.Name(name) if name in scope.globals:
                path.names.add(name)
                path.write(("global", name), value.term)
            case ast.Name(name):
                scope.variables[name] = value
            case ast.Starred(inner):
                self._assign(inner, value, scope)
            case ast.Tuple(targets) | ast.List(targets):
                star_at = next((i for i, each in enumerate(targets) if isinstance(each, ast.Starred)), None)
                for inner, item in zip(targets, containers.unpack(value.term, len(targets), star_at), strict=True):
                    self._assign(inner, containers.element_value(path, value, item), scope)
            case ast.Attribute(owner, name):
                self._store(self._evaluate(owner, scope), "attr", name, value)
            case ast.Subscript(owner, key):
                self._store(self._evaluate(owner, scope), "item", self._term(key, scope), value)

    def _store(self, owner: Value, kind: str, key: Term, value: Value) -> None:
        if owner.term == job.ENVIRON:
            job.set_variable(self.path, key, value.term)
        elif head(owner.term) == "name" and kind == "attr":
            self.path.write(_name(f"{owner.term[1]}.{key}"), value.term)
        elif owner.place is not None:
            self.path.write((kind, owner.place, key), value.term)
        else:
            containers.set_item(self.path, owner, key, value.term)
            value.is_stored = True

    # Expressions

    def _holds(self, node: ast.expr, scope: Scope) -> bool:
        return conditions.is_true(self.path, self._term(node, scope))

    def _term(self, node: ast.expr | None, scope: Scope) -> Term:
        return None if node is None else self._evaluate(node, scope).term

    def _evaluate(self, node: ast.expr, scope: Scope) -> Value:
        """The limits keep a file that was written to exhaust us from doing so."""
        if next(self._counter) > _MOST_STEPS:
            raise Unsure("is part of too much code to follow")
        value = self._expression(node, scope)
        if not isinstance(node, ast.Constant) and len(repr(value.term)) > _LONGEST_TERM:
            raise Unsure("has a value that is too large to follow")
        return value

    def _expression(self, node: ast.expr, scope: Scope) -> Value:
        path = self.path
        match node:
            case ast.Constant(constant):
                return Value(("ellipsis",) if constant is terms.ANY else constant)
            case ast.Name(name):
                return scope.variables[name] if name in scope.variables else self._top_level(name, scope.source)
            case ast.Attribute(owner, name):
                return self._attribute(self._evaluate(owner, scope), name)
            case ast.Subscript(owner, key):
                return self._item(self._evaluate(owner, scope), self._term(key, scope))
            case ast.Slice(lower, upper, step):
                return Value(("slice", *(self._term(each, scope) for each in (lower, upper, step))))
            case ast.Call():
                return self._call(node, scope)
            case ast.BinOp(left, operator, right):
                return path.value(self._operate(operator, self._term(left, scope), self._term(right, scope)))
            case ast.UnaryOp(ast.Not(), operand):
                return Value(not self._holds(operand, scope))
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))):
                return Value(-number)
            case ast.UnaryOp(sign, operand):
                return Value(("op", type(sign).__name__, None, self._term(operand, scope)))
            case ast.BoolOp(logic, [*firsts, last]):
                for each in firsts:
                    value = self._evaluate(each, scope)
                    if conditions.is_true(path, value.term) == isinstance(logic, ast.Or):
                        return value
                return self._evaluate(last, scope)
            case ast.Compare(first, operators, others):
                operands = itertools.pairwise(self._term(each, scope) for each in (first, *others))
                return Value(all(self._compare(each, *pair) for each, pair in zip(operators, operands, strict=True)))
            case ast.IfExp(test, body, otherwise):
                return self._evaluate(body if self._holds(test, scope) else otherwise, scope)
            case ast.List(items) | ast.Tuple(items):
                values = self._spread(items, scope)
                for value in values:
                    value.is_stored |= isinstance(node, ast.List) and value.place is None
                return path.value((type(node).__name__.lower(), *(value.term for value in values)))
            case ast.Dict(keys, items) if None not in keys:
                pairs = [
                    (self._term(key, scope), self._term(item, scope)) for key, item in zip(keys, items, strict=True)
                ]
                return path.value(("dict", *pairs))
            case ast.ListComp() | ast.GeneratorExp() | ast.DictComp():
                return self._comprehension(node, scope)
            case ast.JoinedStr(parts):
                return Value(terms.text(*(self._term(part, scope) for part in parts)))
            case ast.FormattedValue(shown, conversion, style):
                term, kind = self._term(shown, scope), None if conversion < 0 else chr(conversion)
                return Value(("styled", term, self._term(style, scope) or "", kind) if style or kind else term)
            case ast.Yield(item):
                path.cause(("yield", self._term(item, scope)))
                return Value(None)
        raise Unsure("has a kind of expression that we do not follow")

    def _operate(self, operator: ast.operator, left: Term, right: Term) -> Term:
        name = type(operator).__name__
        known = job.slurm_arithmetic(self.path, name, left, right)
        term = terms.operate(name, left, right) if known is None else known
        return term if self.path.tracks_gradients or not terms.has(term, "sum") else terms.detached(term)

    def _compare(self, operator: ast.cmpop, left: Term, right: Term) -> bool:
        if right == job.ENVIRON:
            return (job.variable(self.path, left) is not None) == isinstance(operator, ast.In)
        return conditions.compare(self.path, operator, left, right)

    def _comprehension(self, node: ast.ListComp | ast.GeneratorExp | ast.DictComp, outer: Scope) -> Value:
        scope = Scope(outer.source, outer.variables.new_child())
        result = self.path.value(EMPTY_DICT if isinstance(node, ast.DictComp) else EMPTY_LIST)

        def level(index: int) -> None:
            if index and not all(self._holds(test, scope) for test in node.generators[index - 1].ifs):
                return
            if index < len(node.generators):
                self._loop(node.generators[index].target, node.generators[index].iter, scope, lambda: level(index + 1))
            elif isinstance(node, ast.DictComp):
                containers.set_item(self.path, result, self._term(node.key, scope), self._term(node.value, scope))
            else:
                containers.append(self.path, result, self._term(node.elt, scope))

        level(0)
        return result

    def _top_level(self, name: str, source: Source) -> Value:
        match source.bindings.get(name, [name]):
            case [str(dotted)]:
                return self._imported(dotted)
            case [ast.FunctionDef() | ast.ClassDef() as node] if name not in source.declared_global:
                self.path.names.add(name)
                return self._defined(Defined(source, node))
        self.path.names.add(name)
        with contextlib.suppress(KeyError, ValueError, TypeError):
            if ast.literal_eval(source.assigned[name]) not in (None, [], {}):
                return self._evaluate(source.assigned[name], Scope(source))
        return self.path.value(("global", name))

    def _imported(self, dotted: str) -> Value:
        if found := self._find(dotted):
            return self._defined(found)
        return Value(distributed.ATTRIBUTES[dotted](self.path) if dotted in distributed.ATTRIBUTES else _name(dotted))

    def _defined(self, found: Defined) -> Value:
        if isinstance(found.node, ast.FunctionDef):
            return self._function(Closure(found.node, Scope(found.source)))
        self._classes[found.node.name] = found
        return Value(("class", found.node.name))

    def _function(self, closure: Closure) -> Value:
        self._closures.append(closure)
        return Value(("function", len(self._closures) - 1))

    def _attribute(self, owner: Value, name: str) -> Value:
        match owner.term:
            case ("name", dotted):
                return self._imported(f"{dotted}.{name}")
            case ("device", str(device)) if name == "type":
                return Value(device.partition(":")[0])
        if name == "data":
            return library.view_of(self.path, owner)
        place = ("attr", owner.term, name)
        if (
            head(owner.term) == "arg"
            and place not in self.path.changes
            and not self.path.choose(("has", place), [True])
        ):
            raise Raises
        return self.path.value(place, lambda new: self.path.change(owner, ("with", owner.term, name, new)))

    def _item(self, owner: Value, key: Term) -> Value:
        if owner.term != job.ENVIRON:
            item = containers.get_item(self.path, owner.term, key)
            return self.path.value(item, lambda new: self.path.change(owner, ("with", owner.term, key, new)))
        if (text := job.variable(self.path, key)) is None:
            raise Raises
        return Value(text)

    # Calls

    def _spread(self, nodes: Sequence[ast.expr], scope: Scope) -> Arguments:
        values = []
        for node in nodes:
            if not isinstance(node, ast.Starred):
                values.append(self._evaluate(node, scope))
            elif (items := containers.known_items(starred := self._term(node.value, scope))) is not None:
                values += [self.path.value(item) for item in items]
            else:
                values.append(Value(("star", starred)))
        return values

    def _keywords(self, nodes: Sequence[ast.keyword], scope: Scope) -> Keywords:
        keywords = {}
        for node in nodes:
            value = self._evaluate(node.value, scope)
            if node.arg is None and head(value.term) == "dict":
                keywords |= {str(name): self.path.value(item) for name, item in value.term[1:]}
            else:
                keywords[node.arg or "**"] = value
        return keywords

    def _call(self, node: ast.Call, scope: Scope) -> Value:
        owner = self._evaluate(node.func.value, scope) if isinstance(node.func, ast.Attribute) else None
        arguments, keywords = self._spread(node.args, scope), self._keywords(node.keywords, scope)
        if owner is None or not isinstance(node.func, ast.Attribute):
            function = self._evaluate(node.func, scope)
        elif head(owner.term) == "name":
            function = self._attribute(owner, node.func.attr)
        else:
            return self._call_method(owner, node.func.attr, arguments, keywords)
        match function.term:
            case ("name", name):
                return library.call_function(self.path, name, arguments, keywords)
            case ("function", index):
                return self._enter(self._closures[index], arguments, keywords)
            case ("class", name) if name in METER_CLASSES:
                return Value(("local", name, *(each.term for each in (*arguments, *keywords.values()))))
            case ("class", name):
                instance = self.path.value(("object", name, next(self._counter)))
                self._enter(self._method(name, "__init__"), [instance, *arguments], keywords)
                return instance
        named = {name: value.term for name, value in keywords.items()}
        return library.unknown_call(self.path, terms.call(function.term, [v.term for v in arguments], named), arguments)

    def _call_method(self, owner: Value, name: str, arguments: Arguments, keywords: Keywords) -> Value:
        match owner.term:
            case ("object", class_name, _):
                return self._enter(self._method(class_name, name), [owner, *arguments], keywords)
            case ("class", class_name) if name == "apply":  # A torch.autograd.Function.
                context = self.path.value(("object", class_name, next(self._counter)))
                forward = self._enter(self._method(class_name, "forward"), [context, *arguments], keywords)
                backward = self._enter(self._method(class_name, "backward"), [context, Value(("star", ARGS))], {})
                return Value(("with backward", forward.term, backward.term))
        return library.call_method(self.path, owner, name, arguments, keywords)

    def _method(self, class_name: str, name: str) -> Closure:
        source, node = self._classes[class_name]
        for member in reversed(node.body):
            if isinstance(member, ast.FunctionDef) and member.name == name:
                return Closure(member, Scope(source))
        raise Unsure(f"needs {class_name}.{name}, which is not in the file")


@functools.cache
def _is_generator(node: ast.FunctionDef) -> bool:
    return any(isinstance(each, ast.Yield) for each in walk_scope(node.body))


def _name(dotted: str) -> Term:
    for prefix, usual in _SYNONYMS.items():
        if dotted.startswith(prefix):
            return ("name", usual + dotted.removeprefix(prefix))
    return ("name", dotted)
