"""Programs that finish under plain torch. Each runs both ways, and must give the same output and exit codes."""

import textwrap

import pytest
from monitor.matrix import script, side_by_side, thorough, thorough_except

# `start`, `barrier` and `total` are rankwise's calls, or what a user would write without it.
EITHER_WAY = """
    import atexit, contextlib, ctypes, threading
    from datetime import timedelta
    SCALE = 0.5  # Of the monitor's times, and of the pauses that outlast them.
    rank, plain = int(os.environ["RANK"]), sys.argv[1] == "torch"

    if not plain:
        scale_times(SCALE)
    def pause(seconds):
        time.sleep(SCALE * seconds)
    def start(backend="gloo", **options):
        if plain:
            dist.init_process_group(backend)
        else:
            rw.init(backend=backend, **options)

    kept = []  # On torch 2.6, destroying a group deadlocks while gloo's thread frees a tensor.

    def raw_total(group=None):
        kept.append(value := torch.tensor(rank + 1))
        dist.all_reduce(value, group=group)
        return int(value)

    barrier = dist.barrier if plain else rw.barrier
    total = raw_total if plain else lambda group=None: rw.all_reduce(rank + 1, group=group)

    def keep_sockets_open():
        if os.fork() == 0:
            signal.pause()

    def exit_now():
        sys.stdout.flush()
        os._exit(0)
"""
# A worker thread of gloo's that outlives the interpreter aborts it.
ENDING = """
    if plain and dist.is_initialized() and not globals().get("cleans_up"):
        dist.destroy_process_group()
"""


class Program:
    def __init__(self, source, output, *, codes=None):
        self.source, self.output = textwrap.dedent(source), output
        self.codes = codes or [0] * len(output)


PROGRAMS = {
    "a handled error goes through the excepthook": Program(
        """
        start()
        if rank == 1:
            try:
                1 / 0
            except ZeroDivisionError:
                sys.excepthook(*sys.exc_info())
            pause(11)
        print(total(), raw_total())
        """,
        ["3 3"] * 2,
    ),
    "C code prints an error and goes on": Program(
        """
        start()
        if rank == 1:
            ctypes.pythonapi.PyRun_SimpleString(b"import absent_module")
            pause(11)
        print(total(), raw_total())
        """,
        ["3 3"] * 2,
    ),
    "source text looks like a wait": Program(
        """
        start("cpu:gloo")
        print(raw_total())
        if rank == 1:
            exit_now()
        pause(9)  # x.cpu() and .item()
        print("saved")
        """,
        ["3\nsaved", "3"],
    ),
    **{
        f"a subgroup goes on after rank 2 {how}": Program(
            f"""
            start()
            pair = dist.new_group([0, 1])
            barrier()
            if rank == 2:
                {ending}
            for _ in range(2):
                pause(3.5 * rank)
                print(raw_total(pair), total(group=pair))
            """,
            ["3 3\n3 3"] * 2 + [""],
            codes=[0, 0, code],
        )
        for how, ending, code in [
            ("ends", "exit_now()", 0),
            ("raises", "1 / 0", 1),
            ("is killed", "os.kill(os.getpid(), 9)", -9),
        ]
    },
    "the survivors catch the error, and go on in a subgroup": Program(
        """
        start()
        pair = dist.new_group([0, 1])
        barrier()
        if rank == 2:
            exit_now()
        with contextlib.suppress(RuntimeError):
            barrier()
            print("rank 2 was there")
        print(total(group=pair), raw_total(pair))
        """,
        ["3 3", "3 3", ""],
    ),
    **{
        f"a rank does its part and {how}, while another is late": Program(
            f"""
            start()
            pause(7 * (rank == 2))
            parts = [torch.tensor(0) for _ in range(3)]
            dist.gather(own := torch.tensor(rank), parts if rank == 0 else None)
            if rank == 1:
                keep_sockets_open()
                {ending}
            print(int(sum(parts)))
            """,
            ["3", "", "0"],
        )
        for how, ending in [("vanishes", "exit_now()"), ("destroys its group", "dist.destroy_process_group(); exit()")]
    },
    "sends go on in a group that has lost a rank": Program(
        """
        start()
        barrier()
        if rank == 2:
            exit_now()
        time.sleep(6 * rank)
        value = torch.tensor(rank)
        dist.send(value, 0) if rank else dist.recv(value, 1)
        print(int(value))
        """,
        ["1", "1", ""],
    ),
    "an atexit handler takes its time after a crash": Program(
        """
        atexit.register(lambda: (pause(12), print("uploaded")))
        start()
        barrier()
        1 / 0
        """,
        ["uploaded"] * 2,
        codes=[1, 1],
    ),
    "an atexit handler from before the start communicates": Program(
        """
        cleans_up = atexit.register(lambda: (print(total(), raw_total()), dist.destroy_process_group()))
        start()
        time.sleep(4 * rank)
        """,
        ["3 3"] * 2,
    ),
    "a thread trains on after the main thread has raised": Program(
        """
        start()
        def train():
            pause(11 * rank)
            print(total(), raw_total())
            dist.destroy_process_group()
        threading.Thread(target=train).start()
        1 / 0
        """,
        ["3 3"] * 2,
        codes=[1, 1],
    ),
    "a thread trains on in a child of multiprocessing": Program(
        """
        import multiprocessing
        def main():
            start()
            threading.Timer(4, lambda: print(total(), raw_total())).start()
        child = multiprocessing.get_context("fork").Process(target=main)
        child.start()
        child.join()
        """,
        ["3 3"] * 2,
    ),
    "a group has a longer timeout than the job": Program(
        """
        start(timeout=4)
        group = dist.new_group(timeout=timedelta(hours=3))
        for _ in range(2):  # The first call also connects.
            time.sleep(6 * rank)
            print(total(group=group))
        """,
        ["3\n3"] * 2,
    ),
    "an adopted group has a longer timeout than the job": Program(
        """
        dist.init_process_group("gloo", timeout=timedelta(hours=3))
        plain or rw.init(timeout=4)
        time.sleep(6 * rank)
        print(total())
        """,
        ["3"] * 2,
    ),
    "an adopted group outlives shutdown on one rank": Program(
        """
        dist.init_process_group("gloo")
        plain or rw.init()
        if rank == 1:
            plain or rw.shutdown()
            time.sleep(6)
        print(raw_total())
        dist.destroy_process_group()
        """,
        ["3"] * 2,
    ),
    **{
        f"a subgroup's first call comes after rank 0 has ended, {how}": Program(
            f"""
            {joining}
            pair = dist.new_group([1, 4])
            raw_total()
            if rank == 0:
                with open("draft", "w") as file:
                    file.write(str(os.getpid()))
                os.rename("draft", "pid")
            elif rank in (1, 4):
                import psutil
                until("pid")
                with contextlib.suppress(psutil.NoSuchProcess):
                    while psutil.Process(int(open("pid").read())).status() != "zombie":
                        time.sleep(0.05)
                print(total(group=pair))
            """,
            ["7" if rank in (1, 4) else "" for rank in range(size)],
        )
        for how, joining, size in [
            ("at nine ranks", "start()", 9),
            ("without init", "dist.init_process_group('gloo')", 5),
        ]
    },
    "a send's wait times out, and the clean-up uses another group": Program(
        """
        start()
        group = dist.new_group()
        raw_total()
        cleans_up = atexit.register(lambda: (print(raw_total()), dist.destroy_process_group()))
        time.sleep(9) if rank else dist.irecv(torch.ones(1), 1, group).wait(timedelta(seconds=1))
        """,
        ["3"] * 2,
        codes=[1, 0],
    ),
    "a sender has left while its message is still unpickled": Program(
        """
        class Slow:
            def __reduce__(self):
                return time.sleep, (2.8,)
        start()
        barrier()
        if rank == 2:
            dist.send_object_list([Slow()], 1)
        elif rank == 1:
            dist.recv_object_list([None], 2)
            dist.send(torch.ones(1), 0)
        else:
            print(dist.recv(torch.ones(1), 1))
        """,
        ["1", "", ""],
    ),
    "a thread listens for as long as the job runs": Program(
        """
        start(stall_warning=3)
        group = dist.new_group()
        listener = threading.Thread(target=dist.recv, args=[torch.ones(1), 1, group])
        rank or listener.start()
        for _ in range(60):
            time.sleep(0.1)
            barrier()
        dist.send(torch.ones(1), 0, group) if rank else listener.join()
        """,
        [""] * 2,
    ),
    **{
        f"{size} ranks leave together, while their children have their sockets": Program(
            """
            start()
            for _ in range(4):
                group = dist.new_group([0, 1, 2])
                rank < 3 and total(group)
                keep_sockets_open()
                barrier()
                if not plain:
                    rw.shutdown()
                    start()
            """,
            [""] * size,
        )
        for size in (3, 9)
    },
    "the program joins every thread": Program(
        """
        start()
        for thread in set(threading.enumerate()) - {threading.main_thread()}:
            thread.join()
        print(total())
        """,
        ["3"] * 2,
    ),
    "a helper has its own with block": Program(
        """
        def helper():
            with contextlib.nullcontext() if plain else rw.init():
                return total()
        start()
        print(helper(), helper(), raw_total())
        """,
        ["3 3 3"] * 2,
    ),
    "stderr is a full pipe when a report is due": Program(
        """
        start(stall_warning=1)
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(writer, b"x" * 4096)
        os.set_blocking(writer, True)
        file = os.dup(2)
        os.dup2(writer, 2)
        os.ftruncate(file, 0)  # A slow start may have been reported.
        time.sleep(4 * rank)
        print(total())
        """,
        ["3"] * 2,
    ),
    "SIGPIPE is fatal, and a coordinator has gone": Program(
        """
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        start()
        print(raw_total())
        time.sleep(3) if rank else exit_now()
        """,
        ["3"] * 2,
    ),
}
VARIATIONS = {
    "a subgroup goes on after rank 2 ends",
    "a subgroup's first call comes after rank 0 has ended, at nine ranks",
    "9 ranks leave together, while their children have their sockets",
}


def start(jobs, name, library):
    program = PROGRAMS[name]
    return jobs.start_ranks(script(EITHER_WAY, program.source, ENDING), len(program.output), library)


started, job = side_by_side(start, at_once=14)


@pytest.mark.slow
@pytest.mark.parametrize("library", [thorough("torch"), "rankwise"])  # The first only proves the program right.
@pytest.mark.parametrize("name", thorough_except(PROGRAMS.keys() - VARIATIONS, PROGRAMS))
def test_it_finishes(job, name, library):
    program = PROGRAMS[name]
    outcomes = [(rank.wait().returncode, rank.stdout.strip()) for rank in job]
    assert outcomes == list(zip(program.codes, program.output, strict=True)), job
    if not any(program.codes) and "timeout" not in name:  # There the wait is long enough for a report.
        assert not any("rankwise:" in rank.stderr for rank in job), "".join(rank.stderr for rank in job)
