"""Collectives that carry no data: meeting, deciding, and proving that the ranks hold the same."""

import hashlib
import marshal
import operator
from datetime import timedelta

from rankwise.collectives.fingerprints import fingerprints
from rankwise.collectives.groups import Group, run, uncompiled
from rankwise.comm.call import Call
from rankwise.comm.headers import DisagreementError
from rankwise.timeouts import to_seconds


@uncompiled
def barrier(name: str | None = None, *, timeout: float | timedelta | None = None, group: Group | None = None) -> None:
    """Wait until every rank is here. Different names are a mismatch.

    After `timeout` it raises a PeerError that names the late ranks. It does not wait for queued GPU work.
    """

    def meet(call: Call) -> None:
        if timeout is not None:
            call.timeout = to_seconds(timeout, "timeout")
        call.meet()

    run("barrier" if name is None else f'barrier("{name}")', group, meet)


@uncompiled
def any_rank(flag: object, *, group: Group | None = None) -> bool:
    """Whether `flag` is true on at least one rank. Every rank must call this.

    >>> any_rank(loss.isnan())  # only rank 2 has a NaN
    True                        # on every rank
    """
    return run("any_rank", group, lambda call: call.combine(bool(flag), operator.or_))


@uncompiled
def all_ranks(flag: object, *, group: Group | None = None) -> bool:
    """Whether `flag` is true on every rank. Every rank must call this.

    >>> all_ranks(batch is not None)  # rank 2 has run out of data
    False                             # on every rank
    """
    return run("all_ranks", group, lambda call: call.combine(bool(flag), operator.and_))


@uncompiled
def assert_same(value: object, *, group: Group | None = None) -> None:
    """Raise a MismatchError that names the first path at which the ranks' values differ, if they do.

    Tensors are compared bit for bit, and a model by its `state_dict`. Only digests travel.

    >>> assert_same({"config": vars(args), "model": model})
    """
    run("assert_same", group, lambda call: _compare(call, fingerprints(value)))


def _compare(call: Call, own: dict[str, str]) -> None:
    digest = hashlib.sha256(marshal.dumps(sorted(own.items()), 2)).digest()
    if len(call.agree(digest).forms) == 1:
        return
    versions = [marshal.loads(form) for form in call.agree(marshal.dumps(own, 2)).forms]
    for path in (path for version in versions for path in version):
        passed = {variant: version.get(path, "missing") for variant, version in enumerate(versions)}
        if len(set(passed.values())) > 1:
            raise DisagreementError(f"{path} differs", passed, "Give every rank the same, or broadcast one rank's.")
