"""The real collectives over a `Transport` that needs no process and no socket, with a count of what they send.

    results, traffic = run_ranks(256, lambda rank, group: rw.all_gather([rank], group=group))

Both functions redirect every collective of this process while they run.
"""

import collections
import queue
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

from rankwise.collectives import buffers, call
from rankwise.collectives.channel import Channel
from rankwise.collectives.wire import Wire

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


class InMemoryTransport:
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
    transports = [
        InMemoryTransport(rank, lambda *key: mailboxes.setdefault(key, queue.SimpleQueue())) for rank in range(size)
    ]
    with _channels_as_groups(), ThreadPoolExecutor(size) as pool:
        results = list(pool.map(lambda transport: body(transport.rank, _channel(transport, size)), transports))
    assert all(mailbox.empty() for mailbox in mailboxes.values()), "a message was never received"
    return results, [transport.traffic for transport in transports]


def run_among_twins(size, body):
    """Run `body(0, group)` as one of `size` ranks that all pass the same: what it sends is also what it receives.

    For a small call that is exact, at sizes that are too large for threads. Gives the result and the Traffic.
    """
    mailboxes = collections.defaultdict(queue.SimpleQueue)
    transport = InMemoryTransport(0, lambda sender, receiver, tag: mailboxes[tag])
    with _channels_as_groups():
        return body(0, _channel(transport, size)), transport.traffic


def _channel(transport, size):
    return Channel(Wire(transport, (), _SECONDS), "in memory", transport.rank, range(size), range(size))


def _channels_as_groups():
    return mock.patch.object(call, "channel_for", lambda group, name: group)
