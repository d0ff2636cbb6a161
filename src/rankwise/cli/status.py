"""`rankwise status`: find a job in the status folder, ask it for fresh facts, and show them. It loads no torch."""

import contextlib
import dataclasses
import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from rankwise.errors import RankwiseError
from rankwise.messages import duration, printable, table
from rankwise.monitor import overview, status_files, times
from rankwise.monitor.overview import Exit, PastAttempt, describe_places, has_stalled, with_attempts, with_exit
from rankwise.monitor.status_files import StatusFile
from rankwise.timeouts import Deadline, within

_MOST_SECONDS_OVERDUE = 30.0  # A job whose next write is later than this is not asked.
_MOST_LISTED = 20
_SECONDS_FOR_THE_FOLDER = 2.0  # Its server may be what the job waits for.

Result = TypeVar("Result")


class Record(NamedTuple):
    """What a job's folder holds."""

    path: Path
    entries: Sequence[StatusFile]
    damage: str = ""
    """Why one of its files cannot be read."""

    @property
    def id(self) -> str:
        return self.path.name.removeprefix("job-")

    @property
    def best(self) -> StatusFile:
        """A coordinator that has seen the end knows more, whatever the other wrote later."""
        return max(self.entries, key=lambda entry: (entry.overview.state != "running", entry.written))

    def age(self, now: float) -> float:
        return max(0.0, now - self.best.written)

    def may_answer(self, now: float) -> bool:
        limits = (entry.written + 2 * entry.interval for entry in self.entries if entry.interval)
        return any(now < limit + _MOST_SECONDS_OVERDUE for limit in limits)

    def state(self, now: float) -> str:
        """As far as the files show it."""
        if not self.entries:
            return "damaged"
        if self.best.overview.state != "running":
            return self.best.overview.state
        return "running" if any(now < each.written + 2 * each.interval + 1 for each in self.entries) else "silent"


class Answer(NamedTuple):
    entry: StatusFile
    """The freshest that there is."""
    age: float
    is_silent: bool


def show_status(name: str | None, *, as_json: bool) -> int:
    """Print the job with this id, or a list if it is not clear which job is meant. Returns the exit code."""
    root = status_files.status_folder()
    records = _matching(_read_all(root), name, root)
    now = status_files.server_time(root)
    records.sort(key=lambda record: record.state(now) != "running")
    chosen = _choose(records, now, is_named=name is not None)
    if chosen is None:
        print(_list_as_json(records, now) if as_json else _list_as_text(records, now))
        return 0
    if not chosen.entries:
        raise RankwiseError(printable(chosen.damage))
    entry, age, is_silent = _ask(chosen, now)
    is_silent &= entry.overview.state == "running"
    if as_json:
        state = "silent" if is_silent else entry.overview.state
        print(json.dumps({**dataclasses.asdict(entry.overview), "state": state, "age": round(age, 1)}))
    else:
        print(overview.describe(entry.overview, age, is_silent=is_silent))
    return 0


def _read_all(root: Path) -> list[Record]:
    """The newest first."""
    try:
        records = [read_job(path) for path in status_files.job_folders(root)]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise RankwiseError(f"{printable(str(root))} cannot be read: {error.strerror}.") from None
    found = (record for record in records if record.entries or record.damage)
    return sorted(found, key=lambda record: -record.best.overview.job.started if record.entries else 0)


def read_job(path: Path) -> Record:
    entries, damage = [], ""
    for file in (path / status_files.FIRST, path / status_files.SECOND):
        try:
            entries.append(_checked(status_files.read_entry(file)))
        except FileNotFoundError:
            continue
        except (OSError, ValueError) as error:
            damage = damage or f"{file} cannot be read: {getattr(error, 'strerror', error)}."
    attempts, last = status_files.read_attempts(path), max((each.overview.job.attempt for each in entries), default=0)
    entries = [
        dataclasses.replace(
            each, overview=with_attempts(each.overview, attempts), interval=each.interval * (last > len(attempts))
        )
        for each in entries
        if each.overview.job.attempt == last
    ]
    if seen := status_files.read_exit(path):
        entries = [dataclasses.replace(each, overview=with_exit(each.overview, seen), interval=0) for each in entries]
    return Record(path, entries, damage)


def _checked(entry: StatusFile) -> StatusFile:
    try:
        overview.describe(entry.overview, time.time() - entry.overview.job.started, is_silent=False)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
        raise ValueError("it is damaged") from None
    return entry


def _matching(records: Sequence[Record], name: str | None, root: Path) -> list[Record]:
    found = [record for record in records if name is None or name.strip() in _names(record)]
    if found:
        return found
    if name is not None and (damaged := [record.damage for record in records if not record.entries]):
        raise RankwiseError(printable(f"There is no job {name}, unless it is this one: {damaged[0]}"))
    what = "There is no job" if name is None else f"There is no job {name}"
    advice = (
        "A job appears there with rankwise.init() or `rankwise watch`, unless RANKWISE_STATUS or stall_warning is 0."
    )
    if records:
        advice = "Run `rankwise status` to list the jobs."
    raise RankwiseError(printable(f"{what} in {root}. {advice}"))


def _names(record: Record) -> list[str]:
    others = record.best.overview.job.scheduler_ids if record.entries else ()
    return [record.id, *map(str, others)]


def _choose(records: Sequence[Record], now: float, *, is_named: bool) -> Record | None:
    """The one that is meant, if that is clear. A job has a record for each start, and for programs that it has run."""
    running = [record for record in records if record.state(now) in ("running", "restarting")]
    if len(running) == 1:
        return running[0]
    if running or not (is_named or len(records) == 1):
        return None
    return max(records, key=lambda record: record.best.written if record.entries else 0)


def _ask(record: Record, now: float) -> Answer:
    if record.may_answer(now):
        with contextlib.suppress(OSError):  # A full or read-only folder takes no request.
            status_files.write_request(record.path, os.urandom(8).hex())
            return _wait_for_answer(record, now)
    return Answer(record.best, record.age(now), is_silent=record.state(now) == "silent")


def _wait_for_answer(before: Record, now: float) -> Answer:
    """An answer to someone else's request is as good."""
    answered = {"", *(entry.request for entry in before.entries)}
    record, deadline = before, Deadline(times.status_answer(before.best.overview.job.size))
    while any(entry.interval for entry in record.entries) and deadline.left > 0:
        time.sleep(0.02)
        record = newer if (newer := read_job(before.path)).entries else record
        if answer := next((entry for entry in record.entries if entry.request not in answered), None):
            return Answer(answer, 0.0, is_silent=False)
    has_written = record.best.written > before.best.written and bool(record.best.interval)
    return Answer(record.best, record.age(now + deadline.elapsed), is_silent=not has_written)


def _list_as_json(records: Sequence[Record], now: float) -> str:
    jobs: list[dict[str, object]] = [{"id": record.id, "state": record.state(now)} for record in records]
    for job, record in zip(jobs, records, strict=True):
        if record.entries:
            job |= {**dataclasses.asdict(record.best.overview.job), "age": round(record.age(now), 1)}
    return json.dumps({"jobs": jobs})


def _list_as_text(records: Sequence[Record], now: float) -> str:
    lines = []
    for record in records:
        seen = f"{duration(record.age(now))} ago" if record.entries else ""
        about = overview.name_job(record.best.overview.job) if record.entries else record.damage
        lines.append([printable(cell) for cell in (record.id, record.state(now), seen, about)])
    lead = f"There are {len(records)} jobs. Name one, as in `rankwise status {printable(records[0].id)}`."
    return f"{lead}\n{table(lines, _MOST_LISTED)}"


class OwnStatus:
    """What `rankwise run` reads and writes in its job's folder. Nothing here fails, or waits for long."""

    def __init__(self, root: Path | None, job_id: str) -> None:
        self._folder = root and status_files.job_folder(root, job_id)

    def describe_stall(self) -> str:
        """Where the ranks were last seen, if the job has stopped making progress."""
        record = self._in_folder(read_job)
        if (
            not record
            or not record.entries
            or (seen := record.best.overview).state != "running"
            or not has_stalled(seen)
        ):
            return ""
        places = map(printable, describe_places(seen.places, is_stalled=True))
        return "\n".join([f"After {duration(seen.seconds_without_progress)} without progress:", *places])

    def write_attempts(self, attempts: Sequence[PastAttempt]) -> None:
        self._in_folder(lambda folder: status_files.write_attempts(folder, attempts))

    def write_exit(self, seen: Exit) -> None:
        self._in_folder(lambda folder: status_files.write_exit(folder, seen))

    def _in_folder(self, work: Callable[[Path], Result]) -> Result | None:
        with contextlib.suppress(OSError):
            if folder := self._folder:
                return within(_SECONDS_FOR_THE_FOLDER, lambda: work(folder))
        return None
