"""Runs the benchmarks, and prints the tables of docs/performance.md and docs/design.md. Linux only."""

import argparse
import math
import os
import tempfile
from unittest import mock

import rankwise as rw
from benchmarks import checks, collectives, memory, monitor, resuming, scale, startup, status
from rankwise.monitor.timing.tracker import steps_to_time

PARTS = (
    *("collectives", "scheduling", "memory", "startup", "monitor"),
    *("status", "slow_ranks", "checks", "resuming", "scale"),
)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--only", default="", help="the workloads whose names contain this")
    parser.add_argument("--chart", help="write the chart to this SVG file")
    options = parser.parse_args()
    for part in options.parts:
        print(f"\n## {part}\n", flush=True)
        globals()[f"report_{part}"](options)


def report_collectives(options):
    rows = on_ranks(2, collectives.measure, True, options.only)
    print_table(
        ["Workload", "rankwise, ms", "Best peer, ms", "Raw, ms", "Ratio", "Target"],
        [
            [
                row.name,
                ms(row.seconds["rankwise"]),
                f"{ms(row.seconds[row.best_peer])} ({row.best_peer})",
                ms(row.raw),
                times(row.ratio),
                f"{row.target:g}x" + ("" if row.ratio >= row.target else ", short"),
            ]
            for row in rows
        ],
    )
    if options.chart:
        from benchmarks.chart import draw

        draw(rows, options.chart)


def report_scheduling(options):
    by_size = [on_ranks(size, collectives.measure, False, options.only) for size in (2, 4)]
    lines = [[two.name, times(two.ratio), times(four.ratio)] for two, four in zip(*by_size, strict=True)]
    print_table(["Workload", "Ratio at 2 ranks", "Ratio at 4 ranks"], lines)


def report_memory(options):
    lines = [[f"{size} MB", f"{peak:.3f}", ms(seconds)] for size, peak, seconds in on_ranks(2, memory.measure)]
    print_table(["Gather", "Peak extra memory / output", "ms"], lines)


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


def report_resuming(options):
    lines = []
    for is_sharded, megabytes in [(True, 100), (True, 1000), (False, 100), (False, 1000)]:
        with tempfile.TemporaryDirectory(dir=".") as folder:  # /tmp may be in memory.
            found = on_ranks(2, resuming.measure_checkpoints, megabytes, is_sharded, folder)
        lines.append(
            [
                f"{megabytes:,} MB, {'sharded' if is_sharded else 'replicated'}",
                ms(found["copy"]),
                *(f"{found[name] / found['copy']:.2f}" for name in ("pause", "async_save", "torch.save")),
                *(ms(found[name]) for name in ("whole save", "restore")),
                f"{found['save memory']:.2f}; {found['restore memory']:.2f}",
            ]
        )
    pauses = ["Pause of `save`", "Of `dcp.async_save`", "Of `torch.save`"]
    print_table(["State", "One copy, ms", *pauses, "Whole save, ms", "Restore, ms", "Extra memory"], lines)
    extra, seconds = resuming.measure_loader()
    for batch_size, each in extra.items():
        print(f"TrainLoader adds {each * 1e6:.0f} µs to a sample, in batches of {batch_size}.")
    print(f"The first batch deep in an epoch of ten million samples takes {ms(seconds)} ms.")


def report_scale(options):
    header = ["", *(f"{size:,} ranks" for size in scale.SIZES)]
    print_table(header, [[name, *values] for name, values in scale.measure().items()])


def on_ranks(size, measure, *arguments):
    return rw.spawn(measure, *arguments, nprocs=size, device="cpu")[0]


def ms(seconds):
    return f"{seconds * 1000:.3g}" if seconds < 1 else f"{seconds * 1000:.0f}"


def times(ratio):
    return f"{math.floor(ratio * 10) / 10}x"  # Never rounded up.


def print_table(header, lines):
    for line in (header, ["---"] * len(header), *lines):
        print(f"| {' | '.join(line)} |", flush=True)


main()
