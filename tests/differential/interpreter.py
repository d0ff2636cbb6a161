"""One rank of a program from programs.py: python interpreter.py torch|rankwise PROGRAM. It prints its results."""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist

IS_PLAIN, PROGRAM = sys.argv[1] == "torch", json.loads(sys.argv[2])
RANK = int(os.environ["RANK"])
kept = []  # On torch 2.6, destroying a group deadlocks while gloo's thread frees a tensor.
if not IS_PLAIN:
    import rankwise as rw
    from rankwise import runtime

    exec(Path(__file__).parents[1].joinpath("support/blame.py").read_text(), {})


def collective(step, number):
    own = torch.full((step["length"],), 100 * number + RANK)
    kept.append(own)
    arguments = step["do"], own, groups[step["group"]], step["root"]
    if step["style"] == "checked" and not IS_PLAIN:
        result = checked(*arguments)
    elif step["style"] == "in a thread":
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(raw, *arguments).result()
    else:
        result = raw(*arguments, asynchronous=step["style"] == "asynchronous")
    return int(result.sum())


def checked(name, own, group, root):
    root = dist.get_group_rank(group, root)
    if name == "gather":
        return torch.cat(rw.gather_object(own, root, group=group) or [own])
    if name == "barrier":
        return rw.barrier(group=group) or own
    return rw.all_reduce(own, group=group) if name == "sum" else rw.broadcast(own, root, group=group)


def raw(name, own, group, root, asynchronous=False):
    parts = [own.clone() for _ in range(group.size())] if name == "gather" and root == RANK else None
    kept.append(parts)
    function, *arguments = {
        "sum": (dist.all_reduce, own),
        "broadcast": (dist.broadcast, own, root),
        "gather": (dist.gather, own, parts, root),
        "barrier": (dist.barrier,),
    }[name]
    if work := function(*arguments, group=group, async_op=asynchronous):
        work.wait()
    return torch.cat(parts or [own])


def threads(step, number):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(collective, [call for call in step["calls"] if RANK in call["ranks"]], [number] * 2))


def ddp(step, number):
    torch.manual_seed(number)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1), process_group=groups[step["group"]])
    model(torch.full((2,), 60.0 * RANK)).sum().backward()
    return round(model.module.weight.grad.sum().item())


def send(step, number):
    (source, destination), value = step["ranks"], torch.tensor(number + RANK)
    for _ in range(step["times"]):
        dist.send(value, destination) if source == RANK else dist.recv(value, source)
    return int(value)


def pause(step, number):
    if step["how"] == "sleep":
        time.sleep(step["seconds"])
    elif step["how"] == "hold the GIL":
        ctypes.PyDLL(None).system(f"sleep {step['seconds']}".encode())
    else:
        subprocess.run(f"kill -STOP $PPID; sleep {step['seconds']}; kill -CONT $PPID", shell=True, check=True)


def fork(step, number):
    if (child := os.fork()) == 0:
        [signal.pause, lambda: os._exit(0), lambda: os.kill(os.getpid(), signal.SIGKILL)][step["variant"]]()
    return step["variant"] and os.waitpid(child, 0)[1]


def handled_error(step, number):
    if step["variant"] == 0:
        ctypes.pythonapi.PyRun_SimpleString(b"import absent_module")
        return
    try:
        raise ValueError("handled")
    except ValueError:
        sys.excepthook(*sys.exc_info())


def reset(step, number):
    """The heartbeats' connections, as a firewall might. gloo survives no reset, and plain torch has no others."""
    heartbeats = [] if IS_PLAIN else runtime.current().activity.monitor._heartbeats
    for link in filter(None, [heartbeat._link for heartbeat in heartbeats]):  # An earlier reset may not be over.
        with contextlib.suppress(OSError), link.socket.dup() as connection:
            unspecified = socket.AF_UNSPEC.to_bytes(16, sys.byteorder)
            assert ctypes.CDLL(None).connect(connection.fileno(), unspecified, len(unspecified)) == 0


def finish(step, number):
    if step["how"].endswith("child") and os.fork() == 0:
        signal.pause()
    if step["how"].startswith("os._exit"):
        os._exit(0)
    if step["how"] == "exit":
        dist.destroy_process_group()
        sys.exit()


def fault(step, number):
    """Those that last go on until the file `go` exists."""
    how = step["how"]
    if how.endswith("child") and os.fork() == 0:
        signal.pause()
    if how.startswith("kill"):
        os.kill(os.getpid(), signal.SIGKILL)
    if how in ("raise", "leave"):
        raise ValueError("planted") if how == "raise" else SystemExit
    wait = "until [ -e go ]; do sleep 0.1; done"
    command = f"kill -STOP $PPID; {wait}; kill -CONT $PPID" if how == "stop" else wait
    (ctypes.PyDLL if how == "hold the GIL" else ctypes.CDLL)(None).system(command.encode())


if IS_PLAIN:
    dist.init_process_group(PROGRAM["backend"])
else:
    rw.init(backend=PROGRAM["backend"])
groups = [dist.group.WORLD, *map(dist.new_group, PROGRAM["groups"][1:])]
dist.barrier()
for number, step in enumerate(PROGRAM["steps"]):
    if RANK in step["ranks"]:
        action = collective if "style" in step else globals()[step["do"].replace(" ", "_")]
        print(number, action(step, number), flush=True)
        if step["do"] == "finish":
            break
if IS_PLAIN:  # A worker thread of gloo's that outlives the interpreter aborts it.
    dist.destroy_process_group()
groups.clear()
