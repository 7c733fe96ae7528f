"""Whole commands on two workers of 1 GiB, at the usual size and ten times it in each direction."""

import shutil
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import commands
import harness
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from commands import CLUSTER, MAP, QUERIES, Run, parts
from harness import Row, Size, ratio
from workloads import frame

Job = Callable[[int, Size], tuple[Run, str]]  # gives the run and its error


def lake(train: list[str], query: list[str]) -> tuple[Run, str]:
    return commands.score(train=train, query=query, **MAP, **CLUSTER), commands.spot_error(
        train, **MAP
    )


def rows(count: int, size: Size) -> tuple[Run, str]:
    return lake(parts(10, count // 10), parts(1, size(1_000_000), first=QUERIES))


def queries(count: int, size: Size) -> tuple[Run, str]:
    return lake(parts(1, size(1_000_000)), parts(10, count // 10, first=QUERIES))


def tables(size: Size, **labels: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return training rows and queries, with text columns that have so many labels each."""
    rng = np.random.default_rng(0)
    train, query = frame(size(2_000_000), 2), frame(size(100_000), 2, part=1)
    for name, count in labels.items():
        train[name] = pd.Series(rng.integers(count, size=len(train))).astype(str)
        query[name] = rng.choice(train[name], len(query))
    return train, query


def run(
    train: pd.DataFrame, query: pd.DataFrame, files: int = 1, row_groups: int = 1, **options: Any
) -> tuple[Run, str]:
    folder, path = commands.FOLDER / "train", commands.FOLDER / "query.parquet"
    folder.mkdir()
    table, step = pa.Table.from_pandas(train), -(-len(train) // files)
    for start in range(0, len(train), step):
        part, name = table.slice(start, step), folder / f"{start}.parquet"
        pq.write_table(part, name, row_group_size=-(-step // row_groups))
    query.to_parquet(path)
    options = MAP | options
    outcome = commands.score(train=str(folder), query=str(path), **options, **CLUSTER)
    shutil.rmtree(folder)
    return outcome, harness.frame_error(commands.first_results(), train, query[:2], **options)


def files(count: int, size: Size) -> tuple[Run, str]:
    return run(*tables(size), files=count)


def row_groups(count: int, size: Size) -> tuple[Run, str]:
    return run(*tables(size), row_groups=count)


def groups(count: int, size: Size) -> tuple[Run, str]:
    return run(*tables(size, group=count), by=["group"], bandwidth=0.1)


def categories(count: int, size: Size) -> tuple[Run, str]:
    bandwidth = dict.fromkeys(MAP["features"], MAP["bandwidth"]) | {"label": 0.1}
    return run(*tables(size, label=count), features=list(bandwidth), bandwidth=bandwidth)


def pass_through_columns(count: int, size: Size) -> tuple[Run, str]:
    train, query = tables(size)
    extra = pd.DataFrame(np.random.default_rng(0).random((len(query), count)))
    return run(train, query.join(extra.add_prefix("extra")))


USUAL: dict[Job, int] = {
    rows: 10_000_000,
    queries: 1_000_000,
    files: 2_000,
    row_groups: 2_000,
    groups: 100_000,
    categories: 1_000,
    pass_through_columns: 60,
}


def stretch(job: Job, size: Size) -> Iterator[Row]:
    usual = size(USUAL[job])
    job(usual, lambda count: size(count) // 10)  # compiles
    base = 0.0
    for count in (usual, 10 * usual):
        outcome, error = job(count, size)
        base = base or outcome.seconds
        yield (
            {"Direction": job.__name__.replace("_", " "), "Count": f"{count:,}"}
            | outcome.columns()
            | {"Error": error, "Over the usual time": ratio(outcome.seconds / base)}
        )


if __name__ == "__main__":
    harness.main({job.__name__.replace("_", "-"): partial(stretch, job) for job in USUAL}, __doc__)
