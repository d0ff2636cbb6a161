"""The options of `init`: an argument beats RANKWISE_<OPTION>, which beats the default."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from rankwise import allowed
from rankwise.errors import LaunchError
from rankwise.launchers.variables import SWITCH, Variables
from rankwise.monitor.status_files import status_folder
from rankwise.rendezvous.devices import UNNUMBERED, choose_kind, survey
from rankwise.rendezvous.store import StoreConnection
from rankwise.timeouts import DEFAULT_TIMEOUT, FOREVER, Duration, to_seconds
from rankwise.torch_internals.groups import backend_for, store_of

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


# What a default group that someone else made says about the job


def connection_of(group: dist.ProcessGroup) -> StoreConnection:
    store = root = store_of(group)
    while isinstance(root, dist.PrefixStore):
        root = root.underlying_store
    return StoreConnection(store, root.host, root.port) if isinstance(root, dist.TCPStore) else StoreConnection(store)


def options_of_group(group: dist.ProcessGroup, options: Options) -> Options:
    """The group's backend, and the device that its maker chose."""
    device = options.device or group.bound_device_id
    kind, _ = choose_kind(device, None, survey(device))
    backend = str(dist.get_backend(group))
    if backend == "undefined":  # torch chose it.
        backend = backend_for(group, kind)
    if options.backend not in (None, backend):
        raise LaunchError(
            f"backend={options.backend!r} was asked for, but a {backend!r} group already exists. "
            "Leave out the backend, or call rankwise.init() in the place of init_process_group."
        )
    if kind not in UNNUMBERED and (device is None or device.index is None):
        module = torch.get_device_module(kind)
        if module.is_initialized():
            device = torch.device(kind, module.current_device())
    return options._replace(device=device, backend=backend)
