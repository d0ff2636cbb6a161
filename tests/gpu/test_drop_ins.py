import importlib
import json

import pytest
from support.families import cases, joining
from support.gpus import on_gpus, run_marked

# The other families select their GPU through the same code as one of these.
TOGETHER = ["detr.init_distributed_mode", "mmcv.with_options", "open_clip.init_distributed_device", "dinov2.enable"]


@pytest.mark.parametrize(("name", "size"), cases(alone=["timm.init_distributed_device"], together=TOGETHER))
def test_each_family_joins_on_its_own_gpu(simulated, name, size):
    ranks = simulated.run_ranks(joining(name, "cuda"), size)
    for rank, process in enumerate(ranks):
        assert process.returncode == 0, process
        seen = json.loads(process.stderr.splitlines()[-1])
        assert (seen["place"], seen["device"]) == ([rank, size], f"cuda:{rank}")
        if name.endswith("init_distributed_device"):
            assert seen["args"]["device"] == (f"cuda:{rank}" if size > 1 else "cuda")


@on_gpus(2)
def test_the_families_of_drop_ins():
    for name in ("compat.test_references", "compat.test_families"):
        run_marked(importlib.import_module(name))
