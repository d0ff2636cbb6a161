import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from collectives.values import assert_equal
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import rankwise as rw

SPLITS = {1: [[6]], 2: [[3, 3], [5, 1], [0, 6]], 3: [[3, 3, 3], [5, 3, 1], [5, 3, 0], [0, 4, 0]], 5: [[2, 0, 3, 1, 4]]}
WIDTHS = (4, 6_000)  # Two rows of the second do not fit in a header.

assert_close = functools.partial(torch.testing.assert_close, rtol=0, atol=1e-12)


class Towers(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.image, self.text = torch.nn.Linear(3, width), torch.nn.Linear(3, width)
        self.scale = torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return {"image": F.normalize(self.image(x)), "text": F.normalize(self.text(x))}, self.scale * 1


def contrastive(rows, scale):
    return F.cross_entropy(scale * rows["image"] @ rows["text"].T, torch.arange(len(rows["text"])))


def whole_loss(rows, scale):
    return contrastive(rw.all_gather(dict(sorted(rows.items(), reverse=rw.is_main()))), scale)


def loss_on_local_rows(rows, scale):
    texts, sizes = rw.all_gather(rows["text"], return_sizes=True)
    labels = sum(sizes[: rw.rank()]) + torch.arange(sizes[rw.rank()])
    return F.cross_entropy(scale * rows["image"] @ texts.T, labels, reduction="sum") * len(sizes) / sum(sizes)


def gathered_along_columns(rows, scale):
    return contrastive({key: rw.all_gather(part.T, dim=-1).T for key, part in rows.items()}, scale)


def recomputed(rows, scale):
    return checkpoint(whole_loss, rows, scale, use_reentrant=False)


def alignment(rows, scale):
    return (scale * rows["image"].sum(0) * rows["text"].sum(0)).sin().sum()


def summed(rows, scale):
    return alignment(rw.all_reduce({key: part.sum(0, keepdim=True) for key, part in rows.items()}), scale)


def averaged(rows, scale):
    means = rw.all_reduce({key: part.sum(0, keepdim=True) for key, part in rows.items()}, "mean")
    return alignment({key: mean * rw.world_size() for key, mean in means.items()}, scale)


@pytest.mark.ranks(1, 2, 3, 5)
def test_ddp_gradients_equal_those_of_one_process():
    losses = [(loss, contrastive) for loss in (whole_loss, loss_on_local_rows, gathered_along_columns, recomputed)]
    for width in WIDTHS:
        torch.manual_seed(0)
        alone = Towers(width).double()
        model = DistributedDataParallel(copy.deepcopy(alone))
        for split in SPLITS[rw.world_size()]:
            batch = torch.randn(sum(split), 3, dtype=torch.float64)
            for distributed, reference in [*losses, (summed, alignment), (averaged, alignment)]:
                model.zero_grad()
                distributed(*model(batch.split(split)[rw.rank()])).backward()
                expected = torch.autograd.grad(reference(*alone(batch)), list(alone.parameters()))
                assert_close([parameter.grad for parameter in model.parameters()], expected)


@pytest.mark.ranks(1, 2, 3)
def test_backward_sums_over_the_ranks():
    x = torch.ones(1, requires_grad=True)
    rw.all_gather(x).sum().backward()
    assert x.grad.item() == rw.world_size()


@pytest.mark.ranks(1, 2, 3)
def test_second_derivatives_equal_those_of_one_process():
    rank, size = rw.rank(), rw.world_size()

    def derivatives(loss, x):
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), x)

    for width in WIDTHS:
        for split in SPLITS[size]:
            torch.manual_seed(0)
            whole = torch.rand(sum(split), width, dtype=torch.float64, requires_grad=True)
            weights = torch.rand(size, *whole.shape, dtype=torch.float64) / size  # Each rank has a loss of its own.
            own = whole.detach().split(split)[rank].requires_grad_()
            expected = derivatives((weights * whole.sin()).sum(), whole)
            actual = derivatives((weights[rank] * rw.all_gather(own).sin()).sum(), own)
            assert_close(actual, [each.split(split)[rank] for each in expected])
            expected = derivatives((weights * whole.sum(0).sin()).mean(1).sum(), whole)
            actual = derivatives((weights[rank] * rw.all_reduce(own.sum(0)).sin()).mean(0).sum(), own)
            assert_close(actual, [each.split(split)[rank] for each in expected])


@pytest.mark.ranks(2)
def test_one_input_that_requires_grad_is_enough():
    for other in (torch.ones(1, 2), None, [], torch.empty(0), torch.empty(0, dtype=torch.int64)):
        x = torch.ones(3, 2, requires_grad=True)
        result = rw.all_gather({"x": x, "id": torch.arange(3)} if rw.is_main() else {"x": other, "id": []})
        assert not result["id"].requires_grad
        result["x"].sum().backward()
        assert_equal(x.grad, torch.full((3, 2), 2.0) if rw.is_main() else None)
    x = torch.ones(2, requires_grad=rw.is_main())
    rw.all_reduce(x).sum().backward()
    assert_equal(x.grad, torch.full((2,), 2.0) if rw.is_main() else None)


@pytest.mark.ranks(2)
def test_a_blank_of_another_shape_and_dtype_gets_a_gradient():
    for dtype in (torch.float64, torch.complex64):
        for other in (torch.float32, torch.complex128):
            x = torch.ones(3, 2, dtype=dtype) if rw.is_main() else torch.empty(0, dtype=other)
            rw.all_gather(x.requires_grad_()).real.sum().backward()
            assert_equal(x.grad, torch.full_like(x, 2))


@pytest.mark.ranks(2)
def test_ranks_may_use_different_leaves_of_one_call():
    x, y = torch.ones(2, requires_grad=True), torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    (rw.all_gather((x, y))[rw.rank()].sum() * (rw.rank() + 1)).backward()
    assert_equal([x.grad, y.grad], [torch.ones_like(x), torch.full_like(y, 2)])


@pytest.mark.ranks(1, 2)
def test_a_result_can_be_changed_in_place():
    for collective in (rw.all_gather, functools.partial(rw.all_gather, dim=1), rw.all_reduce):
        for width in WIDTHS:
            x, y = (torch.ones(3, width, requires_grad=True) for _ in range(2))
            first, second = collective((x, y))
            loss = second.square().sum() / second.detach().max()
            (loss + first.mul_(3).sum()).backward()
            assert_equal([x.grad, y.grad], [torch.full_like(x, factor * rw.world_size()) for factor in (3, 2)])


@pytest.mark.ranks(2)
def test_complex_and_sparse_gradients():
    z = torch.tensor([1 + 2j], requires_grad=True)
    (rw.all_gather(z).conj() * 1j).real.sum().backward()
    assert z.grad.item() == 2j
    table = torch.ones(1, 2, requires_grad=True)
    F.embedding(torch.tensor([0]), rw.all_gather(table), sparse=True).sum().backward()
    assert_equal(table.grad, torch.full((1, 2), 2.0 if rw.is_main() else 0.0))


@pytest.mark.ranks(2)
def test_what_has_no_gradient():
    x = torch.ones(2, requires_grad=True)
    assert not rw.all_reduce(x, "max").requires_grad
    with torch.no_grad():
        assert not rw.all_gather(x).requires_grad
        assert not rw.all_reduce(x).requires_grad


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("collective", [rw.all_gather, rw.all_reduce])
def test_a_leaf_gets_a_gradient_only_if_some_rank_used_it(collective):
    x, logged, rare = (torch.zeros(2, requires_grad=True) for _ in range(3))
    result = collective({"x": x, "root": x.sqrt(), "logged": logged, "rare": rare})  # At 0, the root's slope is inf.
    (result["x"].sum() + (result["rare"].sum() if rw.is_main() else 0)).backward()
    assert (x.grad.tolist(), logged.grad, rare.grad.tolist()) == ([rw.world_size()] * 2, None, [1, 1])


@pytest.mark.ranks(1, 2)
def test_a_list_cannot_drop_a_gradient_silently():
    batches = [{"x": torch.ones(1, requires_grad=True) * 2}]
    with pytest.raises(TypeError, match="concat_batches"):
        rw.all_gather(batches)
    with torch.no_grad():
        assert len(rw.all_gather(batches)) == rw.world_size()


@pytest.mark.ranks(1, 2)
@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
def test_a_gradient_that_is_no_plain_tensor_is_refused():
    gathered = rw.all_gather(torch.ones(2, 2, requires_grad=True))
    loss = torch.masked.as_masked_tensor(gathered, torch.ones_like(gathered, dtype=torch.bool)).sum()
    with pytest.raises(TypeError, match="gradient of all_gather's result is a MaskedTensor"):
        loss.backward()


@pytest.mark.ranks(1, 2)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # torch calls it when forward mode is first used.
def test_a_forward_mode_tangent_is_refused_and_its_parts_are_not():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(1), torch.full((1,), 3.0))
        for collective in rw.all_gather, rw.all_reduce:
            with pytest.raises(TypeError, match="unpack_dual"):
                collective({"x": dual})
            parts = collective(forward_ad.unpack_dual(dual))
            assert (parts.primal.sum(), parts.tangent.sum()) == (rw.world_size(), 3 * rw.world_size())
        with torch.no_grad(), pytest.raises(TypeError, match="unpack_dual"):
            rw.all_gather([{"x": dual}])
