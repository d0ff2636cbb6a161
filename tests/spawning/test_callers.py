"""`spawn` from each kind of caller, and what is left when the caller goes."""

import signal
import sys

import psutil
import pytest
from jupyter_client import KernelManager
from support.processes import eventually

import rankwise as rw

pytestmark = pytest.mark.slow


def test_a_script_needs_no_main_guard_and_keeps_its_own_classes(jobs):
    jobs.script("BONUS = 100", name="beside.py")
    source = """
        import dataclasses, sys, beside, rankwise as rw
        print("top level")
        SCALE = 1

        @dataclasses.dataclass
        class Score:
            value: int

            def scaled(self):
                return self.value * SCALE

        (scores,) = rw.spawn(lambda: rw.all_gather_object(Score(beside.BONUS + int(sys.argv[1]))), nprocs=1)
        SCALE = 2
        print(scores == [Score(107)], scores[0].scaled())
    """
    process = jobs.start(source, 7, cwd="/").wait()
    assert (process.stdout, process.stderr) == ("top level\nTrue 214\n", ""), process


@pytest.mark.parametrize(
    "shell", ['"$0" -c "$1"', pytest.param('echo "$1" | "$0"', marks=pytest.mark.thorough)], ids=["-c", "stdin"]
)
def test_a_program_needs_no_file(jobs, shell):
    program = "import rankwise as rw; print(rw.spawn(lambda: rw.all_reduce(20) + 1, nprocs=1))"
    process = jobs.command(["sh", "-c", shell, sys.executable, program]).wait()
    assert (process.stdout, process.stderr) == ("[21]\n", ""), process


@pytest.mark.ranks(2)
def test_a_rank_of_another_job_can_spawn():
    if rw.rank() == 1:
        assert rw.spawn(lambda: (rw.rank(), rw.all_reduce(1)), nprocs=1, device="cpu") == [(0, 1)]
    assert rw.all_reduce(1) == 2


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
def test_no_process_or_file_outlives_the_caller(jobs, number):
    source = """
        import ctypes, subprocess, rankwise as rw

        def work():
            subprocess.Popen(["sleep", "600"])
            ctypes.PyDLL(None).system(b"echo stuck; sleep 600")  # It holds the GIL, so no thread can help.

        rw.spawn(work, nprocs=1)
    """
    (temporary := jobs.folder / "tmp").mkdir()
    caller = jobs.start(source, env={"TMPDIR": temporary}).wait_for("stuck")
    descendants = psutil.Process(caller.pid).children(recursive=True)
    assert "sleep" in [process.name() for process in descendants]
    assert list(temporary.glob("rankwise-*"))
    caller.signal(number)
    assert caller.wait().returncode == -number
    assert eventually(lambda: all(map(has_ended, descendants)))
    assert not list(temporary.glob("rankwise-*"))


@pytest.fixture
def run_cell(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR"):  # So the kernel is this interpreter's.
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    kernel = KernelManager(transport="ipc", ip="kernel", connection_file=str(tmp_path / "kernel.json"))
    kernel.start_kernel()
    client = kernel.client()
    client.start_channels()

    def run_cell(code):
        shown = []

        def show(message):
            shown.append(message["content"].get("text", ""))
            if "interrupt me" in shown[-1]:
                kernel.interrupt_kernel()

        return client.execute_interactive(code, output_hook=show, timeout=120)["content"], "".join(shown)

    try:
        client.wait_for_ready(120)
        yield run_cell
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_a_jupyter_kernel_gets_output_results_tracebacks_and_interrupts(run_cell):
    run_cell("import psutil, time, rankwise as rw\nclass Note(str): pass")
    run_cell("def work(n):\n    rw.print('hello')\n    return rw.all_gather_object(Note(6 // n + rw.rank()))")
    _, shown = run_cell("notes = rw.spawn(work, 2, nprocs=2, device='cpu'); print(notes, type(notes[1][0]) is Note)")
    assert shown == "hello\n[['3', '4'], ['3', '4']] True\n"

    reply, _ = run_cell("rw.spawn(work, 0, nprocs=1, device='cpu')")
    assert reply["ename"] == "PeerError"
    assert "Note(6 // n + rw.rank())" in reply["evalue"]

    reply, _ = run_cell("rw.spawn(lambda: (print('interrupt me'), time.sleep(600)), nprocs=1, device='cpu')")
    assert reply["ename"] == "KeyboardInterrupt"
    assert run_cell("print(psutil.Process().children())")[1] == "[]\n"
