"""Other libraries, on the group that `init` made."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchmetrics.classification import MulticlassAccuracy

import rankwise as rw


def linear(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(4, 4)


def sharded(net):
    fully_shard(net, mesh=init_device_mesh("cpu", (rw.world_size(),)))
    return net


@pytest.mark.ranks(4)
def test_collectives_run_on_the_subgroups_of_a_device_mesh():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    row, column = divmod(rw.rank(), 2)
    assert rw.all_gather([rw.rank()], group=mesh.get_group("model")) == [2 * row, 2 * row + 1]
    assert rw.broadcast(rw.rank(), source=1, group=mesh.get_group("data")) == 2 + column
    total = torch.tensor(rw.rank())
    dist.all_reduce(total, group=mesh.get_group("data"))
    assert total == rw.all_reduce(rw.rank(), group=mesh.get_group("data")) == 2 + 2 * column


@pytest.mark.ranks(2)
@pytest.mark.skipif(torch.__version__ < "2.7", reason="its FSDP2 cannot run a forward pass on the CPU")
def test_fsdp2_with_a_gathered_loss_has_the_gradient_of_one_process():
    whole, net, data = linear(), sharded(linear()), torch.randn(3, 4)
    whole(data).logsumexp(0).sum().backward()
    rw.all_gather(net(rw.shard(data))).logsumexp(0).sum().backward()
    torch.testing.assert_close(net.weight.grad.full_tensor(), whole.weight.grad)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:TypedStorage")  # from within torch 2.6's own writer
def test_sharded_state_goes_to_torch_distributed_checkpoint(tmp_path):
    state = sharded(linear()).state_dict()
    for weights_only in (True, False):
        with pytest.raises((TypeError, rw.PeerError), match=r'state\["weight"\].*belongs to torch.distributed.check'):
            rw.save_checkpoint(state, tmp_path / "last.pt", weights_only=weights_only)
    dcp.save(state, checkpoint_id=tmp_path / "sharded")
    other = sharded(linear(seed=1))
    dcp.load(other.state_dict(), checkpoint_id=tmp_path / "sharded")
    assert torch.equal(other.weight.full_tensor(), linear().weight)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:OMP_NUM_THREADS")  # accelerate's own advice
def test_accelerate_joins_the_same_job():
    accelerator = Accelerator(cpu=True)
    assert (accelerator.process_index, accelerator.num_processes) == (rw.rank(), 2)
    model = accelerator.prepare(net := linear(seed=rw.rank()))
    accelerator.backward(model(torch.randn(2, 4)).sum())
    rw.assert_same([net.weight, net.weight.grad])
    assert rw.unwrap(model) is net
    assert accelerator.gather(torch.tensor([rw.rank()])).tolist() == rw.all_gather([rw.rank()]) == [0, 1]


@pytest.mark.ranks(2)
def test_torchmetrics_scores_uneven_shards():
    guesses, labels = torch.tensor([0, 1, 2, 2, 0]), torch.tensor([0, 1, 2, 0, 1])
    accuracy = MulticlassAccuracy(3, average="micro")
    accuracy.update(rw.shard(guesses), rw.shard(labels))
    assert accuracy.compute() == pytest.approx(3 / 5)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch raises and hides it at any graph break.
@pytest.mark.slow
def test_a_compiled_step_that_gathers_is_right_and_stops_compiling(capfd):
    whole = linear()
    model = rw.ddp(copy.deepcopy(whole))
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    @torch.compile(backend=backend)
    def step(rows):
        gathered = rw.all_gather(model(rows).tanh())
        (gathered @ gathered.T).logsumexp(0).sum().backward()

    counts = []
    for length in (5, 7, 9, 4, 11, 6, 8, 13, 15, 10):
        data = torch.randn(length, 4)
        step(rw.shard(data))
        expected = whole(data).tanh()
        (expected @ expected.T).logsumexp(0).sum().backward()
        torch.testing.assert_close(model.module.weight.grad, whole.weight.grad)
        counts.append(len(graphs))
    assert 0 < counts[2] == counts[-1]
    # torch says that of any compiled DDP.
    assert [line for line in capfd.readouterr().err.splitlines() if "Profiler record function" not in line] == []
