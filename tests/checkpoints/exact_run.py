"""A run whose arithmetic has no rounding, so that its bits are the same on any machine and with any torch.

The folders in written_by/ hold its step 5 from two ranks: `python exact_run.py FOLDER 5`. Never write them again.
"""

import random
import sys

import numpy as np
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import rankwise as rw


class Augmented:
    def __len__(self):
        return 14

    def __getitem__(self, index):
        return torch.tensor([index, random.randint(0, 9), np.random.randint(9), torch.randint(9, ())]).double()


def run(folder, last_step):
    """Returns all of this rank's state."""
    net = torch.nn.Linear(4, 2).double()
    net.register_buffer("seen", torch.zeros(()))
    for parameter in net.parameters():
        parameter.data.fill_(1)
    model = rw.ddp(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    loader = rw.TrainLoader(Augmented(), 4)
    shard, own = torch.zeros(3), {"draws": []}
    sharded = DTensor.from_local(shard, init_device_mesh("cpu", (2,)), [Shard(0)])
    notes = {"sharded": sharded, "array": np.zeros(2), "by class": {np.int64(3): torch.zeros(1)}}
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader, "notes": notes}
    rw.seed(0, per_rank=True)
    with rw.Checkpoints(folder, state, per_rank={"own": own}) as checkpoints:
        first_step = checkpoints.restore()
        while loader.step < last_step:
            batch = next(iter(loader))
            optimizer.zero_grad()
            (model(batch) * torch.randint(3, (2, 2))).sum().backward()
            optimizer.step()
            scheduler.step()
            net.seen += 1
            notes["sharded"].to_local().add_(batch[0, :3])
            notes["array"] += loader.step
            notes["by class"][3] += 1
            own["draws"].append([random.randint(0, 99), int(np.random.randint(99))])
        checkpoints.save(loader.step)
    tensors = *net.state_dict().values(), optimizer.state[net.weight]["momentum_buffer"], shard, notes["by class"][3]
    return first_step, [each.tolist() for each in (*tensors, notes["array"])], own, scheduler.get_last_lr()


if __name__ == "__main__":
    rw.init()
    run(sys.argv[1], int(sys.argv[2]))
