"""`dasknw validate`: the spikes that its z-scores flag, and its time beside that of scoring."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import field
import harness
import numpy as np
import pandas as pd
from harness import Row, Size, duration, ratio

import dasknw

LOESS = {"bandwidth": 1, "kernel": "tricube", "degree": 1}
SIMULATIONS: dict[str, tuple[int, dict[str, Any]]] = {  # features, options
    "One feature, tuned": (1, {}),
    "One feature, LOESS on 100 neighbours": (1, LOESS | {"neighbors": 100}),
    "Two features, tuned": (2, {}),
    "Two features, degree 1": (2, {"bandwidth": 0.03, "degree": 1}),
    "A time series, `forward`": (0, {"bandwidth": "2d", "validation": "forward"}),
}
TIMED: dict[str, tuple[int, int, dict[str, Any]]] = {  # rows, features, options
    "curve": (2_000_000, 1, {"bandwidth": 0.01}),
    "map": (2_000_000, 2, {"bandwidth": 0.01}),
    "map, degree 1": (1_000_000, 2, {"bandwidth": 0.01, "degree": 1}),
    "groups": (1_000_000, 2, {"bandwidth": 0.01, "validation": "group:id"}),
    "loess": (1_000_000, 1, LOESS | {"neighbors": 0.1}),
    "nearest": (500_000, 3, {"bandwidth": 1, "kernel": "uniform", "neighbors": 20}),
    "tail": (100_000, 2, {"bandwidth": 0.02, "kernel": "exponential"}),
}


def spiked(rows: int, features: int, share: float, seed: int) -> pd.DataFrame:
    """Normal noise of 0.1, with spikes of 30 deviations. Without features, a series in time."""
    random = np.random.default_rng([harness.SEED, seed])
    x, spike = random.random((max(features, 1), rows)), random.random(rows) < share
    noise = random.normal(size=rows) + 30 * spike * random.choice([-1, 1], rows)
    columns = {f"x{at}": values for at, values in enumerate(x)}
    if not features:
        columns = {"x0": pd.Timestamp("2024-01-01") + pd.to_timedelta(1000 * x[0], "D")}
    return pd.DataFrame(columns | {"y": np.sin(6 * x).prod(axis=0) + 0.1 * noise, "spike": spike})


def job_for(train: pd.DataFrame, folder: str) -> dict[str, Any]:
    train.to_parquet(path := Path(folder, "train.parquet"), row_group_size=250_000)
    places = {"train": path, "output": Path(folder, "output")}
    return places | {"target": "y", "features": list(train.filter(like="x"))}


def spikes(size: Size) -> Iterator[Row]:
    for seed, (name, (features, options)) in enumerate(SIMULATIONS.items()):
        for share in (0.01, 0.05):
            flagged = {}
            with tempfile.TemporaryDirectory() as folder:
                job = job_for(spiked(size(20_000), features, share, seed), folder) | options
                for robust in (0, 3):
                    dasknw.validate(**job, robust=robust)
                    rows = dasknw.read(job["output"])
                    flagged[robust] = (rows.z_score.abs() > 4).groupby(rows.spike).mean()
            clean, found = flagged[3]
            yield {
                "Job": name,
                "Spikes": f"{share:.0%}",
                "Found without `robust`": f"{flagged[0][True]:.1%}",
                "Found with `robust = 3`": f"{found:.1%}",
                "Clean rows flagged, with `robust = 3`": f"{clean:.3%}",
            }


def timed(name: str, size: Size) -> Iterator[Row]:
    rows, features, options = TIMED[name]
    with tempfile.TemporaryDirectory() as folder:
        train = field.points(size(rows), features, harness.SEED, 0)
        job = job_for(train.assign(id=train.index // 50), folder) | options
        scoring, written, measured = (
            harness.measure(work, budget=0).seconds
            for work in (
                partial(dasknw.score, **job, query=job["train"]),
                partial(dasknw.validate, **job),
                partial(dasknw.validate, **job | {"output": None}),
            )
        )
    yield {
        "Job": f"{name}: {size(rows):,} rows",
        "Scoring as many queries": duration(scoring),
        "validate": duration(written),
        "Over scoring": ratio(written / scoring),
        "Without output": duration(measured),
    }


if __name__ == "__main__":
    cases = {name.replace(", degree ", "-"): partial(timed, name) for name in TIMED}
    harness.main({"spikes": spikes} | cases, __doc__)
