from datetime import timedelta
from pathlib import Path

import pytest
import torch

from rankwise import LaunchError
from rankwise.lifecycle.options import Options, read_options
from rankwise.timeouts import FOREVER

VARIABLES = {"DEVICE": "cuda:1", "BACKEND": "NCCL", "SHARE_GPU": "True"}
VARIABLES |= {"STATUS": "off", "STATUS_DIR": "/status"}
VARIABLES |= {"TIMEOUT": "1.5", "STARTUP_TIMEOUT": "2", "STALL_WARNING": "0"}


@pytest.fixture(autouse=True)
def unset(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(f"RANKWISE_{name}", raising=False)


def test_an_argument_beats_its_variable_which_beats_the_default(monkeypatch):
    assert read_options(None, None) == Options(
        None, None, False, Path.home() / ".cache/rankwise/status", 1800, 600, 120
    )
    for name, value in VARIABLES.items():
        monkeypatch.setenv(f"RANKWISE_{name}", value)
    assert read_options(None, None) == Options(torch.device("cuda:1"), "nccl", True, None, 1.5, 2, 0)
    given = read_options("cpu", "gloo", timeout=timedelta(minutes=1), startup_timeout=7, stall_warning=8)
    assert given == Options(torch.device("cpu"), "gloo", True, None, 60, 7, 8)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        *(
            ("TIMEOUT", text, 5400)
            for text in (
                "90m",
                " 1H30M ",
                "1.5 hours",
                "1 h 30 min",
                "01:30:00",
                "5400s",
                "5.4e3",
                "90:00",
                "0-01:30:00",
            )
        ),
        *(("STARTUP_TIMEOUT", text, FOREVER) for text in ("-1", "OFF", "inf")),
        *(("STALL_WARNING", text, 0) for text in ("off", "None", "-1", "0s")),
        ("DEVICE", " CPU ", torch.device("cpu")),
        ("BACKEND", "CPU:Gloo, cuda:NCCL", "cpu:gloo,cuda:nccl"),
    ],
)
def test_a_value_as_people_type_it(monkeypatch, name, value, expected):
    monkeypatch.setenv(f"RANKWISE_{name}", value)
    assert getattr(read_options(None, None), name.lower()) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TIMEOUT", "1 fortnight"),
        ("TIMEOUT", "30:75"),
        ("TIMEOUT", "1h30"),
        ("TIMEOUT", "0"),
        ("STALL_WARNING", "nan"),
        ("DEVICE", "gpu"),
        ("SHARE_GPU", "2"),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"RANKWISE_{name}", value)
    with pytest.raises(LaunchError, match=f"RANKWISE_{name}='{value}' cannot be used"):
        read_options(None, None)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"timeout": "an hour"}, ValueError, "timeout must be seconds, or a duration such as"),
        ({"timeout": True}, TypeError, "timeout must be seconds, a timedelta or a text"),
        ({"startup_timeout": -1}, ValueError, "startup_timeout must be above 0"),
        ({"device": "gpu"}, ValueError, "device must be a name such as 'cpu'"),
        ({"backend": 3}, TypeError, "backend must be a name"),
    ],
)
def test_a_bad_argument_is_named(given, error, message):
    with pytest.raises(error, match=message):
        read_options(**{"device": None, "backend": None, **given})
