"""A script that joins its job and tells its place, and the check of what its ranks have told."""

import json

PROBE = """
    import json, os, socket, sys
    import torch, torch.distributed as dist
    import rankwise as rw

    world = rw.init()
    total = torch.tensor(world.rank + int(os.environ.get("ADD", 0)))
    dist.all_reduce(total)
    told = {**vars(world), "device": str(world.device), "host": socket.gethostname()}
    told |= {"sums": [int(total), rw.all_reduce(world.rank + int(os.environ.get("ADD", 0)))]}
    sys.stdout.write(json.dumps(told) + "\\n")
"""


def check_job(processes, launcher, hosts, *, add=0):
    """`hosts` has the host of each rank. `add` is the ADD that the job was given."""
    processes = processes if isinstance(processes, list) else [processes]
    assert [process.wait(120).returncode for process in processes] == [0] * len(processes), processes
    lines = (line for process in processes for line in process.stdout.splitlines())
    told = sorted(map(json.loads, lines), key=lambda rank: rank["rank"])
    nodes = sorted(set(hosts))
    assert told == [
        {
            "rank": rank,
            "size": len(hosts),
            "local_rank": hosts[:rank].count(host),
            "local_size": hosts.count(host),
            "node_rank": nodes.index(host),
            "node_count": len(nodes),
            "device": "cpu",
            "backend": "gloo",
            "launcher": launcher,
            "host": host,
            "sums": [sum(range(add, add + len(hosts)))] * 2,
        }
        for rank, host in enumerate(hosts)
    ], processes


def noise(process):
    """Its stderr, less the notice that is due when a busy machine starts one rank 10 s after another."""
    return [line for line in process.stderr.splitlines() if "still waiting for" not in line]
