"""The roll call: every process puts a join request in the store, and rank 0 answers with assignments or a fault.

A store can outlive a job (torchrun keeps one across restarts), and no launcher offers a number that tells
attempts apart. So rank 0 opens a new *round* each time. A process that finds itself in an old round, whose
verdict was not made for its ticket, moves on to the next. All values are JSON; nothing is unpickled.
Whoever can reach the store can write in it, so a tag shows that a value comes from a holder of the key.

    rounds              how many were opened
    R/open              round R exists: rank 0's nonce, and a tag
    R/tickets           how many processes came
    R/request/T         what the one with ticket T said, and a tag
    R/stranger          the rank and the host of a process that has another key
    R/verdict           {"tickets": how many it covers, "fault": a message or null}
    R/assignment/RANK   the answer for that rank, whom it was given to, the rank that it ends up as, and a tag
    R/nodes             the ranks of each node
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import torch.distributed as dist

from rankwise.errors import LaunchError
from rankwise.keys import HOW_TO_SHARE, Key, nonce
from rankwise.launchers.detection import Doubt
from rankwise.messages import notify, printable
from rankwise.rendezvous import assignment
from rankwise.rendezvous.assignment import JoinRequest, RankAssignment, absentees, arrange, contradiction, duplicates
from rankwise.rendezvous.devices import DeviceRequest
from rankwise.rendezvous.routes import Hint
from rankwise.rendezvous.store import StoreConnection, lookout
from rankwise.timeouts import NOTICE_AFTER, Deadline

# After a fault, how long rank 0 waits for another arrival, so that late ranks get the error too.
_SECONDS_FOR_LATE_RANKS = 2.0


class Admission(NamedTuple):
    assignment: RankAssignment
    store: dist.Store
    """Holds no key of any earlier attempt."""
    key: Key
    """This attempt's alone."""
    rank: int
    """The one that it came as, unless the user has numbered all processes in another order."""
    notices: Sequence[str] = ()


@dataclass
class Progress:
    """How far an attendee has come, for whoever has to explain its silence."""

    in_open_round: bool = False
    has_met_another_key: bool = False


def lead(
    store: dist.Store,
    request: JoinRequest,
    key: Key,
    deadline: Deadline,
    launcher: str = "",
    hint: Callable[[], Hint | None] = lambda: None,
    doubt: Doubt | None = None,
) -> Admission:
    """Rank 0's part. `hint` is asked once it has waited for the others."""
    number = store.add("rounds", 1)
    this_round = _round(store, number)
    own_nonce = nonce()
    this_round.set("open", f"{own_nonce} {key.tag('open', own_nonce)}")
    # Release whoever waits in the last round, should its leader have died without a verdict.
    _round(store, number - 1).compare_set("verdict", "", json.dumps({"tickets": 0, "fault": None}))
    arrivals = _Arrivals(this_round, key.derive(own_nonce), request)
    requests = arrivals.requests
    try:
        _collect(arrivals, deadline, hint, doubt)
        numbered = assignment.in_the_users_order(requests)
        result = arrange(numbered)
    except LaunchError as fault:
        this_round.set("verdict", json.dumps({"tickets": arrivals.tickets, "fault": str(fault)}))
        wait_until_fault_is_read(this_round, len(requests) - 1)
        raise
    answers = {}
    for came, own in zip(requests, numbered, strict=True):
        answer = [vars(result.assignments[own.rank]), own.host, own.pid, own.rank]
        answers[f"assignment/{came.rank}"] = json.dumps([*answer, arrivals.key.tag(came.nonce, answer)])
    answers["nodes"] = json.dumps(result.nodes)
    answers["verdict"] = json.dumps({"tickets": arrivals.tickets, "fault": None})
    this_round.multi_set(list(answers), list(answers.values()))  # type: ignore[attr-defined]
    notices = assignment.notices_of_leftovers(numbered, result.assignments, launcher)
    for notice in notices + result.notices:
        notify(notice)
    return Admission(result.assignments[numbered[0].rank], this_round, arrivals.key, numbered[0].rank, notices)


def attend(
    store: dist.Store,
    request: JoinRequest,
    key: Key,
    deadline: Deadline,
    progress: Progress,
    connection: StoreConnection,
) -> Admission:
    """The part of every other process. It blocks in the store, so the caller keeps the deadline."""
    number, request = max(1, store.add("rounds", 0)), replace(request, nonce=nonce())
    while True:
        this_round = _round(store, number)
        leaders_nonce, _, tag = this_round.get("open").decode("latin-1").partition(" ")
        if not key.has_made(tag, "open", leaders_nonce):
            if connection.is_ours or not this_round.check(["verdict"]):
                this_round.set("stranger", f"rank {request.rank} ({request.host})")
                raise LaunchError(describe_other_key(key))
            number, progress.has_met_another_key = number + 1, True  # In anyone else's store, it may be an old round.
            continue
        progress.in_open_round, round_key = True, key.derive(leaders_nonce)
        ticket, text = this_round.add("tickets", 1), json.dumps(asdict(replace(request, patience=deadline.left)))
        this_round.set(f"request/{ticket}", f"{round_key.tag(ticket, text)} {text}")
        verdict = json.loads(this_round.get("verdict"))
        if ticket <= verdict["tickets"]:
            break
        progress.in_open_round = False
        number += 1
        if connection.is_ours:  # In anyone else's store, old rounds may have had ranks on any host.
            _refuse_if_rank_is_taken(this_round, request)
            _wait_until_open(_round(store, number), connection, deadline)
    if verdict["fault"]:
        this_round.add("heard", 1)
        if connection.served_here:
            wait_until_fault_is_read(this_round, verdict["tickets"])
        raise LaunchError(verdict["fault"])
    *answer, tag = json.loads(this_round.get(f"assignment/{request.rank}"))
    if not round_key.has_made(tag, request.nonce, answer):
        raise LaunchError("The answer in the job's store was not made for this process by a holder of the key.")
    return Admission(RankAssignment(**answer[0]), this_round, round_key, answer[3])


def describe_other_key(key: Key) -> str:
    return (
        f"This process has {key.source}, and rank 0 has another, so it cannot join. If that is someone else's job, "
        f"set another MASTER_PORT. {HOW_TO_SHARE}"
    )


def read_nodes(this_round: dist.Store) -> list[list[int]]:
    """The ranks of each node. Only on demand, as it costs every rank a list of all ranks."""
    return list(json.loads(this_round.get("nodes")))


def _round(store: dist.Store, number: int) -> dist.Store:
    return dist.PrefixStore(str(number), store)


def _wait_until_open(next_round: dist.Store, connection: StoreConnection, deadline: Deadline) -> None:
    """Rank 0 may still be in the previous script. A call that waits in torch logs pages when that ends."""
    with lookout(connection) as is_open:
        while deadline.left > 0:
            if not is_open():
                raise dist.DistNetworkError("The store has closed.")
            if next_round.check(["open"]):
                return
            time.sleep(deadline.pause)


class _Arrivals:
    """What rank 0 has read in its round. A request without the key's tag is passed over."""

    def __init__(self, this_round: dist.Store, key: Key, own: JoinRequest) -> None:
        self.key, self.requests, self.tickets, self.stranger = key, [own], 0, ""
        self._round = this_round

    def read_new(self) -> list[JoinRequest]:
        tickets = range(self.tickets + 1, self._round.add("tickets", 0) + 1)
        names = [f"request/{ticket}" for ticket in tickets]
        if not names or not self._round.check(names):
            return []
        values = (value.decode("latin-1").partition(" ") for value in self._round.multi_get(names))
        pairs = zip(tickets, values, strict=True)
        new = [_read_request(text) for ticket, (tag, _, text) in pairs if self.key.has_made(tag, ticket, text)]
        self.tickets = tickets[-1]
        self.requests += new
        return new

    def tell_of_stranger(self) -> None:
        """It may be another user's process, so it ends nothing."""
        if not self.stranger and self._round.check(["stranger"]):
            who = printable(self._round.get("stranger").decode(errors="replace"))
            self.stranger = f"A process has come as {who} with another key, and was turned away. {HOW_TO_SHARE}"
            notify(f"a{self.stranger[1:]}")


def _collect(arrivals: _Arrivals, deadline: Deadline, hint: Callable[[], Hint | None], doubt: Doubt | None) -> None:
    """Read requests until all have come, or until waiting longer cannot help."""
    requests = arrivals.requests
    give_up_at, last_arrival = deadline.seconds, deadline.elapsed
    expected, came, fault = requests[0].size, {requests[0].rank}, None

    def describe_wait() -> str:
        found = doubt or hint()
        return absentees(requests) + (f". {found.text}" if found else "")

    while len(came) < expected:
        now = deadline.elapsed
        if new := arrivals.read_new():
            came.update(request.rank for request in new)
            last_arrival, fault = now, None
            expected = max(expected, *(request.size for request in new))
            give_up_at = min(give_up_at, now + min(request.patience for request in new))
            continue
        arrivals.tell_of_stranger()
        if now - last_arrival > _SECONDS_FOR_LATE_RANKS or now > give_up_at:
            if fault is None:  # Only once after each arrival, as it reads every request.
                fault = contradiction(requests) or ""
            if fault:
                raise LaunchError(fault)
        # A process that is not its task's only one, or that is of another step, shows that something starts more.
        if doubt and now >= doubt.seconds and all(each.task_rank == each.rank for each in requests[1:]):
            raise LaunchError(f"After {now:.0f} s, nothing has started {absentees(requests)}.")
        found = hint() if now >= min(NOTICE_AFTER, give_up_at) else None
        if found and found.is_certain and all(request.host == requests[0].host for request in requests):
            raise LaunchError(found.text)
        why = f" {text}" if (text := arrivals.stranger or (found and found.text)) else ""
        if now > give_up_at:
            raise LaunchError(
                f"The startup_timeout passed without {absentees(requests)}.{why} Check that the missing "
                "processes started and reach rankwise.init(), or allow more time with RANKWISE_STARTUP_TIMEOUT."
            )
        deadline.still_waiting(describe_wait)
        time.sleep(min(0.1, 0.0002 + deadline.elapsed / 20))


def _read_request(value: str) -> JoinRequest:
    try:
        fields = json.loads(value)
        return JoinRequest(**{**fields, "device": DeviceRequest(**fields["device"])})
    except (ValueError, TypeError, KeyError):
        raise LaunchError(
            "A process sent a join request that cannot be read. Install the same version of rankwise on every host."
        ) from None


def wait_until_fault_is_read(this_round: dist.Store, attendees: int) -> None:
    """Keep the store alive until all have read the fault."""
    deadline = Deadline(5)
    while this_round.add("heard", 0) < attendees and deadline.left > 0:
        time.sleep(0.01)


def _refuse_if_rank_is_taken(this_round: dist.Store, request: JoinRequest) -> None:
    """Tell a late duplicate from a rank that is early for the next round, or for the next script."""
    import psutil

    if this_round.check([f"assignment/{request.rank}"]):
        _, host, pid, *_ = json.loads(this_round.get(f"assignment/{request.rank}"))
        if host != request.host or (pid != request.pid and psutil.pid_exists(pid)):
            raise LaunchError(duplicates([(request.rank, host, pid), (request.rank, request.host, request.pid)]))
    elif this_round.check(["nodes"]):
        size = sum(map(len, read_nodes(this_round)))
        raise LaunchError(
            f"This is rank {request.rank} of {request.size}, but the job at this address has formed with world "
            f"size {size}. If it is another job, give each job its own MASTER_PORT."
        )
