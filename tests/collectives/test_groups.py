"""Subgroups, groups that someone else made, threads, and torch's modes."""

import inspect
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from collectives.values import assert_equal

import rankwise as rw


def use_every_collective(group, members):
    """`members` are the group's ranks in the job, in the group's order."""
    own, last = rw.rank(), len(members) - 1
    for length in (2, 30_000):
        parts = [torch.full((length,), member + 1.0, device="cpu") for member in members]
        part = parts[members.index(own)]
        assert_equal(rw.all_gather({"x": part, "id": [own]}, group=group), {"x": torch.cat(parts), "id": members})
        assert_equal(rw.all_reduce([part, part.short()], group=group), [sum(parts), sum(parts).short()])
        assert_equal(rw.all_gather_object(part, group=group), parts)
        assert_equal(rw.broadcast(part, last, group=group), parts[last])
        assert_equal(rw.gather_object(part, last, group=group), parts if own == members[last] else None)
        rw.assert_same(parts, group=group)
        if torch.is_grad_enabled():
            x = part.clone().requires_grad_(own == members[0])
            (rw.all_reduce(rw.all_gather(x, group=group), "mean", group=group) * torch.cat(parts)).sum().backward()
            assert_equal(x.grad, part * len(members) if x.requires_grad else None)
    assert rw.average_metrics({"rank": own}, group=group) == {"rank": sum(members) / len(members)}
    assert rw.any_rank(own == 0, group=group) == (0 in members)
    assert rw.all_ranks(own != 0, group=group) == (0 not in members)
    rw.barrier(group=group)


@pytest.mark.ranks(3)
def test_overlapping_subgroups():
    for members in ([0, 1], [0, 2], [1, 2], [1], [0, 1, 2], [0, 1]):
        group = dist.new_group(members)
        if rw.rank() in members:
            use_every_collective(group, members)
        else:
            with pytest.raises(ValueError, match=f"rank {rw.rank()} is not a member"):
                rw.barrier(group=group)
    use_every_collective(dist.group.WORLD, [0, 1, 2])


@pytest.mark.ranks(9)
def test_subgroups_whose_ranks_have_no_connection_yet():
    teams = [[0, 3, 6], [1, 4, 7], [2, 5, 8]]
    use_every_collective(dist.new_subgroups_by_enumeration(teams)[0], teams[rw.rank() % 3])


@pytest.mark.skipif("sort_ranks" not in inspect.signature(dist.new_group).parameters, reason="torch sorts the ranks")
@pytest.mark.ranks(3)
def test_subgroups_in_another_order():
    for members in ([2, 0, 1], [2, 1]):
        group = dist.new_group(members, sort_ranks=False)
        if rw.rank() in members:
            use_every_collective(group, members)


@pytest.mark.ranks(3)
def test_errors_in_a_subgroup_name_ranks_of_the_job():
    group = dist.new_group([1, 2])
    if rw.rank():
        with pytest.raises(rw.MismatchError, match=r'rank 1 .*barrier\("1"\).*\n  rank 2 .*barrier\("2"\)'):
            rw.barrier(str(rw.rank()), group=group)
        with pytest.raises(rw.PeerError if rw.rank() == 1 else TypeError) as caught:
            rw.all_gather([1] if rw.rank() == 1 else "text", group=group)
        assert rw.rank() == 2 or caught.value.ranks == (2,)
    with pytest.raises(TypeError, match="group must be a torch ProcessGroup or a DeviceMesh, not list"):
        rw.barrier(group=[0, 1, 2])
    assert rw.all_reduce(1) == 3


@pytest.mark.ranks(1, 3)
def test_groups_that_someone_else_made_need_no_init(tmp_path):
    rank, size = rw.rank(), rw.world_size()
    rw.shutdown()
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=rank, world_size=size)
    use_every_collective(None, [*range(size)])
    members = sorted({0, size - 1})
    group = dist.new_group(members)
    if rank in members:
        use_every_collective(group, members)
    dist.barrier()


@pytest.mark.ranks(1, 2)
def test_without_init_only_a_lone_process_gets_a_result():
    size = rw.world_size()
    rw.shutdown()
    if size == 1:
        use_every_collective(None, [0])
    else:
        with pytest.raises(rw.RankwiseError, match=r"of 2, so all_gather needs the others. Call rankwise.init\(\)"):
            rw.all_gather([1])


@pytest.mark.ranks(2)
def test_when_gloo_cannot_connect_the_error_names_the_variable(tmp_path):
    rank = rw.rank()
    rw.shutdown()
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=rank, world_size=2)
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with pytest.raises(rw.LaunchError, match=r"gloo cannot connect .* over absent0(.|\n)*Set GLOO_SOCKET_IFNAME"):
        rw.barrier()
    dist.barrier()


@pytest.mark.ranks(2)
def test_the_users_own_traffic_does_not_get_mixed_in():
    """The ranks start a raw call and ours in opposite orders."""
    raw = torch.ones(50_000)
    work = dist.all_reduce(raw, async_op=True) if rw.is_main() else None
    use_every_collective(None, [0, 1])
    (work or dist.all_reduce(raw, async_op=True)).wait()
    assert_equal(raw, torch.full((50_000,), 2.0))


@pytest.mark.ranks(1, 3)
def test_inference_mode():
    members = [*range(rw.world_size())]
    group = dist.new_group(members)
    with torch.inference_mode():
        use_every_collective(group, members)
        made_inside = torch.ones(30_000)
    use_every_collective(group, members)
    assert rw.all_reduce(made_inside).add_(1)[0] == len(members) + 1
    assert rw.all_gather(made_inside).add_(1)[0] == 2


@pytest.mark.ranks(1, 3)
def test_another_default_device_and_dtype():
    members = [*range(rw.world_size())]
    torch.set_default_device("meta")
    torch.set_default_dtype(torch.float64)
    use_every_collective(None, members)
    use_every_collective(dist.new_group(members), members)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch's own, at any graph break
def test_inside_a_compiled_function():
    step = torch.compile(lambda x: rw.all_reduce(rw.all_gather(x * 2) + 1).sum(), backend="eager")
    x = torch.ones(rw.rank() + 1, requires_grad=True)
    loss = step(x)
    loss.backward()
    assert_equal([loss, x.grad], [torch.tensor(18.0), torch.full_like(x, 8)])


@pytest.mark.ranks(3)
def test_threads_with_a_group_each():
    groups = [None, dist.new_group(), dist.new_group()]

    def work(group):
        for _ in range(3):
            use_every_collective(group, [0, 1, 2])
            assert rw.all_gather([groups.index(group)], group=group) == [groups.index(group)] * 3

    with ThreadPoolExecutor(len(groups)) as pool:
        list(pool.map(work, groups[::-1] if rw.is_main() else groups))


@pytest.mark.ranks(2)
def test_a_second_thread_on_one_group_is_refused():
    inside, refused = threading.Event(), threading.Event()

    class SlowFlag:
        def __bool__(self):
            inside.set()
            return refused.wait()

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(rw.all_ranks, SlowFlag())
        inside.wait()
        with pytest.raises(rw.RankwiseError, match="Give each thread its own group"):
            rw.barrier()
        refused.set()
        assert first.result()
