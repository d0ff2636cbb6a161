"""`make test-gpu`: each test marked `gpu` in a process of its own, so that no hang stops the rest, and then a table."""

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

import torch

import rankwise as rw
from rankwise.messages import table
from support import simulated_gpu

ROOT = Path(__file__).parents[2]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-p", "rankwise.testing.plugin"]
WORKERS = 4  # A card runs one process at a time, so more would only slow each other.
SECONDS_FOR_A_TEST, SECONDS_FOR_ALL, SECONDS_FOR_A_TIMING = 150, 370, 40


class Outcome(NamedTuple):
    verdict: str
    output: str = ""

    @property
    def is_fine(self):
        return self.verdict in ("held", "skipped")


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


def run_tests(selection, deadline):
    listed = subprocess.check_output([*PYTEST, "--collect-only", "-m", "gpu", "-k", selection, "tests/gpu"], cwd=ROOT)
    tests = [line for line in listed.decode().splitlines() if "::" in line]

    def run_test(test):
        outcome = run([*PYTEST, test], min(SECONDS_FOR_A_TEST, deadline - time.monotonic()))
        print(f"{outcome.verdict}: {test}" + ("" if outcome.verdict == "held" else f"\n{outcome.output}"), flush=True)
        return outcome

    with ThreadPoolExecutor(WORKERS) as pool:
        return dict(zip(tests, pool.map(run_test, tests), strict=True))


def time_a_step(size, is_simulated):
    command = [sys.executable, "-m", "rankwise", "run", "--share-gpu", "-n", str(size), "benchmarks/gpu_step.py"]
    return run([*command, *(["--width=16"] if is_simulated else [])], SECONDS_FOR_A_TIMING)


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
        env["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
        return subprocess.call([sys.executable, "-m", __spec__.name, "-k", selection], env=os.environ | env)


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
    patience = 3 if is_simulated else 1  # There the CPU does the card's work too.
    outcomes = run_tests(options.k, start + patience * SECONDS_FOR_ALL)
    timings = [time_a_step(size, is_simulated) for size in (1, max(2, torch.cuda.device_count()))]

    print(f"\n{summary(outcomes)}\n")
    for timing in timings:
        print(
            "\n".join(re.findall(r"DDP step.*", timing.output)) or f"Timing a step: {timing.verdict}\n{timing.output}"
        )
    held = sum(outcome.verdict == "held" for outcome in outcomes.values())
    print(f"\n{held} of {len(outcomes)} held, in {time.monotonic() - start:.0f} s, on {versions()}")
    return 0 if all(outcome.is_fine for outcome in [*outcomes.values(), *timings]) else 1


if __name__ == "__main__":
    sys.exit(main())
