"""A script in the style of DETR and MAE, whose pasted `utils.py` has been swapped for one import.

It runs unchanged under every launcher:

    python examples/research_style.py
    torchrun --nproc-per-node 2 examples/research_style.py
    srun python examples/research_style.py
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import rankwise.compat.detr as utils  # was: import util.misc as utils


def get_args_parser():
    parser = argparse.ArgumentParser(description="Fit a line.")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch_size", type=int, default=48, help="over all ranks")
    parser.add_argument("--output_dir", type=Path, default=Path("output"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--world_size", type=int, default=1)
    parser.add_argument("--dist_url", default="env://")
    return parser


def train_one_epoch(model, loader, optimizer, device, epoch):
    logger = utils.MetricLogger(delimiter="  ")
    logger.add_meter("lr", utils.SmoothedValue(window_size=1, fmt="{value:.3f}"))
    for x, y in logger.log_every(loader, 5, header=f"Epoch: [{epoch}]"):
        loss = nn.functional.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        logger.update(loss=loss, lr=optimizer.param_groups[0]["lr"])
    logger.synchronize_between_processes()
    return {name: meter.global_avg for name, meter in logger.meters.items()}


def main(args):
    utils.init_distributed_mode(args)
    device = torch.device(args.device)
    torch.manual_seed(0)

    x = torch.randn(480, 3)
    dataset = TensorDataset(x, x @ torch.tensor([[1.0], [-2.0], [3.0]]))
    sampler = DistributedSampler(dataset, num_replicas=utils.get_world_size(), rank=utils.get_rank())
    loader = DataLoader(dataset, batch_size=max(1, args.batch_size // utils.get_world_size()), sampler=sampler)

    model = model_without_ddp = nn.Linear(3, 1).to(device)
    if args.distributed:
        model = nn.parallel.DistributedDataParallel(model, device_ids=[args.gpu] if device.type == "cuda" else None)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        stats = train_one_epoch(model, loader, optimizer, device, epoch)
        print(f"Averaged loss of epoch {epoch} on {utils.get_world_size()} rank(s): {stats['loss']:.3f}")
        state = {"model": model_without_ddp.state_dict(), "epoch": epoch}
        utils.save_on_master(state, args.output_dir / "checkpoint.pth")


if __name__ == "__main__":
    main(get_args_parser().parse_args())
