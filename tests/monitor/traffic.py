"""The real Coordinator with many clients in one thread, and a count of what passes between them."""

import contextlib
import resource
import socket
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

from rankwise.monitor.coordinator import Coordinator
from rankwise.monitor.protocol import Beat, Command, Greeting, RankState, Thread, decode
from rankwise.monitor.sockets import EventLoop, Link, accept_all

STACK = ("train.py:120 in <module>", "train.py:88 in train_epoch", "torch/nn/modules/linear.py:134 in forward")
JOB = "rankwise/job"


def training(rank, calls=1000, **fields):
    """A typical heartbeat."""
    started = {JOB: calls, "0/1c291ca3": 50_000}
    threads = [Thread(140_000_000_000_000, STACK)]
    return RankState(rank, f"gpu-a{rank // 8:03}", 400_000 + rank, threads, started=started, **fields)


@dataclass
class Traffic:
    """At one coordinator, in both directions. A job has two."""

    messages: int = 0
    bytes: int = 0


class Bench:
    """Rank 0's coordinator, and a link for each rank. The ranks say only what `beat` is given, at the time `now`."""

    def __init__(self, size, threshold=120):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(2 * size + 256, hard)), hard))
        self.now, self._traffic, self.loop = 0, Traffic(), EventLoop()
        self.loop.clock = SimpleNamespace(read=lambda: self.now, suspended=0)
        self.coordinator = Coordinator(self.loop, 0, size, "token", threshold)
        roster, listener = self.coordinator.roster, socket.create_server(("127.0.0.1", 0), backlog=size)
        self.address = listener.getsockname()
        self.loop.add(listener, lambda: accept_all(listener, roster.adopt))
        roster_reads = roster._on_line
        mock.patch.object(roster, "_on_line", lambda link, line: (self._count(line), roster_reads(link, line))).start()
        self.ranks_port = socket.create_server(("127.0.0.1", 0))
        self._ranks_address = self.ranks_port.getsockname()
        self.heard, self._polls, self.links = {}, {}, {}
        for rank in range(size):
            self.connect(rank)

    def connect(self, rank):
        link = self.links[rank] = Link(socket.create_connection(self.address), self.loop, self._on_line, lambda _: None)
        link.send(Beat(training(rank), greeting=Greeting("token", *self._ranks_address)))
        self.heard[link] = []
        self.settle()

    def beat(self, states):
        """Send these states as a Monitor would, and count them and all that they set off."""
        self._traffic = Traffic()
        for state in states:
            link = self.links[state.rank]
            link.send(Beat(state, self._polls.pop(link, 0)))
        self.tick()
        return self._traffic

    def tick(self):
        self.settle(quiet=0.02)
        self.coordinator.tick()
        self.settle(quiet=0.02)

    def settle(self, quiet=0):
        while self.loop.run_once(quiet):
            pass

    def close(self):
        self.ranks_port.close()
        self.loop.close()

    def _count(self, line):
        self._traffic.messages += 1
        self._traffic.bytes += len(line) + 1

    def _on_line(self, link, line):
        self._count(line)
        message = decode(Command, line)
        self.heard[link].append(message)
        if message.poll:
            self._polls[link] = message.poll


def traffic_per_beat(size):
    """What one coordinator handles when each of `size` healthy ranks beats once."""
    with contextlib.closing(Bench(size)) as bench:
        return bench.beat(map(training, range(size)))
