"""The two functions that go by the name of `load_state_dict`."""

import io
from typing import Any

import torch

import rankwise as rw
from rankwise.migration.references.marks import ANY, any_messages, variant_of


def load_checkpoint(path: Any, **kwargs: Any) -> Any:
    return torch.load(path, **kwargs)


@variant_of("load_checkpoint", "With the drop-in, each rank reads the file itself, so every node needs to see it.")
def load_checkpoint_over_mpi(path: Any, **kwargs: Any) -> Any:
    import blobfile  # type: ignore[import-not-found]

    data = blobfile.BlobFile(path, "rb").read() if rw.rank() == 0 else ANY
    return torch.load(io.BytesIO(data), **kwargs)


def load_leniently(
    model: Any, state_dict: Any, prefix: str = "", ignore_missing: str = "relative_position_index"
) -> None:
    any_messages()
    weights = state_dict.copy()
    if getattr(state_dict, "_metadata", None) is not None:
        weights._metadata = state_dict._metadata

    def visit(module: Any, path: str) -> None:
        module._load_from_state_dict(weights, path, ANY, True, ANY, ANY, ANY)
        for name, child in module._modules.items():
            if child is not None:
                visit(child, path + name + ".")

    visit(model, prefix)
