"""Real processes for tests: the `jobs` fixture starts them, and kills what is left."""

import contextlib
import json
import multiprocessing
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from pathlib import Path

import psutil
import pytest

# Below the ephemeral range, and below the ports that rankwise derives.
PORTS = range(10000, 20000)
# These are read when the interpreter or a library loads, which is too early for a fork.
READ_AT_START = ("PYTHON", "LD_", "OMP_", "MKL_", "OPENBLAS_", "TORCH_CPP_", "TORCH_LOGS")


def base_environment():
    """No launcher variable, even if the suite itself runs under one."""
    env = {name: os.environ[name] for name in ("HOME", "USER", "LD_LIBRARY_PATH") if name in os.environ}
    env["OMP_WAIT_POLICY"] = (
        "PASSIVE"  # With more processes than cores, threads that spin make a step ten times slower.
    )
    env["PYTHONPATH"] = str(Path(__file__).with_name("site"))
    return env | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "LANG": "C.UTF-8"}


def eventually(condition, timeout=60, longest_pause=0.1):
    """Whether `condition()` came true in time."""
    start = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - start) > timeout:
            return False
        time.sleep(min(longest_pause, 0.01 + waited / 20))  # Looking takes time from the job.
    return True


class Zygote:
    """Our end of zygote.py."""

    def __init__(self, folder, env=None):
        self._lock = threading.Lock()
        self._connection, theirs = multiprocessing.Pipe()
        # Compiled under a name like the interpreter's own, so that its one frame is not taken for a user's.
        source = Path(__file__).with_name("zygote.py").read_text()
        loader = f"exec(compile({source!r}, '<frozen zygote>', 'exec'))"
        with theirs, open(folder / "zygote.log", "ab") as log:
            self._popen = subprocess.Popen(
                [sys.executable, "-c", loader, str(theirs.fileno())],
                env=base_environment() | (env or {}),
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def ask(self, request):
        with self._lock:
            self._connection.send(request)
            return self._connection.recv()

    def close(self):
        self._connection.close()
        self._popen.wait()


class Process:
    """A process in a session of its own. Its output goes to files, so a script must flush to be seen."""

    def __init__(self, argv, pid, poll, stdout, stderr):
        self.argv, self.pid = argv, pid
        self._poll, self._stdout, self._stderr = poll, stdout, stderr
        self._returncode = None
        self._descendants = set()

    def __repr__(self):
        return (
            f"{' '.join(self.argv)} (pid {self.pid}, return code {self.returncode})\n"
            f"--- stdout\n{self.stdout}--- stderr\n{self.stderr}"
        )

    @property
    def stdout(self):
        # Some versions of torch print this for each group that a script makes itself.
        return re.sub(r"\[Gloo\] Rank \d+ is connected .*\n", "", self._stdout.read_text(errors="replace"))

    @property
    def stderr(self):
        # From Python 3.12, a script that calls os.fork is warned.
        return re.sub(r".*use of fork\(\) may lead.*\n.*\n", "", self._stderr.read_text(errors="replace"))

    def blamed(self, *kinds):
        """The ranks of each record of blame.py, in order. `kinds` may be "report" or "error"."""
        file = self._stderr.with_suffix(".blame")
        records = map(json.loads, file.read_text().split("\n")[:-1] if file.exists() else ())
        return [ranks for kind, ranks in records if not kinds or kind in kinds]

    @property
    def returncode(self):
        """None while it runs; negative if a signal ended it."""
        if self._returncode is None:
            self._returncode = self._poll()
        return self._returncode

    def wait(self, timeout=60):
        """Wait for it to end, and return it."""
        if not eventually(lambda: self.returncode is not None, timeout):
            pytest.fail(f"Still running after {timeout} s: {self}")
        return self

    def wait_for(self, text, timeout=60, count=1):
        """Wait until its stdout and stderr hold `text`, `count` times, and return it."""

        def shown():
            return self.stdout.count(text) + self.stderr.count(text) >= count

        eventually(lambda: shown() or self.returncode is not None, timeout)
        if not shown():
            pytest.fail(f"Did not print {text!r} {count} time(s): {self}")
        return self

    def signal(self, number):
        self._remember_descendants()
        if self.returncode is None:
            os.kill(self.pid, number)

    def kill_all(self):
        self._remember_descendants()
        # An id is not reused while its group has members. So if it is in use again, the group is gone.
        if self.returncode is None or not psutil.pid_exists(self.pid):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        kill(self._descendants)
        self.wait()

    def _remember_descendants(self):
        # torchrun's workers have groups of their own, and cannot be traced once it is dead.
        if self.returncode is None:
            self._descendants.update(psutil.Process(self.pid).children(recursive=True))


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):  # psutil also notices a reused id.
            process.kill()


class Jobs:
    """Starts processes in `folder`. In an `env`, values are made strings and None removes the variable."""

    def __init__(self, folder, get_zygote, env=None):
        self.folder = folder
        self.env = env or {}
        """For every process."""
        self._get_zygote = get_zygote
        self._cleanup = contextlib.ExitStack()
        self._files = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="jobs-")))
        self.status_folder, self.home = self._files / "status", self._files / "home"
        self.home.mkdir()

    def close(self):
        self._cleanup.close()

    def script(self, source, name="train.py"):
        """Write dedented source to a file, and return its path. A Path is returned as it is."""
        if isinstance(source, Path):
            return source.absolute()
        path, text = self.folder / name, textwrap.dedent(source)
        if path.exists() and path.read_text() != text:  # An earlier script may still be running.
            path = Path(tempfile.mkdtemp(dir=self.folder), name)
        if not path.exists():
            path.write_text(text)
        return path

    def start(self, source, *args, env=None, cold=False, name="train.py", cwd=None):
        """Like `python train.py args`. Unless `cold`, scripts share a hash seed and have torch loaded."""
        argv = [str(self.script(source, name)), *map(str, args)]
        if cold or not self._get_zygote or any(variable.startswith(READ_AT_START) for variable in env or ()):
            return self.command([sys.executable, *argv], env=env, cwd=cwd)
        zygote, output = self._get_zygote(), self._output_files()
        pid = zygote.ask({"argv": argv, "env": self._environment(env), "cwd": str(cwd or self.folder), **output})
        return self._own(Process(argv, pid, lambda: zygote.ask(pid), **output))

    def start_ranks(self, source, size, *args, env=None, **options):
        """One process per rank of a job on this host."""
        job = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.free_port()}
        script = self.script(source, options.pop("name", "train.py"))
        return [
            self.start(script, *args, env={**job, "RANK": rank, "LOCAL_RANK": rank, **(env or {})}, **options)
            for rank in range(size)
        ]

    def run_ranks(self, source, size, *args, timeout=60, **options):
        """`start_ranks`, waited for. Return codes are the caller's to check."""
        ranks = self.start_ranks(source, size, *args, **options)
        if not eventually(lambda: all(rank.returncode is not None for rank in ranks), timeout):
            pytest.fail(f"Still running after {timeout} s:\n" + "\n".join(map(repr, ranks)))
        return ranks

    def command(self, argv, *, env=None, cwd=None, kind=Process):
        """Start any program. This interpreter's own programs, such as torchrun, come first on PATH."""
        argv, output = list(map(str, argv)), self._output_files()
        with open(output["stdout"], "ab") as stdout, open(output["stderr"], "ab") as stderr:
            popen = subprocess.Popen(
                argv,
                env=self._environment(env),
                cwd=cwd or self.folder,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        return self._own(kind(argv, popen.pid, popen.poll, **output))

    def free_port(self):
        """A free TCP port. Until the test ends we hold its UDP twin, which keeps other test runs off it."""
        for port in random.SystemRandom().sample(PORTS, 100):
            claim = self._cleanup.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            with contextlib.suppress(OSError), socket.socket() as probe:
                claim.bind(("127.0.0.1", port))
                probe.bind(("127.0.0.1", port))
                return port
        pytest.fail(f"No free port in {PORTS}")

    def _environment(self, env):
        base = base_environment() | {"RANKWISE_STATUS_DIR": self.status_folder, "HOME": self.home}
        if any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd"))):
            base["CUDA_VISIBLE_DEVICES"] = ""  # Unmarked tests expect the CPU on every machine.
        return {name: str(value) for name, value in (base | self.env | (env or {})).items() if value is not None}

    def _output_files(self):
        folder = Path(tempfile.mkdtemp(dir=self._files))
        files = {name: folder / name for name in ("stdout", "stderr")}
        for file in files.values():
            file.touch()
        return files

    def _own(self, process):
        self._cleanup.callback(process.kill_all)
        return process
