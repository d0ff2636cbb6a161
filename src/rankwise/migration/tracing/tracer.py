"""Following a function's calls and expressions along one path."""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Sequence

from rankwise.migration.source import Source, walk_scope
from rankwise.migration.tracing import conditions, containers, job, library, methods, statements, terms
from rankwise.migration.tracing.binding import bind
from rankwise.migration.tracing.library import Arguments, Keywords
from rankwise.migration.tracing.names import Closure, Find, Names, Scope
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
            with path.gradients(off=any(name in statements.NO_GRAD for name in decorators)):
                statements.run(self, node.body, scope)
            result, self._result_line = Value(None), path.line
        except statements.Return as returned:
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
        elif name not in (*_MARKS, *statements.NO_GRAD, "functools.lru_cache"):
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
                statements.loop(
                    self, node.generators[index].target, node.generators[index].iter, scope, lambda: level(index + 1)
                )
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
