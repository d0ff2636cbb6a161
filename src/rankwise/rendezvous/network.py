"""This host's sockets, addresses and interfaces."""

import contextlib
import os
import socket
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from rankwise.rendezvous.address import is_loopback

LOOPBACK_INTERFACE = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)


def listen(host: str | None, port: int) -> socket.socket:
    """A listening socket on `host`, or on all interfaces. Raises OSError if the port is taken."""
    if host is None:
        dual = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if dual else socket.AF_INET
        return socket.create_server(("", port), family=family, backlog=65535, dualstack_ipv6=dual)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=65535)


def allow_open_files(count: int) -> None:
    """Raise the soft limit on open files, often 1,024, by as much as `count` connections need."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = count + 1024 if hard == resource.RLIM_INFINITY else min(count + 1024, hard)
        if count > 256 and 0 <= soft < wanted:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def machine_id() -> str:
    """Tells apart machines that have the same name."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    except OSError:
        return ""


def address_toward(host: str) -> str | None:
    """This host's address on the route to `host`. No packet is sent."""
    with contextlib.suppress(OSError):
        # IPv4 first: gloo needs all ranks in one family, and a link-local IPv6 address helps nobody.
        for family, kind, _, _, target in sorted(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0])
    return None


def resolves(host: str) -> bool:
    return bool(_addresses_of(host))


def is_own(host: str) -> bool:
    """Whether the name or address is one of this host's."""
    for address in _addresses_of(host):
        with (
            contextlib.suppress(OSError),
            socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe,
        ):
            probe.bind((address, 0))
            return True
    return False


def interfaces() -> dict[str, list[str]]:
    """The IP addresses of each interface."""
    import psutil  # Slow to import, and a job on one host never needs it.

    return {
        name: [entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
        for name, entries in psutil.net_if_addrs().items()
    }


def own_names() -> list[str]:
    """What other hosts might reach this one by, best first."""
    addresses = [address for found in interfaces().values() for address in found]
    usable = [address for address in addresses if not is_loopback(address) and "%" not in address]
    return [socket.gethostname(), *sorted(usable, key=lambda address: ":" in address)[:8]]


def choose_interface(
    own_name_resolves_to: Sequence[str], outward: str | None, known: Mapping[str, Sequence[str]]
) -> str | None:
    """The interface to give gloo on a job of several hosts, or None if its own choice is right.

    gloo advertises what the host's own name resolves to. That may be 127.0.1.1, or an address that no
    other host can reach. `outward`, our address on the route to the other hosts, is known to work.
    """
    if outward is None or list(own_name_resolves_to[:1]) == [outward]:
        return None
    return next((name for name, addresses in known.items() if outward in addresses), None)


def fault_in_chosen_interface() -> str | None:
    """What is wrong with the user's GLOO_SOCKET_IFNAME on this host, if that can be told without the others."""
    chosen = os.environ.get("GLOO_SOCKET_IFNAME", "")
    names = set(chosen.split(",")) - {""}
    if not names or names <= {name for _, name in socket.if_nameindex()}:  # The quick look, which misses aliases.
        return None
    usable = [name for name, addresses in interfaces().items() if addresses]
    if names <= set(usable):
        return None
    return (
        f"GLOO_SOCKET_IFNAME={chosen} names an interface that this host lacks. "
        f"Choose among {', '.join(usable)}, or unset it."
    )


def gloo_interface(outward: str | None) -> str | None:
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    if outward is not None and is_loopback(outward):
        return LOOPBACK_INTERFACE
    return choose_interface(_own_addresses(), outward, interfaces()) if outward else None


def interface_of_own_name() -> str | None:
    """The interface that gloo takes when it is given none."""
    return choose_interface([], next(iter(_own_addresses()), None), interfaces())


def _own_addresses() -> list[str]:
    return _addresses_of(socket.gethostname())


def _addresses_of(host: str) -> list[str]:
    try:
        return [str(address) for *_, (address, *_) in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError):
        return []
