"""The real Judge and Link with many clients in one thread, and a count of what passes between them."""

import contextlib
import json
import resource
import selectors
import socket
import time
from dataclasses import dataclass

from rankwise.watch.judge import Judge
from rankwise.watch.link import Link
from rankwise.watch.state import State, encode

STACK = ("train.py:120 in <module>", "train.py:88 in train_epoch", "torch/nn/modules/linear.py:134 in forward")


def training(rank, **fields):
    """A typical heartbeat."""
    return State(rank, f"gpu-a{rank // 8:03}", 400_000 + rank, STACK, {"job": 1000}, {"0": 50_000}, **fields)


@dataclass
class Traffic:
    """At one judge, in both directions. A job has two."""

    messages: int = 0
    bytes: int = 0


class Bench:
    """Rank 0's judge, and a link for each rank. The ranks say only what `beat` is given."""

    def __init__(self, size, threshold=120):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(2 * size + 256, hard)), hard))
        self._selector, self._traffic = selectors.DefaultSelector(), Traffic()
        listener = socket.create_server(("127.0.0.1", 0), backlog=size)
        self.address = listener.getsockname()
        self.judge = Judge(listener, self._selector, 0, size, "token", threshold)
        judge_reads = self.judge._on_line
        self.judge._on_line = lambda link, line: (self._count(line), judge_reads(link, line))
        self.heard, self._polls, self.links = {}, {}, []
        for rank in range(size):
            link = Link(socket.create_connection(self.address), self._selector, self._on_line, lambda *_: None)
            link.send({"token": "token", "state": encode(training(rank))})
            self.links.append(link)
            self.heard[link] = []
            self.settle()

    def beat(self, states, ask=None):
        """Send these states as a Watcher would, and count them and all that they set off."""
        self._traffic = Traffic()
        for state in states:
            link = self.links[state.rank]
            link.send({"state": encode(state), "ask": ask, "poll": self._polls.get(link)})
        self.settle(quiet=0.05)
        self.judge.tick(time.monotonic())
        return self._traffic

    def settle(self, quiet=0):
        while events := self._selector.select(quiet):
            for key, _ in events:
                key.data()

    def close(self):
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()
        self._selector.close()

    def _count(self, line):
        self._traffic.messages += 1
        self._traffic.bytes += len(line) + 1

    def _on_line(self, link, line):
        self._count(line)
        message = json.loads(line)
        self.heard[link].append(message)
        self._polls[link] = message.get("poll", self._polls.get(link))


def traffic_per_beat(size):
    """What one judge handles when each of `size` healthy ranks beats once."""
    with contextlib.closing(Bench(size)) as bench:
        return bench.beat(map(training, range(size)))
