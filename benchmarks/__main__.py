"""Runs the benchmarks, and prints the tables of docs/performance.md. Linux only."""

import argparse
import itertools
import math
import os
import re
import statistics
import tempfile
from unittest import mock

import rankwise as rw
from benchmarks import (
    breakdown,
    checkpoints,
    checks,
    collectives,
    data,
    delay,
    features,
    memory,
    monitor,
    restarts,
    scale,
    startup,
    status,
)
from rankwise.monitor.stragglers import steps_to_time

PARTS = (
    *("collectives", "breakdown", "scheduling", "delay", "memory", "startup", "monitor"),
    *("status", "slow_ranks", "checks", "checkpoints", "data", "restarts", "watch", "scale"),
    *("calls", "commands"),
)
SMALL = "float|small|Diff|0.5 MB"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--only", default="", help="the workloads whose names match this regular expression")
    parser.add_argument("--runs", type=int, default=3, help="jobs for each table of collectives or memory")
    parser.add_argument("--chart", help="write the chart to this SVG file")
    options = parser.parse_args()
    for part in options.parts:
        print(f"\n## {part}\n", flush=True)
        globals()[f"report_{part}"](options)


def report_collectives(options):
    runs = [on_ranks(2, collectives.measure, True, options.only) for _ in range(options.runs)]
    print_runs(runs)
    if options.chart:
        from benchmarks.chart import draw

        draw(list(zip(*runs, strict=True)), options.chart)


def report_breakdown(options):
    runs = [on_ranks(2, breakdown.measure) for _ in range(options.runs)]
    print_table(["Call", "ms"], [[name, spread([run[name] for run in runs], ms)] for name in runs[0]])


def report_scheduling(options):
    print_runs([on_ranks(4, collectives.measure, False, options.only or SMALL) for _ in range(options.runs)])


def report_delay(options):
    print_runs([delay.measure(options.only or SMALL) for _ in range(options.runs)])


def print_runs(runs):
    lines = [
        [
            rows[0].name,
            ms(statistics.median(row.ours for row in rows)),
            spread([row.library / row.ours for row in rows], times),
            spread([row.expert / row.ours for row in rows], times),
        ]
        for rows in zip(*runs, strict=True)
    ]
    print_table(["Workload", "rankwise, ms", "Against the best library", "Against the expert"], lines)


def report_memory(options):
    runs = [on_ranks(2, memory.measure) for _ in range(options.runs)]
    lines = []
    for name in runs[0]:
        peaks, seconds = zip(*(run[name] for run in runs), strict=True)
        lines.append([name, spread(peaks, "{:.2f}".format), spread(seconds, ms)])
    print_table(["Gather", "Peak extra memory / output", "ms"], lines)
    print(f"100,000 leaves take {spread([on_ranks(2, memory.measure_leaves) for _ in range(options.runs)], ms)} ms.")


def report_startup(options):
    seconds = startup.measure()
    print(f"import rankwise: {ms(seconds['import'])} ms; with all that init needs: {ms(seconds['load'])} ms")
    print(f"rankwise.init: {ms(seconds['rankwise'])} ms; init_process_group: {ms(seconds['torch'])} ms")


def report_monitor(options):
    step, ratio, share = on_ranks(2, monitor.measure)
    print(f"A DDP step of {ms(step)} ms takes {ratio:.3f} times as long with the monitor on.")
    print(f"The monitor's threads use {share:.3%} of a core on rank 0.")


def report_status(options):
    with mock.patch.dict(os.environ, RANKWISE_STALL_WARNING="0"):  # It sets up the hooks itself.
        timed, other = (on_ranks(2, status.measure_hooks, is_timed) for is_timed in (True, False))
    share = steps_to_time(2) * 0.01 / 120  # of steps of 10 ms, with the default `stall_warning`
    print(f"The hooks add {timed * 1e6:.0f} µs to a step that is timed, and {other * 1e6:.0f} µs to any other.")
    print(f"That is {(share * timed + (1 - share) * other) / 0.01:.2%} of a step of 10 ms.")
    print(f"The status of 16,384 ranks is built in {ms(status.measure_snapshot())} ms.")
    for name, seconds in status.measure_answers().items():
        print(f"`rankwise status` answers for {name} within {seconds:.2f} s.")


def report_slow_ranks(options):
    lines = []
    for device, on_simulation in {"CPU": False, "Simulated GPU": True}.items():
        if not (on_simulation and status.simulated_gpu.why_unavailable()):
            found = status.measure_finding(on_simulation=on_simulation)
            errors = found["slow"][1]
            wrong = [f"{found[kind][0]} of {status.JOBS[kind]}" for kind in ("nobody", "anybody")]
            lines.append([device, f"{len(errors)} of {status.JOBS['slow']}", f"{max(errors, default=0):.1f}", *wrong])
    named = ["Even jobs with a report", "Uneven jobs with a report"]
    print_table(["", "Slow rank named", "Largest error of the cost, points", *named], lines)


def report_checks(options):
    lines = []
    for tensors, megabytes in [(1, 100), (100, 100), (100, 1000)]:
        check, copy, extra = on_ranks(2, checks.measure_replicas, tensors, megabytes)
        lines.append([f"{megabytes:,} MB in {tensors}", ms(check), f"{check / copy:.2f}", f"{extra / 1e6:.1f}"])
    print_table(["Parameters", "ms per 100 MB", "Over one copy", "Extra memory, MB"], lines)
    ours, by_hand = on_ranks(2, checks.measure_loop)
    print(f"until_shortest takes {ours * 1e6:.0f} µs an item, and dist.all_reduce of a flag {by_hand * 1e6:.0f} µs.")
    with tempfile.TemporaryDirectory() as folder:
        in_loop, alone = on_ranks(2, checks.measure_checkpoints_loop, folder)
    print(f"checkpoints.loop adds {(in_loop - alone) * 1e6:.0f} µs to a batch of {alone * 1e6:.0f} µs.")


def report_checkpoints(options):
    sizes = {"90 large tensors": [360], "3,000 small tensors": [50]}
    print_table(
        ["State", "Pause, ms", "`async_save`'s pause", "`torch.save`", "`dcp.save`", "`dcp.load`", "Memory"], []
    )
    for name in checkpoints.MODELS:
        for megabytes, kind in itertools.product(sizes.get(name, [100, 2000]), ["DDP", "FSDP2"]):
            if re.search(options.only, title := f"{name}, {megabytes:,} MB, {kind}"):
                with tempfile.TemporaryDirectory(dir=".") as folder:  # /tmp may be in memory.
                    found = on_ranks(2, checkpoints.measure, name, megabytes, kind == "FSDP2", folder)
                pairs = (
                    ("async_save", "save"),
                    ("torch.save", "save"),
                    ("dcp.save", "whole save"),
                    ("dcp.load", "restore"),
                )
                ratios = (times(found[theirs] / found[ours]) for theirs, ours in pairs)
                memory = f"{found['save memory']:.2f}; {found['restore memory']:.2f}"
                print(f"| {title} | {ms(found['save'])} | {' | '.join(ratios)} | {memory} |", flush=True)


def report_data(options):
    lines = []
    for name, make in data.DATASETS.items():
        for batch_size, workers in (8, 0), (256, 0), (64, 2):
            ours, stock = data.measure_loader(make(), batch_size, workers)
            lines.append([name, str(batch_size), str(workers), ms(stock), ms(ours)])
    print_table(["Dataset", "Batch", "Workers", "`DataLoader`, ms", "`TrainLoader`, ms"], lines)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        ours, static, ideal = on_ranks(4, data.measure_balance, f"{folder}/sorted")
        print(f"On sorted items, map takes {ours:.1f} s, shard {static:.1f} s, and the ideal is {ideal:.1f} s.")
        for count in 100_000, 1_000_000:
            seconds, nbytes = on_ranks(1, data.measure_map, count, f"{folder}/{count}")
            print(f"At {count:,} items, map costs {seconds * 1e6:.1f} µs an item, and {nbytes / 1e6:.0f} MB.")
    seconds = data.measure_resume()
    print(f"The first batch deep in an epoch of ten million samples takes {ms(seconds)} ms.")


def report_restarts(options):
    after_kill, fresh = restarts.measure_kill()
    print(
        f"From a kill to the next step: {after_kill:.1f} s. From a fresh start to the first: {fresh:.1f} s.", flush=True
    )
    ours, theirs = restarts.measure_deadlock()
    print(f"A deadlock is over after {ours:.0f} s, and under torchrun after {theirs:.0f} s: {times(theirs / ours)}.")


def report_watch(options):
    print(f"It adds {ms(monitor.measure_bare_python())} ms to a Python that never imports torch.")
    step, ratio, _ = monitor.measure_watched()
    print(f"A plain DDP step of {ms(step)} ms takes {ratio:.3f} times as long beside the monitor's threads.")


def report_calls(options):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        runs = [on_ranks(2, features.measure_calls, folder) for _ in range(options.runs)]
    lines = [
        [
            name,
            ms(statistics.median(run[name][0] for run in runs)),
            spread([run[name][1] / run[name][0] for run in runs], times),
        ]
        for name in runs[0]
    ]
    print_table(["Task", "rankwise, ms", "Against plain torch"], lines)


def report_commands(options):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        found = features.measure_commands(os.path.abspath(folder))
    print_table(["Command", "s", "Beside it, s"], [[name, *map("{:.2f}".format, pair)] for name, pair in found.items()])


def report_scale(options):
    header = ["What", *(f"{size:,} ranks" for size in scale.SIZES)]
    print_table(header, [[name, *values] for name, values in scale.measure().items()])


def on_ranks(size, measure, *arguments):
    return rw.spawn(measure, *arguments, nprocs=size, device="cpu")[0]


def ms(seconds):
    return f"{seconds * 1000:.3g}" if seconds < 1 else f"{seconds * 1000:.0f}"


def spread(values, show):
    """The median, and the range."""
    return f"{show(statistics.median(values))} ({show(min(values))} to {show(max(values))})"


def times(ratio):
    steps = 10 if ratio >= 0.1 else 100
    return f"{math.floor(ratio * steps) / steps}x"  # Never rounded up.


def print_table(header, lines):
    for line in (header, ["---"] * len(header), *lines):
        print(f"| {' | '.join(line)} |", flush=True)


main()
