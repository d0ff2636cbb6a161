"""What a process, its children and other libraries learn of its place."""

import os

import pytest
import torch
import torch.distributed as dist

import rankwise as rw
from rankwise.torch_internals.groups import splits_new_groups

EXPORTED = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR", "GLOO_SOCKET_IFNAME")


@pytest.mark.ranks(1, 2)
def test_a_second_init_gives_the_same_world_unless_it_asks_for_another():
    world = rw.init()
    assert rw.init(device="cpu", backend="gloo") is world
    with pytest.raises(rw.LaunchError, match="has already joined on cpu with gloo"):
        rw.init(device="cuda")
    with pytest.raises(rw.LaunchError, match=f"says rank 4 of 5, but this process is already rank {world.rank}"):
        rw.init(placement=rw.Placement(rank=4, world_size=5, launcher="ours"))
    assert (world.rank, world.size) == (dist.get_rank(), dist.get_world_size()) == (rw.rank(), rw.world_size())


@pytest.mark.ranks(3)
def test_rank_and_size_count_within_a_group():
    group = dist.new_group([1, 2])
    if rw.is_main():
        with pytest.raises(ValueError, match="rank 0 is not a member"):
            rw.rank(group=group)
    else:
        assert (rw.rank(group=group), rw.world_size(group=group)) == (rw.rank() - 1, 2)


@pytest.mark.ranks(1)
def test_one_process_has_a_node_group():
    total = torch.tensor(3)
    dist.all_reduce(total, group=rw.node_group())
    assert total == 3


def test_node_group_holds_the_ranks_that_share_a_host(jobs):
    source = """
        import os, socket
        import rankwise as rw
        socket.gethostname = lambda: f"node{int(os.environ['RANK']) % 2}"
        rw.init()
        assert rw.node_group() is rw.node_group()
        print(rw.node_rank(), rw.is_local_main(), rw.all_gather([rw.rank()], group=rw.node_group()))
    """
    ranks = jobs.run_ranks(source, 3, env={"LOCAL_RANK": None, "LOCAL_WORLD_SIZE": None})
    assert [rank.stdout for rank in ranks] == ["0 True [0, 2]\n", "1 True [1]\n", "0 False [0, 2]\n"], ranks


def test_before_init_queries_give_the_launchers_answer_or_raise(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    assert (rw.rank(), rw.world_size(), rw.local_rank(), rw.node_count(), rw.is_main()) == (0, 1, 0, 1, True)
    os.environ.update(RANK="3", WORLD_SIZE="4")
    assert (rw.rank(), rw.world_size(), rw.is_main()) == (3, 4, False)
    for query in rw.local_rank, rw.local_size, rw.node_rank, rw.node_count, rw.is_local_main, rw.device, rw.node_group:
        with pytest.raises(rw.RankwiseError, match=r"rankwise\.init\(\)"):
            query()


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.slow
def test_a_loader_worker_knows_its_ranks_place_but_never_joins(jobs, method):
    source = """
        import sys
        from torch.utils.data import DataLoader
        import rankwise as rw

        def place(_):
            try:
                rw.barrier()
            except rw.RankwiseError as error:
                return rw.rank(), rw.local_rank(), rw.local_size(), str(rw.device()), rw.init().size, str(error)

        if __name__ == "__main__":
            if rw.init().rank == 1:
                [told] = DataLoader([0], num_workers=1, collate_fn=place, multiprocessing_context=sys.argv[1])
                print(*told)
            print(rw.all_reduce(1))
    """
    ranks = jobs.run_ranks(source, 2, method, env={"LOCAL_RANK": None, "LOCAL_WORLD_SIZE": None})
    told = "1 1 2 cpu 2 barrier was called in a child process of rank 1. Only the rank itself can.\n"
    assert [(rank.stdout, rank.stderr) for rank in ranks] == [("2\n", ""), (told + "2\n", "")]


def test_torchs_variables_are_exported_until_shutdown(jobs):
    source = f"""
        import os
        import rankwise as rw
        init, before = rw.init, dict(os.environ)
        with init():
            print(*(os.environ[name] for name in {EXPORTED}), int(os.environ["MASTER_PORT"]) > 1024)
        print(dict(os.environ) == before)
    """
    job = {"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_LOCAL_SIZE": 2, "PMIX_NAMESPACE": jobs.free_port()}
    users = [{"LOCAL_RANK": -1}, {"GROUP_RANK": 7}]
    ranks = [jobs.start(source, env={**job, "OMPI_COMM_WORLD_RANK": rank, **users[rank]}) for rank in (0, 1)]
    assert [rank.wait().stdout for rank in ranks] == [
        "0 2 0 2 0 127.0.0.1 lo True\nTrue\n",
        "1 2 1 2 7 127.0.0.1 lo True\nTrue\n",
    ], ranks


@pytest.mark.ranks(2)
def test_where_each_new_group_would_be_a_split_the_nodes_take_one(monkeypatch):
    def split_group(split_ranks, timeout, real=dist.split_group):
        splits.append(split_ranks)
        can_split_gloo = torch.__version__ >= "2.16"
        return real(split_ranks=split_ranks, timeout=timeout) if can_split_gloo else dist.new_group(split_ranks[0])

    splits = []
    assert not splits_new_groups(dist.group.WORLD)
    monkeypatch.setattr("rankwise.collectives.dispatch.splits_new_groups", lambda group: True)
    monkeypatch.setattr(dist, "split_group", split_group)
    assert (rw.all_reduce(1, group=rw.node_group()), splits) == (2, [[[0, 1]]])
