"""A job in which nobody waits for anybody, and still nothing happens. Pure."""

from typing import NamedTuple

from rankwise.monitor import diagnosis, times
from rankwise.monitor.protocol import Snapshot, Thread
from rankwise.monitor.status import overview, text


class Notice(NamedTuple):
    topic: str
    """One notice is enough for each."""
    text: str


def notice_of_standstill(snapshot: Snapshot, threshold: float, *, is_first: bool) -> Notice | None:
    """A long computation looks the same, so the notice claims no fault."""
    seconds = diagnosis.seconds_without_progress(snapshot)
    if seconds < threshold or _someone_waits(snapshot, threshold):
        return None
    living = [state for state in snapshot.states.values() if not state.has_ended]
    threads = [thread for state in living if (thread := diagnosis.thread_for(state, ""))]
    is_our_work = any(thread.inside in ("checkpoint", "rankwise") for thread in threads)
    if not threads or (is_our_work and seconds < threshold + times.OWN_WORK):
        return None
    if any(state.is_in_debugger for state in living):
        return None
    places = overview.places_in(snapshot)
    still = min(thread.still for thread in threads)
    if still >= threshold / 2:
        return _all_stand_still(places, threads[0], still) if still >= threshold else None
    if snapshot.size == 1 or len(living) < snapshot.size:  # Nobody is left to communicate with.
        return None
    if not is_first:  # The user knows that this job works for long, and has been shown where.
        return None
    example = f"rank {living[0].rank} is at {_place_of(threads[0])}"
    return Notice("", f"no step or collective for {seconds:.0f} s. The ranks are busy: {example}.")


def _all_stand_still(places: list[overview.Place], first: Thread, seconds: float) -> Notice:
    lead, note = f"no rank has moved for {seconds:.0f} s", "That is fine if this step takes so long."
    lines = text.describe_places(places, is_stalled=True)
    running = [place for place in places if place.kind != "ended"]
    if len(running) > 1 or running[0].workers:
        return Notice(first.site, "\n".join([f"{lead}. {note}", *lines]))
    who = "all" if len(places) == 1 else "all that still run"
    return Notice(first.site, f"{lead}: {who} are at {_place_of(first)}. {note}")


def _place_of(thread: Thread) -> str:
    return " > ".join(thread.stack[-3:]) or thread.site


def _someone_waits(snapshot: Snapshot, threshold: float) -> bool:
    """Then the stall report says more."""
    is_certain = any(operation.is_certain for _, operation in diagnosis.waits(snapshot))
    return is_certain or bool(diagnosis.find_stalls(snapshot, threshold / 2))
