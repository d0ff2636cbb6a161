"""The options of `init`: an argument beats RANKWISE_<OPTION>, which beats the default."""

import os
from datetime import timedelta
from typing import NamedTuple

import torch

from rankwise.launchers.variables import Variables
from rankwise.timeouts import DEFAULT_TIMEOUT, to_seconds

Duration = float | timedelta

SHARE_GPU = "RANKWISE_SHARE_GPU"
_SWITCH = dict.fromkeys(["1", "true", "yes", "on"], True) | dict.fromkeys(["0", "false", "no", "off"], False)
_DEFAULTS = {"timeout": DEFAULT_TIMEOUT, "startup_timeout": 600.0, "stall_warning": 120.0}


class Options(NamedTuple):
    device: torch.device | None
    backend: str | None
    shares_gpu: bool
    keeps_status: bool
    status_folder: str | None
    timeout: float
    startup_timeout: float
    stall_warning: float
    """0 switches the monitor off."""


def read_options(device: torch.device | str | None, backend: str | None, **durations: Duration | None) -> Options:
    env = Variables(os.environ)
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend must be a name such as 'gloo' or 'nccl', not {backend!r}.")
    return Options(
        env.parse("RANKWISE_DEVICE", _device) if device is None else _device(device),
        (backend or env.text("RANKWISE_BACKEND") or "").lower() or None,
        bool(env.parse(SHARE_GPU, _switch)),
        env.parse("RANKWISE_STATUS", _switch) is not False,
        env.parse("RANKWISE_STATUS_DIR", lambda text: os.path.abspath(os.path.expanduser(text))),
        **{name: _duration(name, durations.get(name), env) for name in _DEFAULTS},
    )


def _device(device: torch.device | str) -> torch.device:
    try:
        return torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be such as 'cpu', 'cuda' or 'cuda:1', not {device!r}.") from None


def _switch(text: str) -> bool:
    if text.lower() not in _SWITCH:
        raise ValueError("it must be 1 or 0")
    return _SWITCH[text.lower()]


def _duration(name: str, given: Duration | None, env: Variables) -> float:
    may_be_zero = name == "stall_warning"
    if given is not None:
        return to_seconds(given, name, may_be_zero=may_be_zero)
    read = env.parse(f"RANKWISE_{name.upper()}", lambda text: to_seconds(float(text), name, may_be_zero=may_be_zero))
    return _DEFAULTS[name] if read is None else read
