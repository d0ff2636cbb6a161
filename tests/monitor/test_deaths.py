"""A rank raises, exits or is killed: the survivors name it, and exit."""

import signal
import socket

import pytest
from monitor.matrix import RECORDS_GLOO, at, last_words, script, side_by_side, thorough_except

pytestmark = pytest.mark.slow

SOURCE = script("""
    fault, culprit, call = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    rw.init()
    pair = dist.new_group([0, 1])
    model = rw.ddp(torch.nn.Linear(2, 2))

    def load(step):
        if step < 2 or rw.rank() != culprit:
            return
        if "child" in fault and os.fork() == 0:
            signal.pause()  # It keeps copies of gloo's sockets open.
        if "raise" in fault:
            raise ValueError("bad batch")
        if "exit" in fault:
            sys.exit()
        os.kill(os.getpid(), signal.SIGKILL)

    for step in range(4):
        rw.barrier()
        load(step)
        if call == "ours":
            rw.all_reduce(1)
        elif call == "ddp":
            model(torch.ones(2)).sum().backward()
        elif call == "raw":
            dist.all_reduce(torch.ones(1))
        elif rw.rank() < 2:
            rw.all_reduce(1, group=pair)
""")
KILLED = -signal.SIGKILL, "was killed or crashed, with no Python exception"
RAISED = 1, f"raised ValueError: bad batch at\n  {at(SOURCE, 'load(step)')} in <module>\n  {at(SOURCE, 'bad batch')}"
ENDINGS = {"raise": RAISED, "exit": (0, "has left the job"), "kill": KILLED, "kill+child": KILLED}
CASES = [(fault, culprit, call) for fault in ENDINGS for culprit in (0, 1) for call in ("ours", "ddp")]
CASES += [("kill", 2, "raw"), ("exit", 1, "raw"), ("kill+child", 1, "raw"), ("raise", 1, "subgroup")]
USUAL = [("raise", 0, "ddp"), ("exit", 1, "raw"), ("kill", 0, "ours"), ("kill+child", 1, "ours")]
USUAL += [("kill+child", 1, "ddp"), ("raise", 1, "subgroup")]
if not RECORDS_GLOO:  # Such a wait is then never interrupted.
    CASES = [(fault, culprit, call) for fault, culprit, call in CASES if (fault, call) != ("kill+child", "ddp")]
    USUAL = [case for case in USUAL if case in CASES]

started, job = side_by_side(lambda jobs, fault, culprit, call: jobs.start_ranks(SOURCE, 3, fault, culprit, call))


@pytest.mark.parametrize(("fault", "culprit", "call"), thorough_except(USUAL, CASES))
def test_survivors_name_the_first_cause(job, fault, culprit, call):
    code, what = ENDINGS[fault]
    assert [rank.wait().returncode for rank in job] == [code if rank == culprit else 1 for rank in range(3)], job
    dead = job.pop(culprit)
    assert ("ValueError: bad batch" in dead.stderr) if fault == "raise" else (dead.stderr == "")
    for survivor in job:
        assert last_words(survivor).startswith("PeerError: "), survivor
        assert f"rank {culprit} ({socket.gethostname()}, pid {dead.pid}) {what}" in last_words(survivor), survivor
        assert "gloo" not in survivor.stderr
        assert ("cannot finish" in last_words(survivor)) == (call in ("ours", "subgroup"))
