"""Whole commands, Parquet to Parquet, on two workers of 1 GiB. `billion` needs 30 GB of disk."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

import commands
import harness
import pandas as pd
import peers
from commands import CLUSTER, MAP, QUERIES, Run, parts
from harness import Row, Size, duration, megabytes, ratio
from workloads import WORKLOADS, draw, names

from dasknw import KernelRegressor

FILE = 1_000_000  # rows


def row(job: str, run: Run, error: str, comparison: str = "") -> Row:
    return {"Job": job} | run.columns() | {"Error": error, "Comparison": comparison}


def growth(small: Run, large: Run) -> str:
    workers, client = max(large.workers) / max(small.workers), large.client / small.client
    restarts = len(large.workers) - CLUSTER["workers"]
    return (
        f"time {ratio(large.seconds / small.seconds)}, workers' memory {ratio(workers)}, "
        f"client's {ratio(client)}, {restarts} restarts"
    )


@cache
def lake_run(files: int, query_files: int, size: Size) -> tuple[str, Run, str]:
    """Return the job's name, its run and its error."""
    train, query = parts(files, size(FILE)), parts(query_files, size(FILE), first=QUERIES)
    compile_lake(size)
    run = commands.score(train=train, query=query, **MAP, **CLUSTER)
    name = f"{files * size(FILE):,} rows, {query_files * size(FILE):,} queries"
    return name, run, commands.spot_error(train, **MAP)


@cache
def compile_lake(size: Size) -> None:
    commands.score(train=parts(3, size(FILE)), query=parts(1, size(FILE), first=QUERIES), **MAP)


def dense(size: Size) -> Iterator[Row]:
    features, _, queries, bandwidth = WORKLOADS["dense"]
    options = {"target": "y", "features": names(features), "bandwidth": bandwidth}
    train = parts(10, size(200_000), features)
    query = parts(1, size(queries), features, QUERIES)
    table, points = pd.read_parquet(train), pd.read_parquet(query)
    model = KernelRegressor(bandwidth=bandwidth)
    memory = harness.measure(lambda: model.fit(table[names(features)], table.y).predict(points))

    work = {}
    for workers in (1, 2):
        # A lone worker would otherwise take a thread for every core.
        cluster = CLUSTER | {"workers": workers, "cores": workers}
        tiny = {"train": parts(1, 2000, features), "query": parts(1, 200, features, QUERIES)}
        start = min(commands.score(**tiny, **options, **cluster).seconds for _ in range(2))
        run = commands.score(train=train, query=query, **options, **cluster)
        work[workers] = run.seconds - start
        comparison = f"{duration(work[workers])} past start-up"
        if workers == 2:
            overhead, speed = work[2] / memory.seconds, work[1] / work[2]
            comparison += f": {ratio(overhead)} the estimator's time"
            comparison += f", {ratio(speed)} as fast as one worker"
        name = f"dense, {len(table):,} rows, {workers} of 2 cores"
        yield row(name, run, commands.spot_error(train, **options), comparison)


def lake(size: Size) -> Iterator[Row]:
    name, run, error = lake_run(100, 1, size)
    features, rows, queries, bandwidth = WORKLOADS["map"]
    x, y = draw(size(rows), features, 0)
    peer = harness.measure_peer(
        peers.finufft, x, y, draw(size(queries), features, 0, 1)[0], bandwidth
    )
    speed = 10 * peer.seconds / run.seconds
    comparison = (
        f"{ratio(speed)} the speed per row of FINUFFT's {duration(peer.seconds)} on a tenth"
    )
    yield row(f"lake: {name}", run, error, comparison)


def pair(small: tuple[str, Run, str], large: tuple[str, Run, str]) -> Iterator[Row]:
    yield row(*small)
    yield row(*large, growth(small[1], large[1]))


def rows(size: Size) -> Iterator[Row]:
    return pair(lake_run(10, 1, size), lake_run(100, 1, size))


def queries(size: Size) -> Iterator[Row]:
    return pair(lake_run(1, 1, size), lake_run(1, 100, size))


def nightly(size: Size, cluster: dict[str, Any] = CLUSTER) -> Iterator[Row]:
    train, (old, new) = parts(303, size(FILE)), parts(2, size(FILE), first=QUERIES)
    folder, where = commands.FOLDER / "cache", "" if cluster else ", embedded"
    job, kept = MAP | cluster, {"cache": str(folder)}
    compile_lake(size)
    commands.score(train=train[:3], query=old, **MAP, **kept)  # compiles the cache's own code
    shutil.rmtree(folder)
    first = commands.score(train=train[:300], query=old, **job, **kept)
    stored, data = (
        sum(p.stat().st_size for p in folder.rglob("*")),
        sum(map(os.path.getsize, train)),
    )
    sizes = f"{megabytes(stored)} for {megabytes(data)} of data"
    yield row(f"first night: 300 files, filling the cache{where}", first, "", sizes)
    cold = commands.score(train=train, query=new, **job)
    yield row(f"second night: 303 files, from nothing{where}", cold, "")
    warm = commands.score(train=train, query=new, **job, **kept)
    speed, read = cold.seconds / warm.seconds, warm.record["train_files_read"]
    yield row(
        f"second night, with the cache{where}",
        warm,
        commands.spot_error(train, **MAP),
        f"{ratio(speed)} faster, {read} files read",
    )
    shutil.rmtree(folder)


def nightly_embedded(size: Size) -> Iterator[Row]:
    return nightly(size, {})


def billion(size: Size) -> Iterator[Row]:
    small, large = lake_run(100, 1, size), lake_run(1200, 1, size)
    for path in parts(1200, size(FILE))[100:]:
        os.remove(path)
    yield row(*large, growth(small[1], large[1]))


def start_up(size: Size) -> Iterator[Row]:
    options = MAP | {"bandwidth": WORKLOADS["small"].bandwidth}
    train, query = parts(1, 2000), parts(1, 200, first=QUERIES)
    env = {"DASKNW_CACHE_DIR": str(commands.FOLDER / "compiled")}
    first, *later = (commands.score(train=train, query=query, env=env, **options) for _ in range(4))
    error = commands.spot_error(train, **options)
    yield row("tiny, embedded, first ever", first, error)

    imports = [sys.executable, "-c", "import dask.dataframe, numba"]
    peer = harness.measure(lambda: subprocess.run(imports, check=True), least=3)
    warm = min(later, key=lambda run: run.seconds)
    share = warm.seconds / peer.seconds
    comparison = f"{ratio(share)} the {duration(peer.seconds)} of `{imports[-1]}`"
    yield row("tiny, embedded, warm", warm, error, comparison)


if __name__ == "__main__":
    cases = [start_up, dense, lake, rows, queries, nightly, nightly_embedded, billion]
    harness.main({case.__name__.replace("_", "-"): case for case in cases}, __doc__)
