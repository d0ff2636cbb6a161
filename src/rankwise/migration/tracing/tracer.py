"""Following a function's calls and expressions along one path."""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from rankwise.migration.source import Source, imported_names, walk_scope
from rankwise.migration.tracing import conditions, containers, job, library, methods, terms
from rankwise.migration.tracing.binding import bind
from rankwise.migration.tracing.library import Arguments, Keywords
from rankwise.migration.tracing.names import Closure, Find, Names, Scope, name_term
from rankwise.migration.tracing.paths import Path, Raises, Step, Unsure, Value
from rankwise.migration.tracing.terms import ARGS, EMPTY_DICT, EMPTY_LIST, KWARGS, Term, head

PRINT = ("name", "print")
METER_CLASSES = ("SmoothedValue", "MetricLogger")

_OURS = "rankwise.migration.references.marks"
_MARKS = ("property", "staticmethod", "functools.wraps", *(f"{_OURS}.{name}" for name in ("variant_of", "joins")))


class Tracer:
    def __init__(self, path: Path, source: Source, find: Find) -> None:
        self.path, self.source, self.names = path, source, Names(path, find)
        self._stack: list[Closure] = []
        self._counter = itertools.count()
        self._result_line = 0

    def trace(self, node: ast.FunctionDef, arguments: Sequence[Term], keywords: dict[str, Term]) -> None:
        """A function that it returns, or puts in the place of `print`, is followed as well."""
        path = self.path
        path.line = node.lineno
        given = [path.value(each) for each in arguments]
        result = self._enter(
            Closure(node, Scope(self.source)), given, {k: path.value(v) for k, v in keywords.items()}
        ).term
        if head(result) == "function":
            if job.HAS_GROUP in path.asked:
                raise Unsure("reads the rank when it decorates, and the drop-in reads it at each call")
            result = self._later_call(result)
        path.result = Step(result, self._result_line)
        if (replaced := path.changes.get(PRINT)) and head(replaced.term) == "function":
            path.changes[PRINT] = Step(self._later_call(replaced.term), replaced.line)

    def _later_call(self, function: Term) -> Term:
        earlier, self.path.effects = self.path.effects, []
        result = self._enter(self.names.closures[function[1]], [Value(("star", ARGS))], {"**": Value(KWARGS)})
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
        own = bind(node, arguments, keywords, lambda default: self.evaluate(default, closure.scope))
        scope = Scope(closure.scope.source, closure.scope.variables.new_child(own))
        line, depth = path.line, len(path.loops)
        self._stack.append(closure)
        try:
            with path.gradients(off=any(name in NO_GRAD for name in decorators)):
                run(self, node.body, scope)
            result, self._result_line = Value(None), path.line
        except Return as returned:
            result, self._result_line = returned.value, path.line
        self._stack.pop()
        del path.loops[depth:]
        if "functools.lru_cache" in decorators and result.term not in (None, terms.WORLD):
            raise Unsure(f"caches the result of {node.name}, and the drop-in does not")
        path.line = line
        return result

    def _decorator(self, node: ast.expr, scope: Scope) -> str:
        name = scope.source.dotted(node.func if isinstance(node, ast.Call) else node)
        if name == "contextlib.contextmanager":
            self.path.cause(("is a context manager",))
        elif name not in (*_MARKS, *NO_GRAD, "functools.lru_cache"):
            raise Unsure(f"has or calls a function with the decorator {name}, which migrate does not know")
        return name

    def holds(self, node: ast.expr, scope: Scope) -> bool:
        return conditions.is_true(self.path, self.term(node, scope))

    def term(self, node: ast.expr | None, scope: Scope) -> Term:
        return None if node is None else self.evaluate(node, scope).term

    def evaluate(self, node: ast.expr, scope: Scope) -> Value:
        value = self._expression(node, scope)
        self.path.count_step(value.term)
        return value

    def _expression(self, node: ast.expr, scope: Scope) -> Value:
        path = self.path
        match node:
            case ast.Constant(int(whole)) if whole.bit_length() > 64:
                raise Unsure("has a number that is too large to follow")
            case ast.Constant(constant):
                return Value(("ellipsis",) if constant is terms.ANY else constant)
            case ast.Name(name):
                return scope.variables[name] if name in scope.variables else self.names.top_level(name, scope.source)
            case ast.Attribute(owner, name):
                return self._attribute(self.evaluate(owner, scope), name, scope)
            case ast.Subscript(owner, key):
                return self._item(self.evaluate(owner, scope), self.term(key, scope))
            case ast.Slice(lower, upper, step):
                return Value(("slice", *(self.term(each, scope) for each in (lower, upper, step))))
            case ast.Call():
                return self._call(node, scope)
            case ast.BinOp(left, operator, right):
                return path.value(self.operate(operator, self.term(left, scope), self.term(right, scope)))
            case ast.UnaryOp(ast.Not(), operand):
                return Value(not self.holds(operand, scope))
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))):
                return Value(-number)
            case ast.UnaryOp(sign, operand):
                return Value(("op", type(sign).__name__, None, self.term(operand, scope)))
            case ast.BoolOp(logic, [*firsts, last]):
                for each in firsts:
                    value = self.evaluate(each, scope)
                    if conditions.is_true(path, value.term) == isinstance(logic, ast.Or):
                        return value
                return self.evaluate(last, scope)
            case ast.Compare(first, operators, others):
                operands = itertools.pairwise(self.term(each, scope) for each in (first, *others))
                return Value(all(self._compare(each, *pair) for each, pair in zip(operators, operands, strict=True)))
            case ast.NamedExpr(ast.Name(name), named):
                scope.variables[name] = self.evaluate(named, scope)
                return scope.variables[name]
            case ast.IfExp(test, body, otherwise):
                return self.evaluate(body if self.holds(test, scope) else otherwise, scope)
            case ast.List(items) | ast.Tuple(items):
                values = self._spread(items, scope)
                for value in values:
                    value.is_stored |= isinstance(node, ast.List) and value.place is None
                return path.value((type(node).__name__.lower(), *(value.term for value in values)))
            case ast.Dict(keys, items) if None not in keys:
                pairs = [(self.term(key, scope), self.term(item, scope)) for key, item in zip(keys, items, strict=True)]
                return path.value(("dict", *pairs))
            case ast.ListComp() | ast.GeneratorExp() | ast.DictComp():
                return self._comprehension(node, scope)
            case ast.JoinedStr(parts):
                return Value(terms.text(*(self.term(part, scope) for part in parts)))
            case ast.FormattedValue(shown, conversion, style):
                term, kind = self.term(shown, scope), None if conversion < 0 else chr(conversion)
                return Value(("styled", term, self.term(style, scope) or "", kind) if style or kind else term)
            case ast.Yield(item):
                path.cause(("yield", self.term(item, scope), path.tracks_gradients))
                return Value(None)
        raise Unsure("has a kind of expression that migrate cannot follow")

    def operate(self, operator: ast.operator, left: Term, right: Term) -> Term:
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
            if index and not all(self.holds(test, scope) for test in node.generators[index - 1].ifs):
                return
            if index < len(node.generators):
                loop(self, node.generators[index].target, node.generators[index].iter, scope, lambda: level(index + 1))
            elif isinstance(node, ast.DictComp):
                containers.set_item(self.path, result, self.term(node.key, scope), self.term(node.value, scope))
            else:
                containers.append(self.path, result, self.term(node.elt, scope))

        level(0)
        return result

    def _attribute(self, owner: Value, name: str, scope: Scope) -> Value:
        match owner.term:
            case ("name", dotted):
                return self.names.imported(f"{dotted}.{name}", scope.source)
            case ("device", str(device)) if name == "type":
                return Value(device.partition(":")[0])
        if name == "data":
            return methods.view_of(self.path, owner)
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

    def _spread(self, nodes: Sequence[ast.expr], scope: Scope) -> Arguments:
        values = []
        for node in nodes:
            if not isinstance(node, ast.Starred):
                values.append(self.evaluate(node, scope))
            elif (items := containers.known_items(starred := self.term(node.value, scope))) is not None:
                values += [self.path.value(item) for item in items]
            else:
                values.append(Value(("star", starred)))
        return values

    def _keywords(self, nodes: Sequence[ast.keyword], scope: Scope) -> Keywords:
        keywords: Keywords = {}
        for node in nodes:
            value = self.evaluate(node.value, scope)
            if node.arg is None and head(value.term) == "dict":
                keywords |= {str(name): self.path.value(item) for name, item in value.term[1:]}
            else:
                keywords[node.arg or "**"] = value
        return keywords

    def _call(self, node: ast.Call, scope: Scope) -> Value:
        owner = self.evaluate(node.func.value, scope) if isinstance(node.func, ast.Attribute) else None
        arguments, keywords = self._spread(node.args, scope), self._keywords(node.keywords, scope)
        if owner is None or not isinstance(node.func, ast.Attribute):
            function = self.evaluate(node.func, scope)
        elif head(owner.term) == "name":
            function = self._attribute(owner, node.func.attr, scope)
        else:
            return self._call_method(owner, node.func.attr, arguments, keywords)
        match function.term:
            case ("name", name):
                return library.call_function(self.path, name, arguments, keywords)
            case ("function", index):
                return self._enter(self.names.closures[index], arguments, keywords)
            case ("class", name) if name in METER_CLASSES:
                return Value(("local", name, *(each.term for each in (*arguments, *keywords.values()))))
            case ("class", name):
                instance = self.path.value(("object", name, next(self._counter)))
                self._enter(self.names.method(name, "__init__"), [instance, *arguments], keywords)
                return instance
        named = {name: value.term for name, value in keywords.items()}
        return library.unknown_call(self.path, terms.call(function.term, [v.term for v in arguments], named), arguments)

    def _call_method(self, owner: Value, name: str, arguments: Arguments, keywords: Keywords) -> Value:
        match owner.term:
            case ("object", class_name, _):
                return self._enter(self.names.method(class_name, name), [owner, *arguments], keywords)
            case ("class", class_name) if name == "apply":  # A torch.autograd.Function.
                context = self.path.value(("object", class_name, next(self._counter)))
                forward = self._enter(self.names.method(class_name, "forward"), [context, *arguments], keywords)
                backward = self._enter(self.names.method(class_name, "backward"), [context, Value(("star", ARGS))], {})
                return Value(("with backward", forward.term, backward.term))
        return methods.call_method(self.path, owner, name, arguments, keywords)


@functools.cache
def _is_generator(node: ast.FunctionDef) -> bool:
    return any(isinstance(each, ast.Yield) for each in walk_scope(node.body))


# Following statements along one path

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
