"""gloo's connections, the store's, and the texts of their errors."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rankwise.messages import summarize
from rankwise.timeouts import FOREVER
from rankwise.torch_internals import optional

GLOO_CONNECTS_LAZILY = torch.__version__ >= "2.8"
LIBUV_TAKES_A_SOCKET = torch.__version__ >= "2.8"
HAS_HASH_STORE = hasattr(dist, "HashStore")
_LOST_CONNECTION = re.compile(r"gloo.transport|caused pair closure")
# nccl's other errors, such as running out of memory, are the rank's own.
_NCCL_LOST_CONNECTION = re.compile(
    r"(?s)NCCL.*(ncclRemoteError|remote process exited|Connection (reset by peer|closed by remote peer))"
)
_FROM_TORCH = re.compile(r"\[(enforce fail at )?\S*gloo\S*:\d+\]|Gloo connect|Application timeout|NCCL ")
_TIMED_OUT = re.compile(r"Timed out waiting (\d+)ms")
_UNUSED_TAG = 2**31 - 1
_LAZY_INIT = "TORCH_GLOO_LAZY_INIT"
STORE_HAS_TLS, STORE_TLS_KEY = torch.__version__ >= "2.16", "TORCH_TCPSTORE_TLS_PSK"
STORE_PING_REPLY = b"\r\n\r\n"  # It makes a line-based server reply too.
STORE_PING = struct.pack("=BIB", 0, 0x3C85F7CE, 13) + STORE_PING_REPLY  # validate, its magic number, ping


def is_connection_error(error: BaseException) -> bool:
    """Whether torch only says that some other rank has gone, or is late."""
    return isinstance(error, RuntimeError) and bool(
        is_from_gloo(error) or _NCCL_LOST_CONNECTION.search(summarize(error))
    )


def is_from_gloo(error: BaseException) -> bool:
    return bool(_LOST_CONNECTION.search(summarize(error)))


def is_bare_connection_error(error: BaseException) -> bool:
    """Whether it is such an error as torch raised it. A program may quote one in an exception of its own."""
    return is_connection_error(error) and bool(_FROM_TORCH.match(str(error)))


def seconds_waited(error: BaseException) -> float | None:
    """The timeout that a gloo call has run into. None for any other error."""
    found = _TIMED_OUT.search(str(error))
    return int(found[1]) / 1000 if found else None


def _public_gloo(store: dist.Store, rank: int, size: int, *, lazy: bool) -> Callable[[], Any]:
    return lambda: dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=FOREVER))


@optional("connecting ranks on demand", _public_gloo)
def prepare_gloo(store: dist.Store, rank: int, size: int, *, lazy: bool) -> Callable[[], Any]:
    """Listen, and return the call that makes a gloo backend with no timeout. Unless `lazy`, it waits for all ranks."""
    gloo: Any = dist.ProcessGroupGloo
    how = {"lazy_init": lazy} if GLOO_CONNECTS_LAZILY and _LAZY_INIT not in os.environ else {}
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]  # Sends use only the first.
    options = gloo._Options()
    options._devices = [
        gloo.create_device(interface=interface, **how) if interface else gloo.create_default_device(**how)
    ]
    options._timeout = timedelta(seconds=FOREVER)
    options._threads = 1  # They serve collectives, and we only send and receive.
    return lambda: gloo(store, rank, size, options)


def gloo_address_key(rank: int) -> str:
    """Where a gloo backend puts its address in its store, and where it looks for that of another rank."""
    return f"0/{rank}"


def break_gloo(backend: Any, peers: Iterable[int]) -> bool:
    """Close a gloo backend's connections, so that every call that waits in it raises.

    Nothing in torch does this, but gloo does it itself when a receive times out. So it takes a connection that is
    still open. If none to `peers` is, nothing is changed, and the answer is False.
    """
    for peer in peers:
        try:
            backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        except RuntimeError as error:
            if seconds_waited(error) is not None:
                return True
    return False


def torchs_gloo_is_lazy() -> bool:
    """Then a receive may block until the peer connects, whatever its timeout."""
    return os.environ.get(_LAZY_INIT, "0") != "0"
