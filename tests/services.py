"""Real servers for tests, as child processes that listen on loopback only."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

LOOPBACK = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]


def wait_until(condition, seconds=120):
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Processes:
    """Starts commands with their output in log files, and kills them all at the end."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.started = []

    def start(self, *command, env=None, cwd=None):
        log = self.folder / f"{len(self.started)}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                list(map(str, command)),
                env=os.environ | (env or {}),
                cwd=cwd or self.folder,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        process.log = log
        self.started.append(process)
        return process

    def kill(self, process):
        """Kill a process and its children without warning."""
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.started:
            self.kill(process)


class DaskCluster(Processes):
    """A `dask scheduler`, and `dask worker`s of one thread that can import the tests' modules."""

    def __init__(self, folder, env=None, protocol="tcp"):
        super().__init__(folder)
        importable = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
        self.env = {"PYTHONPATH": os.pathsep.join(importable), **(env or {})}
        file = self.folder / "scheduler.json"
        self.scheduler = self._dask(
            "scheduler", "--port", 0, "--protocol", protocol, "--scheduler-file", file
        )
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        self.address = json.loads(file.read_text())["address"]

    def add_workers(self, count=1, env=None, wait=True):
        options = "--nthreads", 1, "--memory-limit", "1GiB", "--no-nanny"
        workers = [self._dask("worker", self.address, *options, env=env) for _ in range(count)]
        if wait:
            wait_until(lambda: all("Registered to" in each.log.read_text() for each in workers))
        return workers

    def _dask(self, *arguments, env=None):
        command = sys.executable, "-m", "dask", *arguments, *LOOPBACK
        return self.start(*command, env=self.env | (env or {}))
