"""All of the monitor's times, in seconds. They are read where they are used, so that a test can scale them."""

# Heartbeats
BEAT = 1.0
SETTLE = 0.5  # A younger call may yet finish on data that is under way. The probe looks about this often.
POLL = 1.0  # For the ranks to answer a coordinator.
BUSY_TICK = 0.05  # While something is under way that no socket will announce.
MEMORY_READING = 10.0
WORKER_STACK = 1.0

# Connections
FIRST_CONNECTION = 30.0
ATTEMPT = 2.0
BETWEEN_ATTEMPTS = 0.2
FIRST_REFUSAL = 1.0  # A port that has not refused by then belongs to a process that lives.
REFUSED = 3.0  # Until its process counts as ended. A firewall's resets look the same.
GIVE_UP = 60.0  # Of refusals. Another program may get the port, and should not hear from us.

# Decisions
SUSPECT = 2.0  # Until a wait that only an ended rank explains is announced.
DRAIN = 1.0  # For the rest of a transfer, before its connection is broken.
SLOW_EXIT = 2.0  # A program that has raised is usually gone by then, and says so itself.
RECOVERY = 1.0  # A wait also ends when its call fails, which the rank says a moment later.
OWN_WORK = 600.0  # Joining and checkpoints are known to take long.
LONGEST_SAVE = 3600.0  # Until a rank that stands still in a save or a restore counts as stuck.
LONGEST_PAUSE = 1800.0  # Between two reports of one stall.

# Under `rankwise watch`
WATCH_MEETING = 300.0  # For all ranks to make their group. On nccl, that waits for nobody.
WATCH_AT_EXIT = 2.0  # For the rest of that meeting, in a job that is already over.
WATCH_IN_STORE = 60.0  # For a store that is busy. A call that returns while Python shuts down aborts the process.

# Leaving
LINGER = 3.0  # Closing a gloo connection drops what is unsent, and rank 0 takes the store with it.
STOP = 3.0  # For the monitor's thread, on top of that.

# The status folder. Together, a coordinator opens a file there once a second.
STATUS_LOOK = 1.25
STATUS_WRITE = 5.0
STATUS_AT_EXIT = 2.0  # Without that write, a job that has ended is shown as silent.
STALLED = 3.0  # Without progress, until the status shows the stacks.

_BEATS_PER_COORDINATOR = 400  # The most that it hears in a BEAT. In larger jobs, each rank beats less often.


def beat(size: int, threshold: float) -> float:
    return max(min(BEAT, threshold / 4), BEAT * size / _BEATS_PER_COORDINATOR)


def poll(size: int) -> float:
    return POLL * (1 + size / 4000)


def explanation(size: int) -> float:
    """How long a call that has failed waits for its cause. A death must be confirmed, and then the ranks polled."""
    return REFUSED + poll(size) + POLL


def status_answer(size: int) -> float:
    """How long `rankwise status` waits. The second coordinator answers one look after the first should have."""
    return 2 * STATUS_LOOK + poll(size) + 1.5 * POLL
