"""The choice of gloo's interface, on described hosts."""

import pytest

from rankwise.rendezvous.network import LOOPBACK_INTERFACE, choose_interface, gloo_interface

HOST_A = {"lo": ["127.0.0.1"], "veth12ab": ["172.17.0.1"], "eno1": ["10.0.0.1", "2001:db8::55"]}
HOST_B = {"lo": ["127.0.0.1"], "eth0": ["10.0.0.2"]}


@pytest.mark.parametrize(
    ("own_name", "outward", "host", "expected"),
    [
        pytest.param(["10.0.0.1"], "10.0.0.1", HOST_A, None, id="gloo is right"),
        pytest.param(["127.0.1.1"], "10.0.0.1", HOST_A, "eno1", id="loopback"),
        pytest.param(["127.0.1.1", "10.0.0.2"], "10.0.0.2", HOST_B, "eth0", id="loopback first"),
        pytest.param(["172.17.0.1"], "10.0.0.1", HOST_A, "eno1", id="a container's interface"),
        pytest.param([], "2001:db8::55", HOST_A, "eno1", id="the name does not resolve"),
        pytest.param(["127.0.1.1"], None, HOST_A, None, id="no route"),
        pytest.param(["127.0.1.1"], "10.0.0.9", HOST_A, None, id="no such interface"),
    ],
)
def test_the_interface_is_the_one_that_reaches_the_others(own_name, outward, host, expected):
    assert choose_interface(own_name, outward, host) == expected


@pytest.mark.parametrize(("chosen", "expected"), [("", LOOPBACK_INTERFACE), ("ib0", None)])
def test_one_host_uses_loopback_unless_the_user_chose(monkeypatch, chosen, expected):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", chosen)
    assert gloo_interface("127.0.0.1") == expected
