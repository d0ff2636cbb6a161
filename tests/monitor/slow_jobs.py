"""Jobs with a slow rank or without, for the tests and the benchmark."""

import re

from monitor.matrix import script

SOURCE = script("""
    import ctypes, json, random
    model_kind, late, where, seconds, limit = *sys.argv[1:4], *map(float, sys.argv[4:])
    from rankwise.monitor import times
    patch(times, "BEAT", 0.025)  # With a stall_warning of 3 s, that gives as many lines as the defaults do.
    record_blame()
    world = rw.init(stall_warning=limit)
    rw.seed(0, per_rank=False)
    turns = random.Random(int(os.environ["MASTER_PORT"]))
    extra = 0

    def work(seconds):
        torch.cuda._sleep(int(seconds * 1e9)) if world.device.type == "cuda" else time.sleep(seconds)

    class Work(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            work(seconds / 2)
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            work(seconds / 2)
            if extra and where == "backward":
                work(extra) if world.device.type == "cuda" else time.sleep(extra)  # slow backward
            return gradient

    class Layer(torch.nn.Linear):
        def forward(self, x):
            return Work.apply(super().forward(x))

    def load():
        if extra and where == "loader":
            time.sleep(extra)  # slow loader
        if extra and where == "gil":
            ctypes.PyDLL(None).usleep(int(extra * 1e6))  # slow gil
        until = time.perf_counter() + extra * (where == "python")
        while time.perf_counter() < until: pass  # slow python
        return torch.randn(4, 4, device=world.device)

    model = torch.nn.Sequential(Layer(4, 4), torch.nn.Linear(4, 4)).to(world.device)
    if model_kind == "buffers":
        model.register_buffer("mean", torch.zeros(4, device=world.device))
    if model_kind == "fsdp":
        from torch.distributed.fsdp import fully_shard
        for module in (*model, model):
            fully_shard(module)
    elif model_kind != "calls":
        model = rw.ddp(model) if model_kind == "ddp" else torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0) if model_kind not in ("calls", "no optimizer") else None

    ends = []
    while len(ends) % 20 != 10 or not rw.any_rank(os.path.exists("enough")):
        slow_rank = {"nobody": None, "anybody": turns.randrange(world.size)}.get(late, late)
        extra = 0.3 * seconds * (str(world.rank) == str(slow_rank))
        model(load()).sum().backward()
        if optimizer:
            optimizer.step()
        if model_kind == "calls":
            rw.all_reduce(torch.ones(1, device=world.device))
        # A host that runs ahead loads while the GPU works, which costs nothing.
        if world.device.type == "cuda" and (where == "loader" or len(ends) % 20 == 9):
            torch.cuda.synchronize()
        ends.append(time.perf_counter())
        if len(ends) % 50 == 0:
            rw.print("step", len(ends), flush=True)
    rw.print("seconds", (ends[-1] - ends[9]) / (len(ends) - 10))
""")
REPORT = re.compile(r"slows the job down\. .* which costs (\d+)% of the time\. (.*)")


def start(jobs, model="ddp", late=1, where="loader", *, size=3, seconds=0.1, stall_warning=5):
    """`late` is a rank that takes 30% longer, "nobody", or "anybody" for another in each step."""
    return jobs.start_ranks(SOURCE, size, model, late, where, seconds, stall_warning)


def finish(jobs, ranks):
    """Returns the seconds of a step."""
    (jobs.folder / "enough").touch()
    assert [rank.wait().returncode for rank in ranks] == [0] * len(ranks), ranks
    return float(ranks[0].stdout.split()[-1])
