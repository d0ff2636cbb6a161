"""The real collectives over a `Backend` that needs no process and no socket, with a count of what they send.

results, traffic = run_ranks(256, lambda rank, group: rw.all_gather([rank], group=group))
"""

import collections
import marshal
import queue
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace

from rankwise.activity import Activity
from rankwise.collectives import buffers
from rankwise.comm.communicator import Communicator
from rankwise.comm.transport import Streams, Transport
from rankwise.keys import FRAME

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
            rounds, data = self.take(peer, tag)
            buffers.write(*tensors, 0, data)  # It raises if the message does not fit.
            self.traffic.rounds = max(self.traffic.rounds, rounds)
            self.traffic.bytes_received += len(data)

        self.traffic.peers.add(peer)
        return SimpleNamespace(wait=wait)

    def take(self, peer, tag):
        return self.mailbox(peer, self.rank, tag).get(timeout=_SECONDS)


class Twins(InMemoryBackend):
    """What a rank sends is what it receives. Combined values come for the ranges of ranks that the peer would have."""

    def __init__(self, rank, size, mailbox):
        super().__init__(rank, mailbox)
        self.size = size

    def take(self, peer, tag):
        rounds, data = super().take(peer, tag)
        data = data[FRAME.size :]
        if data[0] & 0x7F == ord(")"):  # How marshal begins a short tuple.
            heading, partials = marshal.loads(data)
            ranges = self._ranges(peer, (peer - self.rank) % self.size)
            values = [marshal.loads(marshal.dumps(partials[-1][2])) for _ in ranges]  # So that they share no parts.
            data = marshal.dumps((heading, [(*each, value) for each, value in zip(ranges, values, strict=True)]))
            data += bytes(-(FRAME.size + len(data)) % 64)  # As a real one is sent.
        return rounds, _sign(data)

    def _ranges(self, first, count):
        """The nodes of the binary tree over the ranks that cover `count` of them."""
        ranges = []
        while count:
            width = min(first & -first or self.size, 1 << count.bit_length() - 1)
            ranges.append((first, first + width))
            first, count = (first + width) % self.size, count - width
        return sorted(ranges)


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
    """Run `body(1, group)` as one of `size` ranks that all pass the same. Gives the result and the Traffic.

    It is for a small call and a power of two that is too large for threads. Rank 1 is the one that receives most.
    """
    mailboxes = collections.defaultdict(queue.SimpleQueue)
    backend = Twins(1, size, lambda sender, receiver, tag: mailboxes[tag])
    return body(1, _communicator(backend, size)), backend.traffic


def _sign(message):
    return FRAME.pack(b"", len(message)) + message


def _communicator(backend, size):
    """Its tags have their length, and prove nothing: a twin's message is not the one that was signed."""
    streams = dict.fromkeys(range(size), SimpleNamespace(sign=_sign, verify=lambda signed: signed[FRAME.size :]))
    transport = Transport(backend, Streams(streams, streams))
    return Communicator("in memory", backend.rank, range(size), Activity(), lambda: transport, lambda: _SECONDS)
