"""What the calls into torch.distributed, torch.cuda, mpi4py and rankwise mean."""

from collections.abc import Callable

from rankwise.migration.tracing import job, terms
from rankwise.migration.tracing.conditions import is_equal
from rankwise.migration.tracing.paths import MESSAGE, WAIT, Path, Raises, Unsure, Value
from rankwise.migration.tracing.terms import ANY, LOCAL_RANK, LOCAL_SIZE, RANK, SIZE, WORLD, Term, head

_NONE = Value(None)
_SUM = Value(("name", "torch.distributed.ReduceOp.SUM"))
_AVERAGE = ("name", "torch.distributed.ReduceOp.AVG")
_EXPORTS = {"RANK": RANK, "WORLD_SIZE": SIZE, "LOCAL_RANK": LOCAL_RANK, "LOCAL_WORLD_SIZE": LOCAL_SIZE}


def _communicate(path: Path, group: Value) -> tuple[Term, Term]:
    """The group and its size."""
    members, size = job.named_group(path, group.term), job.size_of(path, group.term)
    if size != 1:
        path.cause(WAIT if members is None else (*WAIT, members))
    return members, size


def _barrier(path: Path, group: Value = _NONE, device_ids: Value = _NONE) -> None:
    _communicate(path, group)


def _all_reduce(path: Path, tensor: Value, op: Value = _SUM, group: Value = _NONE, async_op: Value = _NONE) -> Term:
    _sum(path, tensor, op, group, "sum")
    return ("work",)


def _reduce(path: Path, tensor: Value, dst: Value, op: Value = _SUM, group: Value = _NONE) -> None:
    _sum(path, tensor, op, group, "sum" if is_equal(path, job.rank_in(path, group.term), dst.term) else "unreduced")


def _sum(path: Path, tensor: Value, op: Value, group: Value, kind: str) -> None:
    if op.term not in (_SUM.term, _AVERAGE):
        raise Unsure("reduces by something other than a sum")
    members, size = _communicate(path, group)
    if size != 1:
        total = terms.elementwise(lambda each: (kind, each, members), tensor.term)
        path.change(tensor, terms.operate("Div", total, size) if op.term == _AVERAGE else total)


def _gathered(path: Path, sent: Term, group: Value, *, is_tensor: bool) -> Term:
    members, size = _communicate(path, group)
    if size == 1:
        return ("list", terms.detached(sent) if is_tensor else sent)
    if not is_tensor:
        return ("for", ("range", size), ("theirs", sent, members))
    # Tensors are told apart from objects, since they need equal shapes and lose their gradient.
    plain = terms.without(sent, "detached", "copy")
    return ("for", ("range", size), terms.elementwise(lambda each: ("theirs", each, members), plain))


def _all_gather(path: Path, tensor_list: Value, tensor: Value, group: Value = _NONE, async_op: Value = _NONE) -> Term:
    path.change(tensor_list, _gathered(path, tensor.term, group, is_tensor=True))
    return ("work",)


def _all_gather_object(path: Path, object_list: Value, obj: Value, group: Value = _NONE) -> None:
    path.change(object_list, _gathered(path, obj.term, group, is_tensor=False))


def _gather(path: Path, tensor: Value, gather_list: Value = _NONE, dst: Value = _NONE, group: Value = _NONE) -> None:
    _keep_on(path, dst, group, gather_list, _gathered(path, tensor.term, group, is_tensor=True))


def _gather_object(
    path: Path, obj: Value, object_gather_list: Value = _NONE, dst: Value = _NONE, group: Value = _NONE
) -> None:
    _keep_on(path, dst, group, object_gather_list, _gathered(path, obj.term, group, is_tensor=False))


def _keep_on(path: Path, dst: Value, group: Value, output: Value, gathered: Term) -> None:
    if job.size_of(path, group.term) == 1 or is_equal(path, job.rank_in(path, group.term), dst.term or 0):
        if output.term is None:
            raise Raises
        path.change(output, gathered)


def _broadcast(path: Path, tensor: Value, src: Value, group: Value = _NONE) -> None:
    members, size = _communicate(path, group)
    if size != 1:
        path.change(tensor, ("sent by", src.term, terms.without(tensor.term, "detached"), members))


def _broadcast_object_list(path: Path, object_list: Value, src: Value = _NONE, group: Value = _NONE) -> None:
    members, size = _communicate(path, group)
    if head(object_list.term) != "list":
        raise Unsure("broadcasts a list whose items migrate cannot tell")
    if size != 1:
        path.change(object_list, ("list", *(("sent by", src.term or 0, own, members) for own in object_list.term[1:])))


def _new_group(path: Path, ranks: Value = _NONE, backend: Value = _NONE) -> Term:
    """A second group of all ranks, such as one on gloo for objects, carries the same values as the first."""
    job.named_group(path, None)
    return WORLD if ranks.term is None else ("group of", ranks.term, backend.term)


def _init_process_group(path: Path, backend: Value = _NONE, init_method: Value = _NONE, **options: Value) -> None:
    if job.has_group(path):
        raise Raises
    _join(path)
    given = {name: value.term for name, value in options.items() if name != "device_id"}
    for name, number in (("RANK", RANK), ("WORLD_SIZE", SIZE)):
        if name.lower() not in given:
            given[name.lower()] = _from_variable(path, name, number)
    path.cause(("join", ("dict", *{"backend": backend.term, "init_method": init_method.term, **given}.items())))


def _from_variable(path: Path, name: str, number: Term) -> Term:
    text = job.variable(path, name)
    if text is None:
        raise Raises
    expected = job.of_the_job(path, number)
    return expected if text == terms.text(expected) else text


def _join(path: Path) -> None:
    if job.launcher(path) is None:
        path.choose(job.PLACE, ["with one rank"])
    path.has_joined = True


def _rankwise_init(path: Path, **options: Value) -> None:
    path.cause(("join", ("dict", *((name, value.term) for name, value in options.items()))))
    _join(path)
    for name, number in _EXPORTS.items():
        job.set_variable(path, name, terms.text(job.of_the_job(path, number)))
    for name in job.ADDRESS:
        job.set_variable(path, name, ANY)


def _set_device(path: Path, device: Value) -> None:
    if not job.gpu_count(path):
        raise Raises
    path.cause(("select", device.term))


def _of_mpi(path: Path, number: Term) -> Term:
    if job.launcher(path) == "torchrun":  # MPI takes each such process for a job of its own.
        raise Raises
    return job.of_the_launcher(path, number)


def _mpi_broadcast(path: Path, obj: Value, root: Value = _NONE) -> Term:
    """It is no effect: the copies use it to pass on an address or a file, which each of our ranks finds itself."""
    return obj.term if _of_mpi(path, RANK) == 0 else ("from rank 0 over MPI",)


CALLS: dict[str, Callable[..., Term]] = {
    "torch.distributed.is_available": lambda path: True,
    "torch.distributed.is_initialized": job.has_group,
    "torch.distributed.get_rank": lambda path, group=_NONE: job.rank_in(path, group.term),
    "torch.distributed.get_world_size": lambda path, group=_NONE: job.size_of(path, group.term),
    "torch.distributed.get_backend": lambda path, group=_NONE: ("backend", job.named_group(path, group.term)),
    "torch.distributed.barrier": _barrier,
    "torch.distributed.all_reduce": _all_reduce,
    "torch.distributed.reduce": _reduce,
    "torch.distributed.all_gather": _all_gather,
    "torch.distributed.all_gather_object": _all_gather_object,
    "torch.distributed.gather": _gather,
    "torch.distributed.gather_object": _gather_object,
    "torch.distributed.broadcast": _broadcast,
    "torch.distributed.broadcast_object_list": _broadcast_object_list,
    "torch.distributed.new_group": _new_group,
    "torch.distributed.init_process_group": _init_process_group,
    "torch.cuda.is_available": lambda path: bool(job.gpu_count(path)),
    "torch.cuda.device_count": job.gpu_count,
    "torch.cuda.set_device": _set_device,
    "mpi4py.MPI.COMM_WORLD.Get_rank": lambda path: _of_mpi(path, RANK),
    "mpi4py.MPI.COMM_WORLD.Get_size": lambda path: _of_mpi(path, SIZE),
    "mpi4py.MPI.COMM_WORLD.bcast": _mpi_broadcast,
    "rankwise.migration.references.marks.any_messages": lambda path: path.cause(MESSAGE),
    "rankwise.init": _rankwise_init,
    "rankwise.rank": lambda path: job.of_the_launcher(path, RANK),
    "rankwise.world_size": lambda path: job.of_the_launcher(path, SIZE),
    "rankwise.local_rank": lambda path: job.of_the_launcher(path, LOCAL_RANK),
    "rankwise.local_size": lambda path: job.of_the_launcher(path, LOCAL_SIZE),
}
ATTRIBUTES: dict[str, Callable[[Path], Term]] = {
    "torch.distributed.group.WORLD": lambda path: WORLD,
    "torch.__version__": lambda path: ("torch version",),
    "mpi4py.MPI.COMM_WORLD.rank": lambda path: _of_mpi(path, RANK),
    "mpi4py.MPI.COMM_WORLD.size": lambda path: _of_mpi(path, SIZE),
    "os.name": lambda path: "posix",
    "rankwise.migration.references.marks.ANY": lambda path: ANY,
}
