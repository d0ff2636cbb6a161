"""A thread whose call has failed asks the monitor why, and waits a few seconds for the answer."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from rankwise.activity import Activity, Operation, WaitId
from rankwise.errors import Cause
from rankwise.stacks import labelled
from rankwise.timeouts import Deadline


@dataclass(eq=False)
class _Question:
    describe: Callable[[], Operation]
    """Gives the call that has failed. Only the monitor's thread may call it."""
    operation: Operation | None = None
    cause: Cause | None = None
    is_closed: threading.Event = field(default_factory=threading.Event)


class Questions:
    """`ask` is for any thread, and the rest for the monitor's. `wake` wakes that thread."""

    def __init__(self, activity: Activity, seconds_to_answer: float, wake: Callable[[], None]) -> None:
        self._activity, self._seconds_to_answer, self._wake = activity, seconds_to_answer, wake
        self._asked: list[_Question] = []
        self._serials = itertools.count(-1, -1)  # The probe's are positive.
        self.can_be_answered = False
        """While the monitor's thread runs."""

    @labelled("asking the monitor")
    def ask(self, describe: Callable[[], Operation]) -> Cause | None:
        question, deadline = _Question(describe), Deadline(self._seconds_to_answer)
        try:
            self._asked.append(question)
            self._wake()
            while self.can_be_answered and deadline.left > 0 and not question.is_closed.wait(0.25):
                pass
        finally:
            self._asked.remove(question)
        return question.cause

    @property
    def are_waiting(self) -> bool:
        return bool(self._asked)

    @property
    def failed_calls(self) -> list[Operation]:
        return [question.operation for question in self._asked.copy() if question.operation]

    def review(self) -> bool:
        """Describe the new ones, and answer those whose group has a known failure. Whether any new one is left."""
        has_new = False
        for question in self._asked.copy():
            is_new = question.operation is None
            if question.operation is None:
                question.operation = replace(question.describe(), serial=next(self._serials))
            if cause := self._activity.failures.get(question.operation.group):
                self._close(question, question.operation, cause)
            elif is_new:
                has_new = True
        return has_new

    def answer(self, wait: WaitId, cause: Cause) -> None:
        for question in self._asked.copy():
            if question.operation and question.operation.identity == wait:
                self._close(question, question.operation, cause)

    def give_up(self) -> None:
        """No answer will come, so nobody should wait for one."""
        for question in self._asked.copy():
            if question.operation:
                question.is_closed.set()

    def _close(self, question: _Question, operation: Operation, cause: Cause) -> None:
        if operation.group and operation.surely_waits:  # The group's first cause is the one that stays.
            cause = self._activity.failures.setdefault(operation.group, cause)
        question.cause = cause
        question.is_closed.set()
