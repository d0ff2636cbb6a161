"""`rankwise run`: torchrun, with its arguments worked out, and with signals and the exit code passed through."""

import contextlib
import logging
import os
import signal
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from types import FrameType

import psutil
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from rankwise.arguments import SCRATCH
from rankwise.cli.status import read_job
from rankwise.errors import LaunchError
from rankwise.launchers import Placement, current
from rankwise.launchers.inherited import inherited_variables, launcher_placement
from rankwise.launchers.registry import task_claim
from rankwise.launchers.variables import Variables
from rankwise.lifecycle.options import SHARE_GPU, Options, read_options
from rankwise.messages import duration, notify, printable
from rankwise.monitor import status_files
from rankwise.monitor.overview import Exit, describe_places, has_stalled
from rankwise.rendezvous import devices, store
from rankwise.rendezvous.meeting import meet
from rankwise.rendezvous.store import StoreConnection
from rankwise.timeouts import within
from rankwise.watching import watch_children

_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_SECONDS_FOR_THE_FOLDER = 0.5  # Its server may be what the job waits for.


def run_script(command: Sequence[str], nprocs: int | None, *, is_module: bool, shares_gpu: bool = False) -> int:
    if not is_module and not os.path.exists(command[0]):
        raise LaunchError(f"There is no script {command[0]}. Check the path, or use -m to run a module.")
    watch_children()
    if shares_gpu:
        os.environ[SHARE_GPU] = "1"
    options = read_options(None, None)
    placement = _placement_of_node()
    if SCRATCH in os.environ and placement.world_size > 1:
        raise LaunchError("--check-resume runs on one node. Start it without srun or mpirun, or on one node.")
    nprocs = nprocs or _default_count(options)
    connection, node_rank, job_id = _meet_other_nodes(placement, options)
    settings = {
        "nnodes": placement.world_size,
        "node-rank": node_rank,
        "nproc-per-node": nprocs,
        # The static rendezvous shares the store that is already open, so no port is chosen twice.
        "rdzv-backend": "static",
        "rdzv-endpoint": "",
        "rdzv-id": status_files.name_run(job_id),
        "master-addr": f"[{connection.host}]" if ":" in (connection.host or "") else connection.host,
        "master-port": connection.port,
    }
    flags = [f"--{name}={value}" for name, value in settings.items()]
    parsed = torchrun.parse_args([*flags, *(["--module"] if is_module else []), "script"])
    # Set afterwards, as torchrun's parser would take some words for its own. It reads $$ as $, and expands ${name}.
    parsed.training_script, *parsed.training_script_args = (word.replace("$", "$$") for word in command)
    own_folder = options.status_folder and status_files.job_folder(options.status_folder, job_id)
    stalls: list[str] = []

    def note_stall() -> None:  # Before the signal reaches the ranks, which then say only how they have ended.
        if own_folder and node_rank == 0 and not stalls:
            _in_status_folder(lambda: stalls.extend(_describe_stall(own_folder)))

    seen = _supervise(parsed, before_ending=note_stall)
    if seen.code:
        notify("\n".join([seen.text, *stalls]))
    if own_folder and (seen.code or node_rank == 0):
        _in_status_folder(lambda: status_files.write_exit(own_folder, seen))
    return seen.code


def _in_status_folder(work: Callable[[], None]) -> None:
    with contextlib.suppress(OSError):
        within(_SECONDS_FOR_THE_FOLDER, work)


def _describe_stall(job_folder: Path) -> list[str]:
    """Where the ranks were last seen, if the job had stopped making progress."""
    record = read_job(job_folder)
    if not record.entries or (overview := record.best.overview).state != "running" or not has_stalled(overview):
        return []
    lead = f"The job was ended during a stall. After {duration(overview.seconds_without_progress)} without progress:"
    return [lead, *map(printable, describe_places(overview.places, is_stalled=True))]


def _placement_of_node() -> Placement:
    """This process stands for its node, so what counts processes in the environment is not about it."""
    inherited = inherited_variables()
    env = Variables({name: value for name, value in os.environ.items() if name not in inherited})
    is_a_task = (task := task_claim(os.environ)) is not None and task.world_size > 1
    rank_counts_nodes = "RANK" in env and "PET_NODE_RANK" not in env and not is_a_task
    if "TORCHELASTIC_RUN_ID" not in env and not rank_counts_nodes:
        inherited |= {"RANK", "WORLD_SIZE"}
    for name in inherited:
        os.environ.pop(name, None)
    placement = launcher_placement()
    can_fill_its_job = placement.launcher == "none" and env.text("SLURM_JOB_NUM_NODES") == "1"
    if placement.notice and not can_fill_its_job:
        current.refuse_if_wasteful(placement, placement.notice, os.environ)
        notify(placement.notice)
    return placement


def _default_count(options: Options) -> int:
    if (asked := os.environ.get("PET_NPROC_PER_NODE", "")).isdecimal():
        return int(asked)
    try:
        return len(devices.make_request(options.device, None).visible) or 1
    except LaunchError:  # Its one rank meets the same error, and tells the other nodes.
        return 1


def _meet_other_nodes(placement: Placement, options: Options) -> tuple[StoreConnection, int, str]:
    """The job's store, this node's number, and an id for the job. torchrun wants the store on node 0."""
    job_id = os.urandom(4).hex()
    if placement.world_size == 1:
        connection = store.serve("127.0.0.1", (0,), "", loopback=True)
        assert connection is not None
        return connection, 0, job_id
    advice = "`rankwise run` starts the ranks itself: start it once on each node, or start the script with python."
    if placement.launcher == "torchrun":
        raise LaunchError(f"torchrun has started this process. {advice}")
    meeting = meet(placement, devices.DeviceRequest("cpu", "gloo"), options.startup_timeout)
    if meeting.assignment.node_count < placement.world_size:
        nodes = f"{meeting.assignment.node_count} node(s)"
        raise LaunchError(f"{placement.launcher} has started {placement.world_size} processes on {nodes}. {advice}")
    if meeting.connection.served_here:
        meeting.store.set("server", f"{placement.rank} {job_id}")
    server, job_id = meeting.store.get("server").decode().split()
    # The node with the store trades numbers with node 0.
    return meeting.connection, {int(server): 0, 0: int(server)}.get(placement.rank, placement.rank), job_id


def _supervise(parsed: object, before_ending: Callable[[], None]) -> Exit:
    """Run torchrun on another thread, where it installs no handlers: its own kill the ranks after 30 s."""
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("torch.distributed"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    _forward_signals(before_ending)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(torchrun.run, parsed)
        while not wait([running], timeout=0.1).done:  # Any thread may get the signal, but only this one acts.
            pass
    try:
        running.result()
    except ChildFailedError as error:
        return _describe_failure(error)
    return Exit(0)


def _forward_signals(before_ending: Callable[[], None]) -> None:
    interrupted = False

    def forward(number: int, frame: FrameType | None) -> None:
        nonlocal interrupted
        ranks = psutil.Process().children()
        if not ranks:
            os._exit(128 + number)
        if number in (signal.SIGINT, signal.SIGTERM):
            before_ending()
        # A rank that waits inside torch does not see Ctrl-C, so a second one kills.
        kills = interrupted and number == signal.SIGINT
        interrupted = interrupted or number == signal.SIGINT
        for rank in ranks:
            with contextlib.suppress(psutil.Error):
                if kills:
                    rank.kill()
                else:
                    rank.send_signal(number)

    for name in _FORWARDED:
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:  # as under nohup
            signal.signal(getattr(signal, name), forward)


def _describe_failure(error: ChildFailedError) -> Exit:
    """Takes the exit code of the rank that is most likely the cause."""
    # Ranks that fail because of another exit with 1, and torchrun sends SIGTERM to those that still run.
    order_of_codes = {1: 1, -signal.SIGTERM: 2}
    rank = min(error.failures, key=lambda rank: order_of_codes.get(error.failures[rank].exitcode, 0))
    failure = error.failures[rank]
    who = f"rank {rank} ({socket.gethostname()}, pid {failure.pid})"
    if failure.exitcode > 0:
        return Exit(failure.exitcode, f"{who} exited with code {failure.exitcode}.")
    return Exit(128 - failure.exitcode, f"{who} was killed by {failure.signal_name()}.")
