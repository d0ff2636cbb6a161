"""The real collectives over a `Backend` that needs no process and no socket, with a count of what they send.

results, traffic = run_ranks(256, lambda rank, group: rw.all_gather([rank], group=group))
"""

import collections
import queue
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace

from rankwise.collectives import buffers
from rankwise.comm.communicator import Communicator
from rankwise.comm.transport import Transport
from rankwise.monitor.activity import Activity

_SECONDS = 120


@dataclass
class Traffic:
    """Of one rank."""

    rounds: int = 0
    """The longest chain of messages, each sent after the one before had arrived, that ends at this rank."""
    messages: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    peers: set[int] = field(default_factory=set)


class InMemoryBackend:
    """`mailbox(sender, receiver, tag)` is the queue for those messages."""

    def __init__(self, rank, mailbox):
        self.rank, self.mailbox, self.traffic = rank, mailbox, Traffic()

    def send(self, tensors, peer, tag):
        data = buffers.read(*tensors)
        self.traffic.messages += 1
        self.traffic.bytes_sent += len(data)
        self.traffic.peers.add(peer)
        self.mailbox(self.rank, peer, tag).put((self.traffic.rounds + 1, data))
        return SimpleNamespace(wait=lambda timeout=None: None)

    def recv(self, tensors, peer, tag):
        def wait(timeout=None):
            rounds, data = self.mailbox(peer, self.rank, tag).get(timeout=_SECONDS)
            buffers.write(*tensors, 0, data)  # It raises if the message does not fit.
            self.traffic.rounds = max(self.traffic.rounds, rounds)
            self.traffic.bytes_received += len(data)

        self.traffic.peers.add(peer)
        return SimpleNamespace(wait=wait)


def run_ranks(size, body):
    """Run `body(rank, group)` on a thread for each rank. Gives the results and the Traffic, by rank."""
    mailboxes = {}
    backends = [
        InMemoryBackend(rank, lambda *key: mailboxes.setdefault(key, queue.SimpleQueue())) for rank in range(size)
    ]
    with ThreadPoolExecutor(size) as pool:
        results = list(pool.map(lambda backend: body(backend.rank, _communicator(backend, size)), backends))
    assert all(mailbox.empty() for mailbox in mailboxes.values()), "a message was never received"
    return results, [backend.traffic for backend in backends]


def run_among_twins(size, body):
    """Run `body(0, group)` as one of `size` ranks that all pass the same: what it sends is also what it receives.

    For a small call that is exact, at sizes that are too large for threads. Gives the result and the Traffic.
    """
    mailboxes = collections.defaultdict(queue.SimpleQueue)
    backend = InMemoryBackend(0, lambda sender, receiver, tag: mailboxes[tag])
    return body(0, _communicator(backend, size)), backend.traffic


def _communicator(backend, size):
    return Communicator(
        "in memory", backend.rank, range(size), Activity(), lambda: Transport(backend), lambda: _SECONDS
    )
