"""`make test-gpu`: each test marked `gpu` in a process of its own, so that no hang stops the rest, and then a table.

It needs no `make`: python tests/support/gpu_proof.py
"""

import argparse
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).absolute().parents[2]
sys.path[:1] = FOLDERS = [str(ROOT / "src"), str(ROOT / "tests")]

import torch  # noqa: E402

import rankwise as rw  # noqa: E402
from rankwise.messages import table  # noqa: E402
from support import simulated_gpu  # noqa: E402

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-p", "rankwise.testing.plugin"]
PYTEST += ["-o", "filterwarnings="]  # Each torch and each card has warnings of its own.
WORKERS = 4  # A card runs one process at a time, so more would only slow each other.
SECONDS_FOR_A_TEST, SECONDS_FOR_ALL, SECONDS_FOR_A_TIMING = 150, 450, 60
FIRST = (
    "test_each_rank_has_its_device_and_can_join_again[2]",
    "test_ddp_with_a_gathered_loss_has_the_gradient_of_one_process[2]",
    "test_a_job_that_is_stopped_by_a_signal_resumes_to_the_same_bits",
    "test_a_stop_at_any_step_of_the_loop_leaves_no_trace[2]",
    "test_fsdp_resumes_to_the_same_bits[2]",
    "test_our_call_raises_when_a_rank_ends[is killed]",
    "test_a_save_after_a_crash_leaves_the_file_if_a_collective_cannot_finish",
    "test_every_collective[2]",
    "test_no_call_touches_the_device_before_the_headers_agree[2]",
)
"""What a user needs most. The timings come next, then what CI runs, and the further cases as long as there is time."""


class Outcome(NamedTuple):
    verdict: str
    output: str = ""

    @property
    def is_fine(self):
        return self.verdict in ("held", "skipped", "no time left")


def run(command, limit):
    if limit <= 0:
        return Outcome("NOT RUN")
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            verdict = "FAILED" if process.wait(limit) else "held"
        except subprocess.TimeoutExpired:
            verdict = "HUNG"
            end(process)
        output.seek(0)
        text = output.read()
    return Outcome("skipped" if verdict == "held" and re.search(r"^1 skipped", text, re.M) else verdict, text)


def end(process):
    process.send_signal(signal.SIGINT)  # On which pytest's fixtures, and `rankwise run`, end their ranks.
    try:
        process.wait(3)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        time.sleep(1)
        process.kill()


def listed(selection, marks="gpu"):
    found = subprocess.run(
        [*PYTEST, "--collect-only", "-m", marks, "-k", selection, "tests/gpu"], cwd=ROOT, capture_output=True, text=True
    )
    if found.returncode not in (0, 5):  # 5 means that there are none.
        sys.exit(found.stdout + found.stderr)
    return [line for line in found.stdout.splitlines() if "::" in line]


def in_order(selection):
    """The first tests, the usual ones, and the further ones."""
    tests, further = listed(selection), listed(selection, "gpu and thorough")
    first = [test for name in FIRST for test in tests if test.endswith(f"::{name}")]
    assert selection or len(first) == len(FIRST), "FIRST names a test that is gone."
    return (
        first,
        [test for test in tests if test not in first + further],
        [test for test in further if test not in first],
    )


def run_tests(tests, deadline, *, are_optional=False):
    def run_test(test):
        outcome = run([*PYTEST, test], min(SECONDS_FOR_A_TEST, deadline - time.monotonic()))
        if are_optional and outcome.verdict in ("NOT RUN", "HUNG") and time.monotonic() >= deadline:
            outcome = Outcome("no time left")
        print(f"{outcome.verdict}: {test}" + ("" if outcome.verdict == "held" else f"\n{outcome.output}"), flush=True)
        return outcome

    with ThreadPoolExecutor(WORKERS) as pool:
        return dict(zip(tests, pool.map(run_test, tests), strict=True))


def time_benchmark(name, size, *options):
    command = [sys.executable, "-m", "rankwise", "run", "--share-gpu", "-n", str(size), f"benchmarks/{name}.py"]
    outcome = run([*command, *options], SECONDS_FOR_A_TIMING)
    figures = "\n".join(re.findall(r"^(?:DDP step|Saving) .*", outcome.output, re.M))
    outcome = outcome._replace(output=figures or f"{name}: {outcome.verdict}\n{outcome.output}")
    print(outcome.output, flush=True)
    return outcome


def summary(outcomes):
    cases = {}
    for test, outcome in outcomes.items():
        name, _, case = test.partition("::test_")[2].removesuffix("]").partition("[")
        case = f"{case} rank(s)" if case.isdigit() else case
        cases.setdefault(name.replace("_", " "), {}).setdefault(outcome.verdict, []).append(case)
    rows = [
        (verdict, name + (f" ({', '.join(alike)})" if any(alike) else ""))
        for name, by_verdict in cases.items()
        for verdict, alike in by_verdict.items()
    ]
    return table(rows, most=len(rows))


def versions():
    return (
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(0)}; Python {platform.python_version()}, torch "
        f"{torch.__version__}, nccl {'.'.join(map(str, torch.cuda.nccl.version()))}, rankwise {rw.__version__}"
    )


def rehearse(selection):
    """The same again, in a Python whose torch has one simulated GPU."""
    if why := simulated_gpu.why_unavailable():
        sys.exit(f"Cannot rehearse: {why}.")
    with tempfile.TemporaryDirectory() as folder:
        env = simulated_gpu.environment(folder)
        return subprocess.call([sys.executable, __file__, "-k", selection], env=os.environ | env)


def main():
    parser = argparse.ArgumentParser(prog="make test-gpu OPTIONS=", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run on the simulation, which proves nothing of a GPU")
    parser.add_argument("-k", default="", help="as pytest's")
    options, start = parser.parse_args(), time.monotonic()
    if options.rehearse:
        return rehearse(options.k)
    if not torch.cuda.device_count():
        sys.exit(f"torch {torch.__version__} sees no GPU. To run on the simulation: make test-gpu OPTIONS=--rehearse")

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # It is the same whether or not rankwise is installed.
    is_simulated = "_simulated_gpu" in sys.modules
    os.environ["PYTHONPATH"] = os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), *FOLDERS])
    deadline = start + SECONDS_FOR_ALL * (5 if is_simulated else 1)  # There the CPU does the card's work too.
    first, usual, further = in_order(options.k)
    outcomes, small = run_tests(first, deadline), ["--width=16"] * is_simulated
    timings = [time_benchmark("gpu_step", size, *small) for size in (1, max(2, torch.cuda.device_count()))]
    timings.append(time_benchmark("gpu_save", 1, *small))
    outcomes |= run_tests(usual, deadline) | run_tests(further, deadline, are_optional=True)

    print(f"\n{summary(outcomes)}\n", *(each.output for each in timings), sep="\n")
    held = sum(outcome.verdict == "held" for outcome in outcomes.values())
    print(f"\n{held} of {len(outcomes)} held, in {time.monotonic() - start:.0f} s, on {versions()}")
    return 0 if all(outcome.is_fine for outcome in [*outcomes.values(), *timings]) else 1


if __name__ == "__main__":
    sys.exit(main())
