"""Parquet files for the benchmarks, and whole `dasknw score` commands on them.

Files lie in a temporary folder (under TMPDIR), are shared between cases, and go at exit.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import harness
import numpy as np
import pandas as pd
import peers
import psutil
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from harness import Row, duration, megabytes
from scipy.special import softmax
from workloads import WORKLOADS, draw, names

_scratch = tempfile.TemporaryDirectory(prefix="dasknw-benchmark-")
FOLDER = Path(_scratch.name)
OUTPUT = FOLDER / "output"
QUERIES = 1_000_000  # the number of the first part that holds queries
CLUSTER = {"workers": 2, "memory_limit": "1GiB"}
MAP = {"target": "y", "features": names(2), "bandwidth": WORKLOADS["map"].bandwidth}
_FROM_PICKLE = "import dasknw, pickle, sys; dasknw.score(**pickle.load(open(sys.argv[1], 'rb')))"


def parts(count: int, rows: int, features: int = 2, first: int = 0) -> list[str]:
    """Return files of independent, unsorted rows, writing those that are missing."""
    numbers = range(first, first + count)
    paths = {part: FOLDER / f"{features}-{rows}-{part}.parquet" for part in numbers}
    missing = [part for part in numbers if not paths[part].exists()]
    needed, free = len(missing) * rows * (features + 1) * 8, shutil.disk_usage(FOLDER).free
    if needed * 1.1 > free:
        sys.exit(f"{FOLDER} needs {megabytes(needed)} but has {megabytes(free)}. Set TMPDIR.")

    def write(part: int) -> None:
        x, y = draw(rows, features, 0, part)
        columns = dict(zip(names(features), x.T, strict=True))
        table = pa.table(columns if part >= QUERIES else columns | {"y": y})
        pq.write_table(table, paths[part], use_dictionary=False)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(write, missing))
    return [str(path) for path in paths.values()]


@dataclass
class Run:
    seconds: float
    client: int  # peak bytes
    workers: list[int]  # peak bytes of each worker process that was seen
    messages: str
    record: dict[str, Any]

    def columns(self) -> Row:
        return {
            "Route": str(self.record["route"]),
            "Time": duration(self.seconds),
            "Peak, client": megabytes(self.client),
            "Peak, worker": megabytes(max(self.workers)) if self.workers else "",
        }


def toml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key} = {toml(item)}' for key, item in value.items())}}}"
    return json.dumps(value)


def score(*, cores: int | None = None, env: dict[str, str] | None = None, **options: Any) -> Run:
    """Run the command, on its first `cores` cores if given, and watch its processes' memory."""
    shutil.rmtree(OUTPUT, ignore_errors=True)
    job, options["output"] = FOLDER / "job", str(OUTPUT)
    if any(map(callable, options.values())):  # a job file cannot hold a function
        job.write_bytes(cloudpickle.dumps(options))
        command = [sys.executable, "-c", _FROM_PICKLE, job]
    else:
        job.write_text("".join(f"{key} = {toml(value)}\n" for key, value in options.items()))
        command = [Path(sys.executable).with_name("dasknw"), "score", job]
    run = watched(command, cores, env)
    run.record = json.loads((OUTPUT / "_run.json").read_text())
    return run


def watched(command: list[Any], cores: int | None = None, env: dict[str, str] | None = None) -> Run:
    peaks: dict[psutil.Process, int] = {}

    def look() -> None:
        with suppress(psutil.Error):  # a process may end at any moment
            # The command forks its workers from a server, and a Python program spawns them.
            children = {p: " ".join(p.cmdline()) for p in client.children()}
            workers = [p for p, line in children.items() if "spawn_main" in line]
            for server in (p for p, line in children.items() if "forkserver" in line):
                workers += server.children()
            for process in [client, *workers]:
                peaks[process] = max(peaks.get(process, 0), process.memory_info().rss)

    start = time.perf_counter()
    client = psutil.Popen(
        command,
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if cores:
        client.cpu_affinity(client.cpu_affinity()[:cores])
    with harness.polling(look, 0.2):
        messages, _ = client.communicate()
        seconds = time.perf_counter() - start
    if client.returncode:
        sys.exit(messages)
    return Run(seconds, peaks.pop(client, 0), list(peaks.values()), messages, {"route": ""})


def first_results() -> pd.DataFrame:
    return ds.dataset(OUTPUT).head(harness.SPOTS).to_pandas()


def spot_error(train: list[str], *, target: str, features: list[str], bandwidth: float) -> str:
    """Check the last result's first rows against the formula, a file at a time."""
    result = first_results()
    queries = result[features].to_numpy()

    def visit(path: str) -> np.ndarray:
        table = pq.read_table(path)
        x = np.array([table[name].to_numpy() for name in features]).T
        return peers.log_masses_and_means(x, table[target].to_numpy(), queries, bandwidth)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        log_masses, means = np.stack(list(pool.map(visit, train)), axis=1)
    exact = (softmax(log_masses, axis=0) * means).sum(axis=0)
    return harness.error(result.prediction, exact, pd.read_parquet(train[0])[target].std())
