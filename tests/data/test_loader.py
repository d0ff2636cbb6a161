"""TrainLoader. It never communicates, so most tests give it described groups."""

import collections
import itertools
import random
import types

import numpy as np
import pytest
import torch
from monitor.matrix import script

import rankwise as rw
from rankwise.data.order import Order

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork:DeprecationWarning")


class Noisy:
    def __init__(self, length):
        self.length, self.read = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        return index, random.random(), np.random.rand(), torch.rand(1).item(), np.random.randn()


def loaders(size, dataset, batch_size, **options):
    groups = (types.SimpleNamespace(rank=lambda rank=rank: rank, size=lambda: size) for rank in range(size))
    return [rw.TrainLoader(dataset, batch_size, group=group, collate_fn=list, **options) for group in groups]


def global_batches(ranks):
    """The rest of the epoch."""
    return ([sample for part in parts for sample in part] for parts in zip(*ranks, strict=True))


@pytest.mark.parametrize("seed", [*range(25), *(pytest.param(n, marks=pytest.mark.thorough) for n in range(25, 150))])
def test_no_sample_is_missed_or_repeated_over_sizes_batch_sizes_and_stops(seed):
    chance = random.Random(seed)
    length, drop_last = chance.choice([8, 9, 16, 17, 64, 65, 257]), chance.random() < 0.5
    options = {"seed": seed, "drop_last": drop_last, "shuffle": chance.random() < 0.9}
    (whole,) = loaders(1, Noisy(length), length, **options)
    orders = [next(iter(whole)) for _ in range(3)]
    assert all(sorted(sample[0] for sample in order) == [*range(length)] for order in orders)

    seen, steps, state = collections.defaultdict(list), 0, None
    while state is None or state["epoch"] < 3:
        batch_size = chance.randint(1, 8)
        ranks = loaders(chance.randint(1, batch_size), Noisy(length), batch_size, **options)
        for loader in ranks if state else ():
            loader.load_state_dict(state)
        epoch = ranks[0].epoch
        for batch in itertools.islice(global_batches(ranks), chance.randint(0, 9)):
            assert len(batch) == batch_size
            seen[epoch] += batch
            steps += 1
        state = ranks[0].state_dict()
        assert [loader.state_dict() for loader in ranks] == [state | {"step": steps}] * len(ranks)
    for epoch, order in enumerate(orders):
        assert seen[epoch] == (order * 2)[: len(seen[epoch])]
        assert 0 <= (length - len(seen[epoch])) * (1 if drop_last else -1) < 8


@pytest.mark.parametrize(("drop_last", "expected"), [(True, [[0, 1], [2, 3]]), (False, [[0, 1], [2, 3], [4, 0]])])
def test_counting(drop_last, expected):
    loader = rw.TrainLoader(
        range(5), 2, shuffle=False, drop_last=drop_last, num_workers=1, multiprocessing_context="fork"
    )
    count = len(expected)
    for epoch in range(2):
        seen = [(batch.tolist(), loader.step, loader.epoch) for batch in loader]
        assert seen == [(each, epoch * count + at, epoch + (at == count)) for at, each in enumerate(expected, 1)]
        assert len(loader) == count


def test_the_order_never_changes():
    """Saved positions refer to it."""
    assert next(Order(1000, 3, True, 2).samples([range(7, 9)])) == [
        (560, 11258974395290514635),
        (828, 5265000071170922135),
    ]


def test_every_order_of_a_small_dataset_is_equally_likely():
    orders = (next(Order(4, 0, True, epoch).samples([range(4)])) for epoch in range(1200))
    counts = collections.Counter(tuple(index for index, _ in order) for order in orders)
    assert (len(counts), sum((count - 50) ** 2 / 50 for count in counts.values()) < 50) == (24, True)  # p = 0.001


@pytest.mark.parametrize("options", [{"num_workers": 1}, {"num_workers": 3, "persistent_workers": True}])
def test_workers_change_nothing_and_the_loops_streams_never_move(options):
    def two_epochs(**options):
        rw.seed(1, per_rank=True)
        np.random.randn()  # NumPy keeps a second value.
        loader = rw.TrainLoader(Noisy(20), 4, collate_fn=lambda samples: [*samples, random.random()], **options)
        first = next(iter(loader))
        return [first, *loader, *loader], Noisy(1)[0][1:]

    batches, draws = two_epochs()
    assert two_epochs(**options, multiprocessing_context="fork") == (batches, draws)
    rw.seed(1, per_rank=True)
    np.random.randn()
    assert draws == Noisy(1)[0][1:]
    numbers = [number for batch in batches for sample in batch[:-1] for number in sample[1:]]
    assert len(set(numbers)) == len(numbers) == 2 * 20 * 4


def test_resuming_deep_in_a_long_epoch_reads_no_skipped_sample():
    loader = rw.TrainLoader(dataset := Noisy(10**12), 100)
    loader.load_state_dict(loader.state_dict() | {"position": 9 * 10**11})
    assert next(iter(loader))[0].tolist() == dataset.read


def test_a_loop_that_restores_goes_on_from_there():
    loader, seen = rw.TrainLoader(range(3), 1, shuffle=False), []
    for batch in loader:
        seen.append(batch.item())
        if len(seen) == 1:
            state = loader.state_dict()
        if len(seen) == 3:
            loader.load_state_dict(state)
    assert seen == [0, 1, 2, 1, 2]


def test_a_worker_init_fn_reaches_the_dataset():
    class Opened(Noisy):
        def __getitem__(self, index):
            return self.file

    def open_file(worker):
        dataset = torch.utils.data.get_worker_info().dataset
        dataset.file = dataset.length

    loader = rw.TrainLoader(Opened(2), 2, num_workers=1, worker_init_fn=open_file, multiprocessing_context="fork")
    with rw.StopSignal():
        assert [batch.tolist() for batch in loader] == [[2, 2]]


@pytest.mark.ranks(3)
def test_ranks_that_do_not_divide_the_batch_get_one_notice(capfd):
    loader = rw.TrainLoader(range(8), 4, shuffle=False)
    assert [rw.all_gather(batch, return_sizes=True)[1] for batch in loader] == [[2, 1, 1]] * 2
    assert rw.run_on_main(lambda: capfd.readouterr().err).count("3 ranks do not divide global_batch_size=4") == 1


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: rw.TrainLoader(iter([]), 1), TypeError, "with a length"),
        (lambda: rw.TrainLoader(range(4), 2.0), TypeError, "global_batch_size must be an integer"),
        (lambda: rw.TrainLoader(range(4), 0), ValueError, "needs a sample"),
        (lambda: rw.TrainLoader(range(4), 5), ValueError, "4 samples, too few for a batch of 5. Use"),
        (lambda: rw.TrainLoader([], 5, drop_last=False), ValueError, "0 samples"),
        (lambda: rw.TrainLoader(range(4), 2, batch_size=2), ValueError, "takes no batch_size"),
        (lambda: rw.TrainLoader(range(4), 2, in_order=False), ValueError, "takes no in_order"),
        (lambda: rw.TrainLoader(range(4), 2).load_state_dict({}), ValueError, "not a TrainLoader's state"),
    ],
)
def test_a_bad_argument_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize("change", [{"length": 5}, {"seed": 1}, {"shuffle": False}], ids=str)
def test_the_state_of_another_order_is_refused(change):
    loader, ((name, value),) = rw.TrainLoader(range(4), 2, seed=0), change.items()
    with pytest.raises(ValueError, match=f"a loader with {name}={value}, but"):
        loader.load_state_dict(loader.state_dict() | change)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "forkserver", pytest.param("spawn", marks=pytest.mark.thorough)])
def test_workers_outlive_signals_from_their_start_and_do_not_hold_up_the_exit(jobs, method):
    source = script(f"""
        import threading, warnings
        warnings.simplefilter("ignore")

        def keep_signalling():
            while not is_done.wait(0.005):
                os.killpg(0, signal.SIGTERM)

        if __name__ == "__main__":
            options = dict(num_workers=1, persistent_workers=True, multiprocessing_context={method!r})
            loader = rw.TrainLoader(range(20), 1, **options)
            is_done = threading.Event()
            with rw.StopSignal():
                (signaller := threading.Thread(target=keep_signalling)).start()
                try:
                    print(sum(int(batch) for batch in loader))
                finally:
                    is_done.set()
                    signaller.join()
    """)
    job = jobs.start(source).wait(120)
    assert (job.returncode, job.stdout) == (0, "190\n"), job
