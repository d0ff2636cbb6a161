"""Writing to the copies' `args`, which may be a namespace or a config with rules of its own."""

from typing import Any

import torch

_REFUSALS = (AttributeError, KeyError, TypeError, ValueError)


def set_fields(args: Any, **fields: object) -> None:
    """A config that takes no new fields, such as Hydra's, gets those that it has."""
    for name, value in fields.items():
        try:
            _set_field(args, name, value)
        except _REFUSALS:
            if hasattr(args, name):
                raise


def _set_field(args: Any, name: str, value: object) -> None:
    try:
        setattr(args, name, value)
    except _REFUSALS:
        if not isinstance(value, torch.device):
            raise
        setattr(args, name, str(value))  # OmegaConf holds plain values only.
