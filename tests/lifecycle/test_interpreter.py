"""What `init`, a stall and `shutdown` change in the process, and programs that more changes would harm."""

import json

import pytest
from monitor.matrix import script, side_by_side, thorough

pytestmark = pytest.mark.slow

SNAPSHOT = """
    import builtins, faulthandler, gc, json, logging, random, re, resource, threading, warnings
    import numpy, psutil, torch.distributed.fsdp
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group, _fsdp_state
    from torch.nn.parallel import DistributedDataParallel
    OWNERS = [builtins, sys, os, signal, threading, warnings, logging, time, torch, dist, torch.nn.Module]
    OWNERS += [DistributedDataParallel, _fsdp_param_group.FSDPParamGroup, _fsdp_state.FSDPState, torch.optim.Optimizer]
    def snapshot():
        state = {f"{each.__name__}.{name}": value for each in OWNERS for name, value in vars(each).items()}
        state = {name: value for name, value in state.items() if callable(value)}
        state |= {f"${name}": value for name, value in os.environ.items()}
        state |= {f"thread {each.name}": 1 for each in threading.enumerate() if each.name != "rankwise-helper"}
        state |= {f"handler of {each.name}": signal.getsignal(each) for each in signal.Signals}
        masks = dict(re.findall(r"(Sig[BIC]\\w+):\\s*(\\w+)", open("/proc/self/status").read()))
        for name, mask in masks.items():
            state |= {f"{name} {each.name}": int(mask, 16) >> each - 1 & 1 for each in signal.Signals}
        for module in sys.modules["torch.nn.modules.module"], sys.modules["torch.optim.optimizer"]:
            state |= {name: len(hooks) for name, hooks in vars(module).items() if re.fullmatch("_global_.*hooks", name)}
        signal.set_wakeup_fd(wakeup := signal.set_wakeup_fd(-1))
        return state | {
            "wakeup": wakeup,
            "children": psutil.Process().children(),
            "switch interval": sys.getswitchinterval(),
            "collector": (gc.isenabled(), max(gc.get_threshold() for _ in range(9) if not time.sleep(0.01))),
            "tracing": (sys.gettrace(), sys.getprofile(), faulthandler.is_enabled()),
            "logging": (logging.getLogRecordFactory(), logging.root.level, *logging.root.handlers),
            "warnings": [*warnings.filters],
            "streams": (sys.stdin, sys.stdout, sys.stderr, *(os.fstat(each).st_ino for each in range(3))),
            "limits": (resource.getrlimit(resource.RLIMIT_NOFILE), os.sched_getscheduler(0), os.sched_getaffinity(0)),
            "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype(), os.getcwd()),
            "random": (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        }
    def show_changes():
        now = snapshot()
        print(json.dumps([name for name in {*before, *now} if before.get(name) != now.get(name)]), flush=True)
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    before = snapshot()
    rw.init(stall_warning=2)
    show_changes()
    optimizer.step(), optimizer.step()
    rw.is_main() or until("go")
    rw.barrier()
    show_changes()
    rw.shutdown()
    while any(each.name == "rankwise-status" for each in threading.enumerate()):
        time.sleep(0.02)
    show_changes()
"""
# docs/design.md has the same as a table.
BY_INIT = {
    *("$GROUP_RANK", "$GLOO_SOCKET_IFNAME", "$RANKWISE_PARENT"),
    *("thread rankwise-monitor", "thread rankwise-status", "thread rankwise-timeouts"),
    *("sys.excepthook", "_global_optimizer_post_hooks"),
    *("DistributedDataParallel.__init__", "DistributedDataParallel._sync_buffers"),
}
UNDER_SLURM = {"handler of SIGUSR1", "SigCgt SIGUSR1"}
AT_THE_FIRST_STEPS = {
    *("FSDPParamGroup.pre_forward", "FSDPParamGroup.pre_backward", "FSDPParamGroup.post_backward"),
    "FSDPState._root_post_backward_final_callback",
}


@pytest.mark.parametrize("under_slurm", [thorough(False), True])
def test_all_that_changes_in_the_process(jobs, under_slurm):
    ranks = jobs.start_ranks(script(SNAPSHOT), 2, env={"SLURM_JOB_ID": 7 if under_slurm else None})
    ranks[0].wait_for("for rank 1", count=2)  # The second report comes after 4 s.
    (jobs.folder / "go").touch()
    by_init = BY_INIT | (UNDER_SLURM if under_slurm else set())
    for rank in ranks:
        changes = [set(json.loads(line)) for line in rank.wait().stdout.splitlines()]
        assert changes == [by_init, by_init | AT_THE_FIRST_STEPS, set()], rank


EITHER_WAY = """
    rank, plain = int(os.environ["RANK"]), sys.argv[1] == "torch"
    def start_plainly():
        dist.init_process_group("gloo")
        dist.barrier()  # Or rank 0 may end, and take the store with it, before rank 1 has connected.
    start = start_plainly if plain else rw.init
    stop = dist.destroy_process_group if plain else rw.shutdown
    def wait_for_long():
        time.sleep(5 * rank)
        dist.barrier()
"""
PROGRAMS = {
    "a compiled backward": (
        """
        start()
        torch._dynamo.config.compiled_autograd = True
        net = torch.nn.Linear(2, 1)
        @torch.compile(backend="eager")
        def step(x):
            net(x).sum().backward()
        for _ in range(3):
            step(torch.ones(2))
        print(net.bias.grad.item())
        stop()
        """,
        "3.0\n",
    ),
    "waiting for all children": (
        """
        start()
        wait_for_long()
        os.fork() or os._exit(0)
        try:
            while True:
                print(os.wait()[1])
        except ChildProcessError:
            stop()
        """,
        "0\n",
    ),
    "a wakeup descriptor of its own": (  # As trio sets one.
        """
        start()
        print(signal.set_wakeup_fd(-1))
        stop()
        print(signal.set_wakeup_fd(-1))
        """,
        "-1\n-1\n",
    ),
    "SIGURG, and a sleep in C that holds the GIL": (
        """
        import ctypes, faulthandler
        faulthandler.register(signal.SIGURG, dump := open(f"dump{rank}", "w+"), all_threads=False)
        os.environ["RANKWISE_STALL_WARNING"] = "1"
        start()
        print(ctypes.PyDLL(None).sleep(4 * rank))
        dist.barrier()
        signal.raise_signal(signal.SIGURG)
        stop()
        print(open(dump.name).read().count("most recent call"))
        """,
        "0\n1\n",
    ),
}


def start(jobs, name, library):
    return jobs.start_ranks(script(EITHER_WAY, PROGRAMS[name][0]), 2, library)


started, job = side_by_side(start, at_once=8)


@pytest.mark.parametrize("library", ["torch", "rankwise"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_runs_as_under_plain_torch(job, name, library):
    assert [(rank.wait(180).returncode, rank.stdout) for rank in job] == [(0, PROGRAMS[name][1])] * 2, job


@pytest.mark.parametrize("record", ["{", thorough("0 {}"), '{"world": 1}'])
def test_a_damaged_record_of_a_parent_is_ignored(jobs, record):
    job = jobs.start("import rankwise as rw; print(rw.rank(), rw.init().size)", env={"RANKWISE_PARENT": record}).wait()
    assert (job.stdout, job.stderr) == ("0 1\n", "")
