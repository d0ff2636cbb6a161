"""The workloads between two hosts with 1 ms of delay each way, where rounds count and not processor time.

Each host is a network namespace with a TUN device. A process beside each rank passes its packets on, and holds them.
"""

import fcntl
import multiprocessing
import os
import pickle
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

SECONDS = 0.001
_TUNSETIFF, _IP_PACKETS_ONLY, _MTU = 0x400454CA, 0x1001, 65_000


def measure(only):
    ends = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with tempfile.TemporaryDirectory() as folder, ends[0], ends[1]:
        result = Path(folder, "rows")
        command = ["unshare", "--map-root-user", "--net", "--uts", sys.executable, "-m", __name__, only, result]
        hosts = [
            subprocess.Popen([*command, str(rank), str(end.fileno())], pass_fds=[end.fileno()])
            for rank, end in enumerate(ends)
        ]
        assert [host.wait() for host in hosts] == [0, 0]
        return pickle.loads(result.read_bytes())


def _be_a_host(only, result, rank, descriptor):
    socket.sethostname(f"host{rank}")
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", b"wire", _IP_PACKETS_ONLY))
    for command in (
        f"address add 10.0.0.{int(rank) + 1}/24 dev wire",
        f"link set wire mtu {_MTU} up",
        "link set lo up",
    ):
        subprocess.run(["ip", *command.split()], check=True)
    multiprocessing.get_context("fork").Process(target=_relay, args=(device, int(descriptor)), daemon=True).start()
    os.environ.update(RANK=rank, WORLD_SIZE="2", MASTER_ADDR="10.0.0.1", MASTER_PORT="29500")
    os.environ.update(GLOO_SOCKET_IFNAME="wire", OMP_NUM_THREADS="1")

    import rankwise as rw
    from benchmarks import collectives

    with rw.init(device="cpu"):
        rows = collectives.measure(True, only)
        rw.run_on_main(Path(result).write_bytes, pickle.dumps(rows))
        time.sleep(0.1)  # For the last packets to pass, since the relay ends with this process.


def _relay(device, link):
    def send():
        while True:
            packet = os.read(device, _MTU)
            os.write(link, struct.pack("d", time.monotonic() + SECONDS) + packet)

    threading.Thread(target=send, daemon=True).start()
    while stamped := os.read(link, _MTU + 8):
        time.sleep(max(0, struct.unpack_from("d", stamped)[0] - time.monotonic()))
        os.write(device, stamped[8:])


if __name__ == "__main__":
    _be_a_host(*sys.argv[1:])
