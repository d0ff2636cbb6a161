"""Faults under a real srun, which leaves the survivors running."""

import re

import pytest
from monitor.matrix import script, thorough
from support.probe import noise

SRUN = "srun -N3 -n3 python"


def test_a_killed_task_ends_the_step_and_is_named(cluster, jobs):
    source = script("""
        rw.init()
        model = rw.ddp(torch.nn.Linear(2, 2))
        rw.barrier()
        if rw.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        model(torch.ones(2)).sum().backward() if rw.is_main() else rw.barrier()
    """)
    hook = "import sys; sys.excepthook = lambda _, error, __: print(f'{error.ranks}\\n', end='')\n"
    step = cluster.run(f"{SRUN} {jobs.script(hook + source)}")
    assert (step.returncode != 0, step.stdout, "gloo" in step.stderr) == (True, "(1,)\n" * 2, False), step


def test_a_node_that_is_cut_off_is_reported_and_the_job_goes_on_when_it_is_back(cluster, jobs):
    source = script("""
        rw.init(stall_warning=2)
        print("training", flush=True)
        while not rw.any_rank(os.path.exists("enough")):
            time.sleep(0.05)
    """)
    step = cluster.start(f"{SRUN} {jobs.script(source)}").wait_for("training", 120, count=3)
    rules = """table inet cut {
        chain inbound { type filter hook input priority 0; iif eth0 drop; }
        chain outbound { type filter hook output priority 0; oif eth0 drop; }
    }"""
    try:
        assert cluster.run(f"nft -f {jobs.script(rules, 'cut.nft')}", host="gpu-a01").returncode == 0
        step.wait_for("rank 0 (gpu-a01")
    finally:
        cluster.run("nft delete table inet cut", host="gpu-a01")
    step.wait_for("the job moves again")
    (jobs.folder / "enough").touch()
    assert step.wait().returncode == 0, step
    assert re.search(
        r"ha(s|ve) waited \d+ s in any_rank .* rank 0 \(gpu-a01, pid \d+\), which has not answered", step.stderr
    )


def test_scancel_with_a_signal_ends_in_an_agreed_stop(cluster, jobs):
    source = script("""
        import itertools
        rw.init()
        with rw.StopSignal() as stop:
            with rw.main_first(per_node=True):
                node = os.uname().nodename
                time.sleep(0.2 * rw.is_local_main())
                found = os.path.exists(node)
                open(node, "w").close()
            rw.print("training", rw.all_gather([found]), flush=True)
            for step in itertools.count():
                time.sleep(0.01 * rw.rank())
                if stop.requested():
                    break
        print(f"stopped at {step}\\n", end="")
    """)
    step = cluster.start(f"srun -N2 -n3 python {jobs.script(source)}").wait_for("training", 120)
    assert cluster.run("scancel --signal=USR1 $(squeue -h -o %i)").returncode == 0
    first, *stops = step.wait().stdout.splitlines()
    assert (step.returncode, first, len(stops), len(set(stops))) == (0, "training [False, True, False]", 3, 1), step


@pytest.mark.parametrize(
    ("node", "verdict", "seconds"),
    [
        ("gpu-a01", "reject with tcp reset", 2),
        thorough("gpu-a02", "reject with tcp reset", 2),
        thorough("gpu-b7", "drop", 20),
    ],
)
def test_heartbeats_reconnect_after_a_fault_in_the_network(cluster, jobs, node, verdict, seconds):
    """gloo is idle meanwhile, so plain torch would not notice. Rank 1 is late, and the others wait for it."""
    source = script("""
        rw.init()
        rw.barrier()
        links = lambda: [heartbeat._link for heartbeat in rw.runtime.current().activity.monitor._heartbeats]
        before = links()
        work = rw.rank() != 1 and dist.barrier(async_op=True)
        time.sleep(1)
        print("idle", flush=True)
        if work:
            work.wait()
        else:
            until("mended")
            time.sleep(5)  # Time to do harm.
            dist.barrier()
        while not all(links()):
            time.sleep(0.05)
        rw.print(rw.any_rank(links() != before))
    """)
    # srun's own connections, from the login host, are left alone. The kernel ends the fault, as a shell may be late.
    rules = f"""table inet fault {{
        set nodes {{ type ipv4_addr; timeout {seconds}s; elements = {{ gpu-a01, gpu-a02, gpu-b7 }}; }}
        chain inbound {{ type filter hook input priority 0; iif eth0 ip saddr @nodes meta l4proto tcp {verdict}; }}
    }}"""
    retries = "/proc/sys/net/ipv4/tcp_retries2"
    step = cluster.start(f"{SRUN} {jobs.script(source)}").wait_for("idle", 120, count=3)
    fault = cluster.run(
        f"""usual=$(cat {retries}); echo 5 >{retries}; nft -f {jobs.script(rules, "fault.nft")} && sleep {seconds}
        nft delete table inet fault && echo $usual >{retries} && touch mended""",
        host=node,
    )
    assert fault.returncode == 0, fault
    assert (step.wait().returncode, step.stdout.splitlines()[-1], noise(step)) == (0, "True", []), step
