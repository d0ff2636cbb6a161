"""rankwise's calls, on a default group that someone else made."""

import pytest

MAKERS = {
    "torch": "dist.init_process_group('gloo')",
    "accelerate": "import accelerate; accelerate.Accelerator(cpu=True)",
}
SCRIPT = """
import torch, torch.distributed as dist, rankwise as rw
{make}
group = dist.group.WORLD
{join}
rw.seed(0, per_rank=True)
model = rw.ddp(torch.nn.BatchNorm1d(1)) if {wraps} else torch.nn.BatchNorm1d(1)
with rw.evaluating(model), rw.main_first():
    own = rw.shard(torch.arange(3))
rw.save_checkpoint({{"step": 7}}, "last.pt")
print(rw.rank(), rw.all_gather(own).tolist(), rw.all_reduce(1), rw.load_checkpoint("last.pt"))
rw.shutdown()
assert dist.group.WORLD is group
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("maker", "with_init"),
    [
        ("torch", False),
        ("torch", True),
        ("accelerate", True),
        pytest.param("accelerate", False, marks=pytest.mark.thorough),
    ],
)
def test_the_calls_work_and_the_group_stays_its_makers(jobs, maker, with_init):
    source = SCRIPT.format(make=MAKERS[maker], join="rw.init()" if with_init else "", wraps=with_init)
    for rank, process in enumerate(jobs.run_ranks(source, 2)):
        assert (process.returncode, process.stdout) == (0, f"{rank} [0, 1, 2] 2 {{'step': 7}}\n"), process


def test_the_first_use_of_rankwise_may_be_inside_a_compiled_function(jobs):
    source = """
        import torch, torch.distributed as dist, rankwise as rw
        dist.init_process_group("gloo")

        @torch.compile(backend="eager")
        def loss(x):
            return rw.all_gather(x * 2).square().sum()

        for _ in range(12):  # More than torch's limit of recompilations, at which it would complain.
            x = torch.ones(1 + dist.get_rank(), requires_grad=True)
            (value := loss(x)).backward()
        print(value.item(), x.grad[0].item())
        dist.destroy_process_group()
    """
    for process in jobs.run_ranks(source, 2):
        assert (process.returncode, process.stdout, process.stderr) == (0, "12.0 16.0\n", ""), process
