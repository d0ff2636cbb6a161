"""The choice of device, on described machines."""

from types import SimpleNamespace

import pytest
import torch

from rankwise import LaunchError
from rankwise.rendezvous.devices import (
    DeviceRequest,
    Hardware,
    assign,
    choose_kind,
    identities,
    remarks,
    sharing_variables,
    survey,
)

LAPTOP = Hardware({"cuda": 0, "xpu": 0}, ["gloo"])
NVIDIA = Hardware({"cuda": 2}, ["gloo", "nccl"])
WINDOWS = Hardware({"cuda": 1}, ["gloo"])
INTEL = Hardware({"xpu": 2}, ["gloo", "xccl"])
MAC = Hardware({"mps": 1}, ["gloo"])
ASCEND = Hardware({"npu": 8, "cuda": 0}, ["gloo", "hccl"], {"npu": "hccl", "cpu": "gloo"})


def requests(*visible, backend="nccl", index=None, may_share=False):
    """One string per rank, with a letter for each GPU that it sees."""
    return {
        rank: DeviceRequest("cuda", backend, index, [f"GPU-{letter}" for letter in letters], may_share)
        for rank, letters in enumerate(visible)
    }


@pytest.mark.parametrize(
    ("hardware", "device", "backend", "expected"),
    [
        (LAPTOP, None, None, ("cpu", "gloo")),
        (NVIDIA, None, None, ("cuda", "nccl")),
        (NVIDIA, "cpu", None, ("cpu", "gloo")),
        (NVIDIA, "cuda:1", "gloo", ("cuda", "gloo")),
        (NVIDIA, None, "cpu:gloo,cuda:nccl", ("cuda", "cpu:gloo,cuda:nccl")),
        (WINDOWS, None, None, ("cuda", "gloo")),
        (INTEL, None, None, ("xpu", "xccl")),
        (ASCEND, None, None, ("npu", "hccl")),
        (ASCEND, None, "gloo", ("npu", "gloo")),
        (MAC, None, None, ("cpu", "gloo")),
        (MAC, "mps", None, ("mps", "gloo")),
    ],
)
def test_kind_and_backend(hardware, device, backend, expected):
    assert choose_kind(device and torch.device(device), backend, hardware) == expected


@pytest.mark.parametrize(
    ("hardware", "device", "backend", "message"),
    [
        (LAPTOP, "cuda", None, "'cuda' was asked for, but this process sees 0"),
        (NVIDIA, "cuda:2", None, "'cuda:2' was asked for, but this process sees 2"),
        (NVIDIA, "meta", None, "'meta' is not supported"),
        (WINDOWS, None, "nccl", "not in this build of torch, which has: gloo"),
        (Hardware({"cuda": 2}, ["gloo", "nccl2"]), "cpu", "nccl2", "cannot work with the device 'cpu'"),
        (NVIDIA, "cpu", "nccl", "cannot work with the device 'cpu'"),
    ],
)
def test_an_impossible_choice_is_explained(hardware, device, backend, message):
    with pytest.raises(LaunchError, match=message):
        choose_kind(device and torch.device(device), backend, hardware)


@pytest.mark.parametrize("name", ["nccl2", "nccl-lazy"])
def test_a_backend_that_torch_lists_only_on_request_is_found(monkeypatch, name):
    if torch.__version__ < "2.16" or not torch.distributed.is_nccl_available():
        monkeypatch.setattr(torch.distributed, f"is_{name}_available", lambda: True, raising=False)
    hardware = survey(torch.device("cpu"), f"cpu:gloo,cuda:{name}")._replace(devices={"cuda": 1})
    assert choose_kind(None, name, hardware) == ("cuda", name)


@pytest.mark.parametrize(
    ("host", "indices", "topics"),
    [
        pytest.param(requests(*["abcd"] * 4), [0, 1, 2, 3], [], id="all see all"),
        pytest.param(requests(*"abcd"), [0, 0, 0, 0], ["isolated"], id="one per task"),
        pytest.param(requests("ab", "cd"), [0, 0], ["idle"], id="two per task"),
        pytest.param(requests("ab", "ab", "cd", "cd"), [0, 1, 0, 1], [], id="two per socket"),
        pytest.param(requests(*["ab"] * 3, backend="gloo"), [0, 1, 0], [], id="shared over gloo"),
        pytest.param(requests(*["ab"] * 3, may_share=True), [0, 1, 0], [], id="shared over nccl"),
        pytest.param(requests("ab", index=1), [1], ["idle"], id="the user's index"),
        pytest.param(requests("a"), [0], [], id="one GPU"),
        pytest.param({0: DeviceRequest("cpu", "gloo"), 1: DeviceRequest("cpu", "gloo")}, [None, None], [], id="no GPU"),
    ],
)
def test_indices_and_notices(host, indices, topics):
    assigned = assign("n1", host)
    assert list(assigned.values()) == indices
    assert list(remarks("n1", host, assigned)) == topics


@pytest.mark.parametrize("host", [requests(*"aaaa"), requests("ab", "ab", index=0)], ids=["too few", "same index"])
def test_ranks_on_one_gpu_get_a_table(host):
    with pytest.raises(LaunchError, match="on n1 would use the same GPU") as caught:
        assign("n1", host)
    assert str(caught.value).splitlines()[1:-1] == [f"  rank {rank}  cuda:0  GPU-a" for rank in host]


def test_the_notices_give_the_count_and_the_fix():
    assert "3 of the 4 GPUs on n1 are idle" in remarks("n1", requests("abcd"), {0: 0})["idle"]
    assert "--gpu-bind=none" in remarks("n1", requests("a", "b"), {0: 0, 1: 0})["isolated"]


@pytest.mark.parametrize(
    ("uuids", "expected"),
    [
        (["a1", "b2"], ["a1", "b2"]),
        (["a1", "a1"], ["pci 0:0:0", "pci 0:1:0"]),
        (["58580000-0000-0000-0000-000000000000"], ["pci 0:0:0"]),  # Each task may see one such card only.
        (["00000000-0000-0000-0000-000000000000"], ["pci 0:0:0"]),
    ],
)
def test_a_uuid_that_is_not_unique_is_no_identity(uuids, expected):
    cards = [
        SimpleNamespace(uuid=uuid, pci_domain_id=0, pci_bus_id=bus, pci_device_id=0) for bus, uuid in enumerate(uuids)
    ]
    assert identities(cards) == expected


def test_sharing_keeps_the_users_settings_and_leaves_the_interface_alone_across_hosts():
    own = {"NCCL_HOSTID": "node", "NCCL_NET": "IB"}
    alone, across = sharing_variables(1, 1, own), sharing_variables(1, 2, {})
    assert (alone["NCCL_HOSTID"], alone["NCCL_SOCKET_IFNAME"], "NCCL_NET" in alone) == ("rank-1", "lo", False)
    assert "NCCL_SOCKET_IFNAME" not in across


@pytest.mark.skipif(torch.accelerator.is_available(), reason="torch sees a GPU here")
@pytest.mark.parametrize(
    ("given", "device", "code"), [("0,1", None, 1), ("0,1", "cpu", 0), ("-1", None, 0), ("none", None, 0)]
)
def test_a_job_that_would_fall_back_to_the_cpu_is_refused(jobs, given, device, code):
    env = {"CUDA_VISIBLE_DEVICES": given, "RANKWISE_DEVICE": device}
    ranks = jobs.run_ranks("import rankwise; rankwise.init()", 2, env=env)
    assert [(rank.returncode, rank.stderr.count("would train on the CPU")) for rank in ranks] == [(code, code)] * 2
