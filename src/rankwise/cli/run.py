"""`rankwise run`: torchrun, with its arguments worked out, and with signals and the exit code passed through."""

import os
import signal
from collections.abc import Sequence

from rankwise import attempt, keys
from rankwise.arguments import SCRATCH
from rankwise.cli.ranks import Launch, Ranks, Signal, catching_signals
from rankwise.cli.restarts import Limits, Restarter
from rankwise.cli.restarts.nodes import Nodes
from rankwise.cli.status import OwnStatus
from rankwise.errors import LaunchError
from rankwise.launchers import Placement, current
from rankwise.launchers.inherited import inherited_variables, launcher_placement
from rankwise.launchers.registry import task_claim
from rankwise.launchers.variables import Variables
from rankwise.lifecycle.options import SHARE_GPU, Options, read_options
from rankwise.messages import notify
from rankwise.monitor import status_files
from rankwise.monitor.overview import Exit
from rankwise.rendezvous import devices, store
from rankwise.rendezvous.meeting import meet
from rankwise.rendezvous.roll_call import wait_until_fault_is_read
from rankwise.rendezvous.store import StoreConnection
from rankwise.spawning.reaper import reaping
from rankwise.watching import watch_children

_MEMORY = "/dev/shm"  # The ranks' notes must not depend on a file server.


def run_script(
    command: Sequence[str], nprocs: int | None, limits: Limits | None, *, is_module: bool, shares_gpu: bool = False
) -> int:
    """Without `limits`, it makes one attempt, and ends no rank by itself."""
    if not is_module and not os.path.exists(command[0]):
        raise LaunchError(f"There is no script {command[0]}. Check the path, or use -m to run a module.")
    watch_children()
    for name in attempt.FOLDER, attempt.RESTART_COUNT:  # A rank of another job may have submitted this one.
        os.environ.pop(name, None)
    if shares_gpu:
        os.environ[SHARE_GPU] = "1"
    options = read_options(None, None)
    placement = _placement_of_node()
    if SCRATCH in os.environ and placement.world_size > 1:
        raise LaunchError("--check-resume runs on one node. Start it without srun or mpirun, or on one node.")
    nprocs = nprocs or _default_count(options)
    connection, node, key = _meet_other_nodes(placement, options)
    job_id = key.tag("id")[:8]
    launch = Launch(command, is_module, nprocs, node, placement.world_size, status_files.name_run(job_id))
    keys.hand_to_ranks(key, launch.run_id)
    status, stall = OwnStatus(options.status_folder, job_id), list[str]()

    def note_stall() -> None:  # Before the signal reaches the ranks, which then say only how they have ended.
        if node == 0 and not stall and (places := status.describe_stall()):
            stall.append(f"The job was ended during a stall. {places}")

    with reaping(_MEMORY if os.access(_MEMORY, os.W_OK) else None) as reaper, catching_signals(note_stall) as signals:
        if limits:
            nodes = Nodes(connection, launch, options.startup_timeout)
            seen = Restarter(launch, limits, options, nodes, reaper, signals, status).run()
        else:
            with Ranks(launch, connection, reaper, signals) as ranks:
                seen = _run_once(ranks, signals)
    if seen.code and (lines := stall if limits else [seen.text, *stall]):
        notify("\n".join(lines))
    if seen.code or node == 0:
        status.write_exit(seen)
    return seen.code


def _run_once(ranks: Ranks, signals: Sequence[Signal]) -> Exit:
    """Takes the exit code of the rank that is most likely the cause."""
    while not ranks.have_ended:
        if ranks.has_spare_signal:  # torchrun only waits for the other nodes, and nothing else can end that.
            os._exit(128 + signals[-1].number)
        ranks.tend()
    # Ranks that fail because of another exit with 1, and torchrun sends SIGTERM to those that still run.
    order_of_codes = {1: 1, -signal.SIGTERM: 2}
    if not (failures := ranks.failures()):
        return Exit(0)
    ranks.kill()
    return min(failures, key=lambda each: order_of_codes.get(each.code, 0)).exit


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


def _meet_other_nodes(placement: Placement, options: Options) -> tuple[StoreConnection, int, keys.Key]:
    """The job's store, this node's number, and a key for this launch. torchrun wants the store on node 0."""
    if placement.world_size == 1:
        connection = store.serve("127.0.0.1", (0,), "", loopback=True)
        assert connection is not None
        return connection, 0, keys.Key(os.urandom(32), "a new key")
    advice = "`rankwise run` starts the ranks itself: start it once on each node, or start the script with python."
    if placement.launcher == "torchrun":
        raise LaunchError(f"torchrun has started this process. {advice}")
    meeting = meet(placement, devices.DeviceRequest("cpu", "gloo"), options.startup_timeout)
    if meeting.assignment.node_count < placement.world_size:
        meeting.store.add("heard", 1)
        if meeting.connection.served_here:
            wait_until_fault_is_read(meeting.store, placement.world_size)
        nodes = f"{meeting.assignment.node_count} node(s)"
        raise LaunchError(f"{placement.launcher} has started {placement.world_size} processes on {nodes}. {advice}")
    if meeting.connection.served_here:
        meeting.store.set("server", str(placement.rank))
    server = int(meeting.store.get("server"))
    # The node with the store trades numbers with node 0.
    return meeting.connection, {server: 0, 0: server}.get(placement.rank, placement.rank), meeting.key
