"""What the loader and `map` cost."""

import io
import time
import timeit

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import rankwise as rw
from benchmarks.memory import peak_while


class Images:
    """As an image folder: each sample is decoded, and flipped at random."""

    def __init__(self):
        from PIL import Image

        self.open, file = Image.open, io.BytesIO()
        Image.fromarray(np.random.randint(256, size=(160, 160, 3), dtype=np.uint8)).save(file, "jpeg")
        self.data = file.getvalue()

    def __len__(self):
        return 2048

    def __getitem__(self, index):
        image = torch.from_numpy(np.array(self.open(io.BytesIO(self.data))))
        return image.flip(1) if torch.rand(()) < 0.5 else image


def hugging_face():
    import datasets

    columns = {"ids": np.random.randint(9999, size=(20_000, 128)), "label": range(20_000)}
    return datasets.Dataset.from_dict(columns).with_format("torch")


DATASETS = {
    "Hugging Face": hugging_face,
    "Tensors": lambda: TensorDataset(torch.randn(20_000, 128), torch.arange(20_000)),
    "Images": Images,
}


def measure_loader(data, batch_size, workers):
    """Seconds for a batch: ours, and a stock DataLoader's. Each is the best of three epochs, in turns."""
    options = {"shuffle": True, "drop_last": True, "num_workers": workers}
    loaders = rw.TrainLoader(data, batch_size, **options), DataLoader(data, batch_size, **options)
    rounds = [[timeit.timeit(lambda each=each: sum(1 for _ in each), number=1) for each in loaders] for _ in range(3)]
    return [min(seconds) / len(loaders[0]) for seconds in zip(*rounds, strict=True)]


def measure_balance(folder):
    """On every rank, for 10,000 sleeps sorted by length: the seconds of `map`, of `shard`, and the ideal ones."""
    costs = sorted(np.random.default_rng(0).lognormal(-7, 1.5, 10_000).tolist())

    def sleep(cost):
        began = time.perf_counter()
        time.sleep(cost)
        return time.perf_counter() - began

    slept = []
    calls = (lambda: slept.append(rw.map(sleep, costs, folder)), lambda: [*map(sleep, rw.shard(costs))])
    seconds = [rw.all_reduce(timeit.timeit(call, rw.barrier, number=1), "max") for call in calls]
    return *seconds, sum(slept[0]) / rw.world_size()


def measure_map(count, folder):
    """Its own seconds for an item, and its extra memory in bytes."""
    items, began = [f"item {at}" for at in range(count)], time.perf_counter()
    nbytes = peak_while(lambda: rw.map(len, items, folder))
    return (time.perf_counter() - began) / count, nbytes


def measure_resume():
    """The seconds to the first batch deep in a long epoch."""

    def resume():
        loader = rw.TrainLoader(range(10_000_000), 256)
        loader.load_state_dict(loader.state_dict() | {"position": 9_000_000})
        next(iter(loader))

    return timeit.timeit(resume, number=1)
