"""What the loader costs."""

import timeit

from torch.utils.data import DataLoader

import rankwise as rw


def measure_loader():
    """The extra seconds for a sample, by batch size; and the seconds to the first batch deep in a long epoch."""
    data, extra = range(20_000), {}
    for batch_size in (256, 8, 1):
        loaders = rw.TrainLoader(data, batch_size), DataLoader(data, batch_size, shuffle=True, drop_last=True)
        ours, stock = (
            min(timeit.repeat(lambda each=each: sum(1 for _ in each), number=1, repeat=3)) for each in loaders
        )
        extra[batch_size] = (ours - stock) / len(data)

    def resume():
        loader = rw.TrainLoader(range(10_000_000), 256)
        loader.load_state_dict(loader.state_dict() | {"position": 9_000_000})
        next(iter(loader))

    return extra, timeit.timeit(resume, number=1)
