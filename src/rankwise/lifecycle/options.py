"""The options of `init`: an argument beats RANKWISE_<OPTION>, which beats the default."""

import os
from pathlib import Path
from typing import NamedTuple

import torch

from rankwise import allowed
from rankwise.launchers.variables import SWITCH, Variables
from rankwise.monitor.status.folder import status_folder
from rankwise.timeouts import DEFAULT_TIMEOUT, FOREVER, Duration, to_seconds

SHARE_GPU = "RANKWISE_SHARE_GPU"
_NO_LIMIT = ("-1", "off", "none", "never", "no", "false")
_DEFAULTS = {"timeout": DEFAULT_TIMEOUT, "startup_timeout": 600.0, "stall_warning": 120.0}


class Options(NamedTuple):
    device: torch.device | None
    backend: str | None
    shares_gpu: bool
    status_folder: Path | None
    """None if the job keeps no status."""
    timeout: float
    startup_timeout: float
    stall_warning: float
    """0 switches the monitor off."""


def read_options(device: torch.device | str | None, backend: str | None, **durations: Duration | None) -> Options:
    env = Variables(os.environ)
    env.parse(allowed.VARIABLE, lambda text: allowed.parse([text], "it"))  # Better now than at the first check.
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend must be a name such as 'gloo' or 'nccl', not {backend!r}.")
    return Options(
        env.parse("RANKWISE_DEVICE", _device) if device is None else _device(device),
        (backend or env.text("RANKWISE_BACKEND") or "").replace(" ", "").lower() or None,
        bool(env.parse(SHARE_GPU, _switch)),
        None if env.parse("RANKWISE_STATUS", _switch) is False else status_folder().absolute(),
        **{name: _duration(name, durations.get(name), env) for name in _DEFAULTS},
    )


def _device(device: torch.device | str) -> torch.device:
    try:
        return torch.device(device.strip().lower() if isinstance(device, str) else device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be a name such as 'cpu', 'cuda' or 'cuda:1', not {device!r}.") from None


def _switch(text: str) -> bool:
    if text.lower() not in SWITCH:
        raise ValueError("it must be 1 or 0, or on or off")
    return SWITCH[text.lower()]


def _duration(name: str, given: Duration | None, env: Variables) -> float:
    may_be_zero = name == "stall_warning"
    if given is not None:
        return to_seconds(given, name, may_be_zero=may_be_zero)
    variable = f"RANKWISE_{name.upper()}"
    if os.environ.get(variable, "").strip().lower() in _NO_LIMIT:
        return 0.0 if may_be_zero else FOREVER
    read = env.parse(variable, lambda text: to_seconds(text, name, may_be_zero=may_be_zero))
    return _DEFAULTS[name] if read is None else read
