"""Strict reading of environment variables."""

import ipaddress
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from rankwise.errors import LaunchError
from rankwise.launchers.placement import Placement

Parsed = TypeVar("Parsed")

UNSET = ("", "-1")
SWITCH = dict.fromkeys(["1", "true", "yes", "on"], True) | dict.fromkeys(["0", "false", "no", "off"], False)


class Variables:
    """One launcher's view of an environment. It remembers what was read, and names the variable in errors."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self.read: dict[str, str] = {}

    def __contains__(self, name: str) -> bool:
        return self._env.get(name, "").strip() not in UNSET

    def text(self, name: str) -> str | None:
        if name not in self:
            return None
        self.read[name] = self._env[name].strip()
        return self.read[name]

    def parse(self, name: str, parser: Callable[[str], Parsed]) -> Parsed | None:
        text = self.text(name)
        try:
            return None if text is None else parser(text)
        except (ValueError, LookupError, TypeError, LaunchError) as error:
            shown = repr(text) if len(repr(text)) < 200 else repr(text)[:200] + "..."
            raise LaunchError(f"{name}={shown} cannot be used: {error}") from None

    def number(self, name: str) -> int | None:
        return self.parse(name, whole_number)

    def required(self, name: str, parser: Callable[[str], Parsed]) -> Parsed:
        """A variable that those read so far are incomplete without."""
        value = self.parse(name, parser)
        if value is None:
            known = " ".join(f"{key}={text}" for key, text in self.read.items())
            raise LaunchError(f"{known} is set, but {name} is not. Set both, or neither.")
        return value

    def ranks(self, rank: str, world_size: str) -> dict[str, Any]:
        """The `rank` and `world_size` of a Placement, from the two variables that hold them."""
        for name in rank, world_size:
            self.text(name)  # So that an error shows the one that is set.
        return {
            "rank": self.required(rank, whole_number),
            "world_size": self.required(world_size, whole_number),
        }

    def place(self, launcher: str, **fields: Any) -> Placement:
        return Placement(launcher=launcher, variables=self.read, **fields)


def whole_number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,20}", text):
        raise ValueError("it is not a whole number of 0 or more")
    return int(text)


def port_number(text: str) -> int:
    if not 0 < whole_number(text) < 65536:
        raise ValueError("a port is a number from 1 to 65535")
    return int(text)


def host_name(text: str) -> str:
    """A name or an address, such as node1, 10.0.0.1, 2001:db8::55 or [2001:db8::55]."""
    if re.fullmatch(r"[\w.-]+", text, re.ASCII):
        return text
    try:
        return str(ipaddress.IPv6Address(text.removeprefix("[").removesuffix("]")))
    except ValueError:
        raise ValueError("it is not one host name or address (give the port separately)") from None


def json_hosts(text: str) -> list[str]:
    """Reads a list such as ["algo-1","algo-2"]."""
    return [*map(host_name, json.loads(text))]


def host_and_port(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    return host_name(host), port_number(port)
