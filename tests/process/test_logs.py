import re
import socket
import textwrap

import pytest

import rankwise as rw

HOST = socket.gethostname()
START = """
import logging, sys
import rankwise as rw

log = logging.getLogger("app.train")
"""
SPEAK = """
log.debug("detail")
log.info("step")
log.warning("odd")
"""


def run(jobs, setup, then=SPEAK):
    ranks = jobs.run_ranks(START + textwrap.dedent(setup) + textwrap.dedent(then), 2)
    assert [rank.returncode for rank in ranks] == [0, 0], ranks
    return ranks


def lines(text):
    return re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d ", "", text).splitlines()


@pytest.mark.parametrize(
    "setup", ["rw.configure_logging()", "rw.configure_logging('debug'); rw.init(); rw.configure_logging(20)"]
)
def test_info_once_and_warnings_from_every_rank(jobs, setup):
    main, other = run(jobs, setup)
    assert lines(main.stderr) == ["INFO app.train: step", f"[rank 0 {HOST}] WARNING app.train: odd"]
    assert lines(other.stderr) == [f"[rank 1 {HOST}] WARNING app.train: odd"]


def test_a_traceback_is_one_write_with_every_line_labelled(jobs):
    then = """
        import types
        writes = []
        sys.stderr = types.SimpleNamespace(write=writes.append, flush=lambda: None)
        try:
            1 / 0
        except ZeroDivisionError:
            log.exception("failed")
        (text,) = writes
        print(text, end="")
    """
    shown = run(jobs, "rw.configure_logging()", then)[1].stdout.splitlines()
    assert shown[-1] == f"[rank 1 {HOST}] ZeroDivisionError: division by zero"
    assert len(shown) > 3
    assert all(line.startswith(f"[rank 1 {HOST}] ") for line in shown)


@pytest.mark.parametrize(
    "order", ["add(); rw.configure_logging()", "rw.configure_logging(); add(); rw.configure_logging()"]
)
@pytest.mark.parametrize("loggers", [["app"], [""], ["app", ""]], ids=["named", "root", "both"])
def test_the_users_console_handlers_show_each_line_once(jobs, order, loggers):
    setup = f"""
        def add():
            for name in {loggers}:
                handler = logging.StreamHandler()
                handler.setFormatter(logging.Formatter("mine: %(message)s"))
                logging.getLogger(name).addHandler(handler)
        {order}
    """
    main, other = run(jobs, setup)
    assert main.stderr == f"mine: step\n[rank 0 {HOST}] mine: odd\n"
    assert other.stderr == f"[rank 1 {HOST}] mine: odd\n"


def test_we_show_what_the_users_console_handler_turns_down(jobs):
    setup = """
        handler = logging.StreamHandler(sys.stdout)
        handler.addFilter(lambda record: record.levelno == logging.INFO)
        log.addHandler(handler)
        rw.configure_logging()
    """
    main, _ = run(jobs, setup)
    assert (main.stdout, lines(main.stderr)) == ("step\n", [f"[rank 0 {HOST}] WARNING app.train: odd"])


def test_what_the_users_handler_for_stderr_drops_stays_hidden(jobs):
    setup = """
        logging.basicConfig(format="%(message)s")
        logging.root.handlers[0].addFilter(lambda record: record.msg != "odd")
        rw.configure_logging()
    """
    assert [rank.stderr for rank in run(jobs, setup)] == ["step\n", ""]


def test_a_logger_that_does_not_propagate_keeps_the_records_of_a_shared_handler(jobs):
    setup = """
        logging.basicConfig(format="%(message)s")
        log.propagate, log.handlers = False, logging.root.handlers[:]
        rw.configure_logging()
    """
    assert run(jobs, setup)[1].stderr.startswith("step\n")


def test_each_rank_has_a_complete_file_and_the_users_file_is_untouched(jobs):
    setup = """
        logging.basicConfig(filename=f"mine-{rw.rank()}", level="DEBUG", format="%(message)s")
        rw.configure_logging(directory="logs/run")
        log.info("first")
        rw.configure_logging(directory="logs/run")
    """
    _, other = run(jobs, setup)
    assert lines(other.stderr) == [f"[rank 1 {HOST}] WARNING app.train: odd"]
    for rank in range(2):
        ours = lines((jobs.folder / f"logs/run/rank-{rank}.log").read_text())
        assert ours == ["INFO app.train: first", "INFO app.train: step", "WARNING app.train: odd"]
        assert (jobs.folder / f"mine-{rank}").read_text() == "first\ndetail\nstep\nodd\n"


def test_a_rank_that_only_init_reveals_is_not_main(jobs):
    source = """
        rw.configure_logging()
        rw.init(placement=rw.Placement(rank=int(sys.argv[1]), world_size=2, launcher="ours", store_file="store"))
    """
    ranks = [jobs.start(START + textwrap.dedent(source) + SPEAK, rank) for rank in range(2)]
    assert lines(ranks[1].wait().stderr) == [f"[rank 1 {HOST}] WARNING app.train: odd"]


@pytest.mark.parametrize("level", ["loud", None, 1.5])
def test_a_bad_level_is_refused(level):
    with pytest.raises(ValueError, match=f"level must be .* not {level!r}"):
        rw.configure_logging(level)


@pytest.mark.parametrize(
    "setup",
    [
        "rw.init(); rw.configure_logging(directory='.')",
        "rw.configure_logging(directory='old'); rw.init(); rw.configure_logging(directory='.')",
        "logging.captureWarnings(True); rw.configure_logging(directory='.'); rw.init()",
    ],
)
def test_a_ranks_file_holds_its_warnings_and_its_last_traceback(jobs, setup):
    then = """
        import threading, warnings, torch
        from rankwise.monitor import times
        times.SETTLE *= 1000  # Or the monitor may interrupt the call, and name the error once more.
        warnings.warn(f"odd on {rw.rank()}")
        thread = threading.Thread(target=lambda: {}["key"], name="reader")
        thread.start(), thread.join()
        rw.barrier()
        if rw.rank() == 1:
            raise ValueError("bad batch")
        torch.distributed.all_reduce(torch.ones(1))
    """
    ranks = jobs.run_ranks(START + setup + textwrap.dedent(then), 2)
    files = [(jobs.folder / f"rank-{rank}.log").read_text() for rank in range(2)]
    for rank, file in enumerate(files):
        for text in f"UserWarning: odd on {rank}", "KeyError: 'key'", "ValueError: bad batch":
            assert (file.count(text), ranks[rank].stderr.count(text)) == (1, 1), (text, file, ranks)
    assert "PeerError: " in files[0]
    assert files[1].endswith('raise ValueError("bad batch")\nValueError: bad batch\n')


def test_a_second_call_labels_a_new_formatter_and_no_file_that_shares_it(jobs):
    setup = """
        handler = logging.StreamHandler()
        log.addHandler(handler)
        rw.configure_logging()
        log.warning("first")
        handler.filters.clear()
        handler.setFormatter(logging.Formatter("mine: %(message)s"))
        log.addHandler(file := logging.FileHandler("mine"))
        file.setFormatter(handler.formatter)
        rw.configure_logging()
    """
    _, other = run(jobs, setup)
    assert other.stderr == f"[rank 1 {HOST}] first\n[rank 1 {HOST}] mine: odd\n"
    assert "[rank" not in (jobs.folder / "mine").read_text()


def test_the_files_hooks_outlast_catch_warnings_and_shutdown(jobs):
    source = """
        import warnings
        with warnings.catch_warnings():
            rw.configure_logging(directory="first")
        with rw.init():
            rw.configure_logging(directory="second")
            warnings.warn("odd")
        raise ValueError("late")
    """
    _, other = jobs.run_ranks(START + textwrap.dedent(source), 2)
    assert other.stderr.count("UserWarning: odd") == 1
    assert other.stderr.endswith("\nValueError: late\n")
    assert "UserWarning: odd" in (jobs.folder / "second/rank-1.log").read_text()


def test_torchs_prefix_ends_with_the_job_even_under_our_hook(jobs):
    _, other = jobs.run_ranks(
        START + "with rw.init(): rw.configure_logging(directory='.')\nraise ValueError('late')", 2
    )
    assert other.stderr.endswith("\nValueError: late\n")


def test_a_full_disk_does_not_stop_the_move_to_another_folder(jobs):
    source = """
        os.symlink("/dev/full", "rank-0.log")
        rw.configure_logging(directory=".")
        logging.info("lost")
        rw.configure_logging(directory="other")
        logging.info("kept")
    """
    job = jobs.start("import os\n" + START + textwrap.dedent(source)).wait()
    assert job.returncode == 0, job
    assert "kept" in (jobs.folder / "other/rank-0.log").read_text()


def test_the_file_has_the_traceback_though_an_earlier_hook_ends_the_process(jobs):
    source = """
        import os
        sys.excepthook = lambda *_: os._exit(3)
        rw.configure_logging(directory=".")
        raise ValueError("last")
    """
    assert jobs.start(START + textwrap.dedent(source)).wait().returncode == 3
    assert (jobs.folder / "rank-0.log").read_text().endswith("ValueError: last\n")


@pytest.mark.slow
def test_a_file_that_hangs_does_not_hide_the_traceback(jobs):
    source = """
        import time
        logging.FileHandler.emit = lambda *_: time.sleep(600)
        rw.configure_logging(directory=".")
        raise ValueError("last")
    """
    jobs.start(START + textwrap.dedent(source)).wait_for("ValueError: last")
