"""What a default group that someone else made says about the job."""

from __future__ import annotations

import torch
import torch.distributed as dist

from rankwise.errors import LaunchError
from rankwise.lifecycle.options import Options
from rankwise.rendezvous.devices import UNNUMBERED, choose_kind, survey
from rankwise.rendezvous.store import StoreConnection
from rankwise.torch_internals.groups import backend_for, store_of


def connection_of(group: dist.ProcessGroup) -> StoreConnection:
    store = root = store_of(group)
    while isinstance(root, dist.PrefixStore):
        root = root.underlying_store
    return StoreConnection(store, root.host, root.port) if isinstance(root, dist.TCPStore) else StoreConnection(store)


def options_for(group: dist.ProcessGroup, options: Options) -> Options:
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
