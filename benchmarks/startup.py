"""What rankwise adds to the start of a two-rank job. Run as a script, this is one rank of one sample."""

import compileall
import gc
import importlib.util
import json
import os
import socket
import statistics
import subprocess
import sys
import time

SAMPLES = 9


def measure() -> dict[str, float]:
    """Median seconds, on the slower rank, for the import and for each way to join."""
    (package,) = importlib.util.find_spec("rankwise").submodule_search_locations
    compileall.compile_dir(package, quiet=1)  # As installing does.
    samples = {"import": [], "load": [], "rankwise": [], "torch": []}
    for way in ("rankwise", "torch") * SAMPLES:
        ranks = _job(way)
        samples[way].append(max(rank["join"] for rank in ranks))
        if way == "rankwise":
            for name in ("import", "load"):
                samples[name].append(max(rank[name] for rank in ranks))
    return {name: statistics.median(own) for name, own in samples.items()}


def _job(way):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {**os.environ, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", "benchmarks.startup", way]
    ranks = [subprocess.Popen(command, env={**env, "RANK": str(rank)}, **pipes) for rank in range(2)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:  # They import in turn, or each would be timed against the other's import of torch.
        print(file=rank.stdin, flush=True)
        rank.stdout.readline()
    # Rank 1 comes just after rank 0. If it came first, torch would sleep most of a second before trying again.
    for rank in ranks:
        print(file=rank.stdin, flush=True)
        time.sleep(0.005)
    return [json.loads(rank.communicate()[0]) for rank in ranks]


def _wait_for_go():
    print(flush=True)
    input()
    return time.perf_counter()


def _be_rank(way):
    import torch.distributed as dist

    gc.collect()  # Importing torch leaves a full collection due, which would fall on whatever comes next.
    seconds, start = {}, _wait_for_go()
    if way == "rankwise":
        import rankwise

        seconds["import"] = time.perf_counter() - start
        init = rankwise.init  # Names load on first use.
        seconds["load"] = time.perf_counter() - start
    start = _wait_for_go()
    init() if way == "rankwise" else dist.init_process_group("gloo")
    print(json.dumps({**seconds, "join": time.perf_counter() - start}))
    dist.barrier()


if __name__ == "__main__":
    _be_rank(sys.argv[1])
