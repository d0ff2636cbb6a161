"""Loading the part of a checkpoint that fits a model."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import nn

from rankwise.torch_internals.state import module_versions, set_module_versions

# The model is loaded as a child of this name, which stands for the prefix in what torch reports.
_SLOT = "<model>"


def load_state_dict(
    model: nn.Module,
    state_dict: Mapping[str, Any],
    prefix: str = "",
    ignore_missing: str = "relative_position_index",
) -> None:
    """Load the entries that fit, and print what was missing, unused or of the wrong shape. It does not communicate.

    Args:
        model: The module to load into.
        state_dict: It is not changed.
        prefix: Only the keys that start with it are loaded, without it.
        ignore_missing: Substrings, as in "a|b". Missing keys that contain one are printed on a line of their own.
    """
    entries = OrderedDict(_in_slot(state_dict, prefix))
    saved = module_versions(state_dict)
    versions = {f"{name}." if name else "": value for name, value in saved.items()}
    in_slot = {name[:-1]: value for name, value in _in_slot(versions, prefix).items()}
    set_module_versions(entries, in_slot)

    # torch judges the shapes, since a module's hooks may adapt them. It raises only once all else is loaded.
    holder = nn.ModuleDict({_SLOT: model})
    outcomes: list[Any] = []  # The missing and the unused keys, which the exception would not give.
    errors = ""
    holder.register_load_state_dict_post_hook(lambda _, keys: outcomes.append(keys))
    try:
        holder.load_state_dict(entries, strict=False)
    except RuntimeError as error:
        if not outcomes:
            raise
        errors = str(error).partition("\n")[2].replace(f"{_SLOT}.", prefix)

    missing, unused = ([key.replace(f"{_SLOT}.", prefix, 1) for key in keys] for keys in outcomes[0])
    ignored = [key for key in missing if any(part in key for part in ignore_missing.split("|"))]
    name = type(model).__name__
    for heading, found in (
        (f"Weights of {name} not initialized from pretrained model: ", [key for key in missing if key not in ignored]),
        (f"Weights from pretrained model not used in {name}: ", unused),
        (f"Ignored weights of {name} not initialized from pretrained model: ", ignored),
        (f"Weights that do not fit {name}, and were skipped:\n", errors),
    ):
        if found:
            print(f"{heading}{found}")


def _in_slot(entries: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {f"{_SLOT}.{key.removeprefix(prefix)}": value for key, value in entries.items() if key.startswith(prefix)}
