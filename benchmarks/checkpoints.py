"""Saving and restoring, beside torch's own ways. `measure` runs on every rank."""

import itertools
import math
import os
import shutil
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard

import rankwise as rw
from benchmarks.memory import peak_while

ROUNDS = 3


def stack(count, megabytes):
    """`count` tensors, with AdamW's two moments for each weight. Its step counters come on top."""
    side = round(math.sqrt(megabytes * 1e6 / 4 / count))
    return nn.Sequential(*(nn.Linear(side, side, bias=False) for _ in range(count // 3)))


def llama(megabytes):
    from transformers import LlamaConfig, LlamaForCausalLM

    width = 64 * round(math.sqrt(megabytes * 1e6 / 12 / (12 * 16)) / 64)
    sizes = {"hidden_size": width, "intermediate_size": 8 * width // 3, "num_attention_heads": width // 64}
    return LlamaForCausalLM(LlamaConfig(vocab_size=24 * width, num_hidden_layers=12, **sizes))


def resnet(megabytes):
    from transformers import ResNetConfig, ResNetModel

    widths = [8 * round(32 * math.sqrt(megabytes / 282)) * 2**stage for stage in range(4)]  # ResNet-50 takes 282 MB.
    return ResNetModel(ResNetConfig(hidden_sizes=widths))


def lora(megabytes):
    model = llama(3 * megabytes).requires_grad_(False)
    for layer in [each for name, each in model.named_modules() if name.endswith(("q_proj", "v_proj"))]:
        layer.adapter = nn.Sequential(nn.Linear(layer.in_features, 8, False), nn.Linear(8, layer.out_features, False))
    return model


MODELS = {
    "90 large tensors": lambda megabytes: stack(90, megabytes),
    "3,000 small tensors": lambda megabytes: stack(3000, megabytes),
    "Llama": llama,
    "ResNet": resnet,
    "LoRA": lora,
}


def trained(name, megabytes, is_sharded):
    """A model and its AdamW, after one step."""
    with torch.device("meta"):
        model = MODELS[name](megabytes)
    model = (fully_shard(model) if is_sharded else model).to_empty(device="cpu")
    torch.manual_seed(0)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.detach().fill_(torch.rand(()).item())
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model if is_sharded else rw.ddp(model), "optimizer": optimizer}


def measure(name, megabytes, is_sharded, folder):
    """Median seconds on the slowest rank, and the most extra memory over the bytes that a rank writes."""
    state, folder, group = trained(name, megabytes, is_sharded), Path(folder), dist.new_group()
    steps, share = itertools.count(1), megabytes * 10**6 / rw.world_size()

    def plain():
        return {key: each.state_dict() for key, each in state.items()}

    def torch_save():
        if is_sharded or rw.is_main():
            with open(folder / "theirs" / f"{rw.rank()}.pt", "wb") as file:
                torch.save(plain(), file)
                os.fsync(file.fileno())

    def dcp_load():
        dcp.load(loaded := plain(), checkpoint_id=folder / "theirs/dcp")
        for key, each in state.items():
            each.load_state_dict(loaded[key])

    with rw.Checkpoints(folder / "ours", state, keep=None) as checkpoints:

        def save():
            checkpoints.save(next(steps))
            return checkpoints.wait

        found = {"save memory": peak_while(lambda: save()()), "restore memory": peak_while(checkpoints.restore)}
        rivals = {
            "save": save,
            "restore": checkpoints.restore,
            "dcp.save": lambda: dcp.save(plain(), checkpoint_id=folder / "theirs/dcp"),
            "dcp.load": dcp_load,
            "async_save": lambda: (
                dcp.async_save(plain(), checkpoint_id=folder / "theirs/2", process_group=group).result
            ),
            "torch.save": torch_save,
        }
        rounds = []
        for _ in range(ROUNDS):
            rounds.append({key: _seconds(call) for key, call in rivals.items()})
            rw.run_on_main(shutil.rmtree, folder / "theirs")
    medians = {key: statistics.median(each[key][0] for each in rounds) for key in rivals}
    medians["whole save"] = statistics.median(each["save"][1] for each in rounds)
    return medians | {key: nbytes / share for key, nbytes in rw.all_reduce(found, "max").items()}


def _seconds(call):
    """Until it returns, and until its background work is done too, if it returns a function that waits for that."""
    rw.barrier()
    start = time.perf_counter()
    wait = call()
    pause = time.perf_counter() - start
    if callable(wait):
        wait()
    return rw.all_reduce((pause, time.perf_counter() - start), "max")
