"""What the builtins, the standard library and torch's tensor functions mean. Any other call is an effect."""

import functools
import inspect
import re

from rankwise.migration.tracing import containers, distributed, job, terms
from rankwise.migration.tracing.conditions import is_true
from rankwise.migration.tracing.paths import MESSAGE, NO_OTHER_FIELDS, Path, Raises, Unsure, Value
from rankwise.migration.tracing.terms import BLANK, EMPTY_LIST, FILLED, Term, head, is_bytes

Arguments = list[Value]
Keywords = dict[str, Value]

_PURE = re.compile(
    r"(abs|any|all|bool|bytes|dict|float|format|int|isinstance|len|list|max|min|range|repr|round|sorted|sum|type|zip"
    r"|time\.(time|perf_counter|monotonic)|(datetime|math|os\.path|statistics)\..*|collections\.(deque|defaultdict)"
    r"|functools\.wraps|inspect\.signature|io\.BytesIO|json\.dumps|logging\.getLogger|multiprocessing\.get_start_method"
    r"|torch\.(cat|stack|tensor|device|cuda\.(current_device|max_memory_allocated)|.*\.is_available))"
)
# These only find an address for the ranks to meet at, which rankwise finds in its own way.
_FINDS_AN_ADDRESS = re.compile(r"(socket|re)\..*|random\.Random|contextlib\.closing|.*(parse_nodelist|nodename_to_ip)")
_KEEP_BYTES = re.compile(
    r"bytes|bytearray|io\.BytesIO|torch\.(ByteTensor|atleast_1d|ByteStorage\.from_buffer|frombuffer)"
)
_BLANKS = re.compile(r"torch\.(empty|zeros|ones)(_like)?")
_FLOATS = (None, *(("name", f"torch.{name}") for name in ("float", "float32", "float64", "double")))
_SHARE_ELEMENTS = ("zip", "enumerate", "sorted")
_signature = functools.cache(inspect.signature)


def call_function(path: Path, name: str, arguments: Arguments, keywords: Keywords) -> Value:
    if model := distributed.CALLS.get(name):
        try:
            _signature(model).bind(path, *arguments, **keywords)
        except TypeError:
            raise Unsure(f"calls {name} with arguments that migrate does not know") from None
        return Value(model(path, *arguments, **keywords))
    if name.startswith("os.environ.") or name == "os.getenv":
        return Value(_call_environ(path, name.rpartition(".")[2], [each.term for each in arguments]))
    if name == "torch.save" and len(arguments) == 2 and arguments[1].term == ("buffer",):
        path.change(arguments[1], ("pickled", arguments[0].term))
        return Value(None)
    if name.endswith(".unwrap_model") and len(arguments) == 1:  # timm's. Its buffers are all that is used.
        return path.value(("attr", arguments[0].term, "module"))
    given, named = [each.term for each in arguments], {key: each.term for key, each in keywords.items()}
    for rules in (_builtin, _tensor_function):
        if (term := rules(path, name, given, named)) is not NotImplemented:
            return path.value(term, refuse_change if name in _SHARE_ELEMENTS else None)
    called = terms.call(("name", name), given, named)
    if _FINDS_AN_ADDRESS.fullmatch(name) or (name.startswith("subprocess.") and _asks_for_hosts(called)):
        return Value(("local", called))
    if _is_message(name, given, named):
        path.cause(MESSAGE)
    elif not _PURE.fullmatch(name):
        return unknown_call(path, called, [*arguments, *keywords.values()])
    return Value(called)


def refuse_change(new: Term) -> None:
    raise Unsure("changes a value that is also in a list or a dict")


def unknown_call(path: Path, called: Term, arguments: Arguments) -> Value:
    path.cause(called if path.tracks_gradients else ("without gradients", called))
    for argument in arguments:
        if argument.term == EMPTY_LIST:
            argument.term = FILLED
    return Value(called)


def _asks_for_hosts(called: Term) -> bool:
    words = " ".join(part for part in terms.walk(called) if isinstance(part, str))
    return "scontrol" in words and "hostname" in words


def _is_message(name: str, given: list[Term], named: dict[str, Term]) -> bool:
    """A `print` that passes on the caller's arguments is the function's purpose, and no mere message."""
    if name == "print":
        is_plain = named.keys() <= {"flush", "sep"}
        return is_plain and ("star", terms.ARGS) not in given
    return name in ("warnings.warn", "logging.warning", "loguru.logger.warning")


def _call_environ(path: Path, method: str, given: list[Term]) -> Term:
    match method, given:
        case ("get" | "getenv", [name, *default]):
            text = job.variable(path, name)
            return default[0] if text is None and default else text
        case ("setdefault", [name, default]):
            if job.variable(path, name) is None:
                job.set_variable(path, name, default)
            return job.variable(path, name)
        case ("update", [("dict", *pairs)]):
            for name, text in pairs:
                job.set_variable(path, name, text)
            return None
    raise Unsure(f"calls os.environ.{method}")


def _builtin(path: Path, name: str, given: list[Term], named: dict[str, Term]) -> Term:
    if name == "dict" and not given:
        return ("dict", *named.items())
    if named:
        return NotImplemented
    items = containers.known_items(given[0]) if given else None
    match name, given:
        case "int", [str(digits)] if digits.isdecimal():
            return int(digits[:18])
        case "int", [("text", ("variable", _) as variable)]:
            return ("int", variable)
        case "int", [("text", whole) | whole] if isinstance(whole, int) or terms.is_whole(whole):
            return whole
        case "int", [("tensor", _) as tensor]:
            return _builtin(path, name, [terms.number(tensor)], named)
        case "int", [operand]:
            return ("int", operand)
        case "float", [operand]:
            return terms.number(operand)
        case "str", [operand]:
            return terms.text(operand)
        case "bool", [operand]:
            return is_true(path, operand)
        case "len", [operand]:
            return ("length", operand) if items is None else len(items)
        case "any" | "all", [_] if items is not None:
            return (any if name == "any" else all)(is_true(path, item) for item in items)
        case "list", []:
            return EMPTY_LIST
        case "list" | "tuple", [operand]:
            return ("for", *containers.any_element(operand)) if items is None else (name, *items)
        case "dict", [("zip", _, _) as pairs] if head(element := containers.any_element(pairs)[1]) == "tuple":
            return ("dict for", containers.any_element(pairs)[0], *element[1:])
        case ("range" | "sorted" | "enumerate", [_]) | ("zip", [_, *_]):
            return (name, *given)
        case "isinstance", [operand, kinds]:
            return path.choose(("isinstance", operand, kinds))
        case "hasattr", [owner, str(attribute)]:
            return _has_attribute(path, owner, attribute)
        case "getattr", [owner, str(attribute), *default]:
            if default and not _has_attribute(path, owner, attribute):
                return default[0]
            return ("attr", owner, attribute)
        case "sys.exit", _:
            raise Raises(on_purpose=True)
    return NotImplemented


def _has_attribute(path: Path, owner: Term, attribute: str) -> bool:
    place = ("attr", owner, attribute)
    answers = [False] if NO_OTHER_FIELDS in path.choices else [True, False]
    return place in path.changes or bool(path.choose(("has", place), answers))


def _tensor_function(path: Path, name: str, given: list[Term], named: dict[str, Term]) -> Term:
    if _BLANKS.fullmatch(name) or (name == "torch.ByteTensor" and named.keys() == {"size"}):
        return BLANK
    if given and is_bytes(given[0]) and _KEEP_BYTES.fullmatch(name):
        return given[0]
    axis = named.get("dim", given[1] if given[1:] else 0)
    match name, given:
        case "io.BytesIO", []:
            return ("buffer",)
        case "pickle.dumps", [operand]:
            return ("pickled", operand)
        case "pickle.loads" | "torch.load", [operand] if is_bytes(operand):
            return _unpickled(operand)
        case "torch.tensor" | "torch.as_tensor" | "torch.IntTensor" | "torch.LongTensor", [numbers]:
            path.uses_float64 |= named.get("dtype") in _FLOATS[-2:]
            return _tensor_of(numbers, named.get("dtype", name if name.endswith("Tensor") else None))
        case "torch.stack", [tensors, *_] if axis == 0:
            stacked = terms.copied(("stack", tensors))
            return stacked if path.tracks_gradients else terms.detached(stacked)
        case "torch.cat", [("list" | "tuple", tensor, ("blank",)), *_] if axis == 0:
            return tensor if is_bytes(tensor) else ("padded", tensor)
        case "torch.cat", [tensors, *_]:
            return ("cat", tensors, axis)
        case "torch.split", [tensor, lengths, *_]:
            return ("split", tensor, lengths)
        case "torch.atleast_1d", [tensor]:
            return ("1d", tensor)
        case "torch.device", [kind, index]:
            return ("device", terms.text(kind, ":", index))
        case "torch.device", [named_device]:
            return named_device if head(named_device) == "device" else ("device", named_device)
    return NotImplemented


def _unpickled(term: Term) -> Term:
    match term:
        case ("pickled", value):
            return value
        case ("theirs", ("pickled", value), group):
            return ("theirs", value, group)
    raise Raises  # It is one byte.


def _tensor_of(numbers: Term, dtype: Term) -> Term:
    items = containers.known_items(numbers) or [numbers]
    if dtype not in _FLOATS and not all(isinstance(item, int) or terms.is_whole(item) for item in items):
        return ("cast", numbers, dtype)
    if head(numbers) == "for" and numbers[2] == ("each", numbers[1]):
        return ("tensor", numbers[1])
    return ("tensor", terms.without(numbers, "number"))
