"""What a repo does with the `args` that it joins with. Ours sets more of its fields than a copy, and reads more."""

import ast
from collections.abc import Iterator

from rankwise.migration.comparison import Evidence
from rankwise.migration.source import Source, last_name
from rankwise.migration.uses import Site, Uses

_SERIALISERS = ("json.dump", "json.dumps", "yaml.dump", "yaml.safe_dump")
_NUMBERS = ("gpu", "local_rank", "rank")


def objections(uses: Uses, evidence: Evidence) -> Iterator[str]:
    """Against replacing `init_distributed_mode`."""
    passed = {ast.unparse(each) for _, call in uses.calls("init_distributed_mode") for each in call.args}
    owners = {"args", *(last_name(each) for each in passed if last_name(each).isidentifier())}
    for field in sorted(evidence.extra_fields):
        for site in _noticing(uses, owners, field):
            yield f"the drop-in also sets args.{field}, which {site} may notice"
    if evidence.makes_a_torch_device:
        for site, _ in _options(uses, "device"):
            yield f"it makes args.device a torch.device, and the drop-in keeps the string from {site}"
    for site, default in _options(uses, "world_size"):
        if isinstance(default, int) and default > 1:
            yield f"{site} gives args.world_size the default {default}, and the drop-in needs 1 or the launcher's size"
    if "world_size" in evidence.extra_fields and any(default == 1 for _, default in _options(uses, "world_size")):
        for site, default in _options(uses, "dist_url"):
            if isinstance(default, str) and default.startswith(("tcp://", "file://")):
                yield f"{site} gives args.dist_url a default with which the drop-in makes a group even for one process"


def _options(uses: Uses, field: str) -> Iterator[tuple[Site, object]]:
    """The parsers' options for that field, with their defaults, in the scripts that join."""
    flags = {f"--{field}", f"--{field.replace('_', '-')}"}
    for source in uses.repo.mentioning(f"--{field.replace('_', '[_-]')}\\b"):
        if _is_for_another_script(source):
            continue
        for dotted, call in source.calls():
            if last_name(dotted) == "add_argument" and flags & {getattr(each, "value", None) for each in call.args}:
                default = next((each.value for each in call.keywords if each.arg == "default"), None)
                yield Site(source, call), default.value if isinstance(default, ast.Constant) else None


def _is_for_another_script(source: Source) -> bool:
    return b"__main__" in source.content and b"init_distributed_mode" not in source.content


def _noticing(uses: Uses, owners: set[str], field: str) -> Iterator[Site]:
    """Where the program may go another way, now that the field is set."""
    for site in uses.sites(field, rf"(?:{'|'.join(sorted(owners))})(?:\.|, *.){field}"):
        match site.node, next(site.source.ancestors(site.node)):
            case ast.Attribute(owner, _, ast.Load()), _ if last_name(ast.unparse(owner)) in owners:
                if _notices(site.source, site.node, field):
                    yield site
            case ast.Constant(), ast.Call(ast.Name("hasattr" | "getattr"), [owner, *_]):
                if last_name(ast.unparse(owner)) in owners and field in _NUMBERS:
                    yield site
    if field == "gpu":  # A lone copy leaves the user's choice alone.
        yield from (site for site, _ in _options(uses, "gpu"))
    if field == "device" and not any(_options(uses, "device")):  # Ours adds a torch.device, which is no JSON.
        whole = {text for owner in owners for text in (f"vars({owner})", f"{owner}.__dict__")}
        for source in uses.repo.mentioning(word="init_distributed_mode"):
            calls = (call for dotted, call in source.calls() if dotted in _SERIALISERS)
            yield from (Site(source, call) for call in calls if whole & {*map(ast.unparse, call.args)})


def _notices(source: Source, node: ast.AST, field: str) -> bool:
    """`device` gains an index. The numbers stop being None or -1. The counts replace the parser's."""
    parent = next(source.ancestors(node))
    if field == "device":
        return _needs_a_bare_device(source, node, parent)
    if field in _NUMBERS and isinstance(parent, ast.Compare):
        is_ordered = field != "rank" and not isinstance(parent.ops[0], ast.Eq | ast.NotEq)
        return is_ordered or any(unset in ast.unparse(parent) for unset in ("None", "-1"))
    return field in ("n_gpu", "cpu_cont")


def _needs_a_bare_device(source: Source, node: ast.AST, parent: ast.AST) -> bool:
    match parent:
        case ast.Assign([ast.Name(alias)]) if isinstance(node, ast.Attribute):
            reads = (
                each for each in source.nodes_with(alias) if isinstance(each, ast.Name) and each.lineno > node.lineno
            )
            return any(_needs_a_bare_device(source, each, next(source.ancestors(each))) for each in reads)
        case ast.Compare(left, [operator, *_]):
            return "cuda" in ast.unparse(parent) and (left is node or not isinstance(operator, ast.In | ast.NotIn))
        case ast.keyword("device_type") | ast.BinOp() | ast.Subscript():
            return True
        case ast.FormattedValue():
            return f"{ast.unparse(node)}}}:" in ast.unparse(next(source.ancestors(parent)))
        case ast.Call(function, [first, *more]) if first is node:
            name = last_name(source.dotted(function))
            return name in ("autocast", "GradScaler") or (name == "device" and bool(more))
    return False
