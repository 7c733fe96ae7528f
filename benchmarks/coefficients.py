"""Geographically weighted regression, beside the plain fit and beside mgwr.

Each job fits three regressors at every row, in two coordinates.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import harness
import numpy as np
import pandas as pd
from harness import Row, Size, duration, megabytes, ratio
from naive import coefficients

import dasknw

PLACE, REGRESSORS = ["x", "y"], ["size", "age", "income"]
NEIGHBORS = {"kernel": "biweight", "neighbors": 200, "bandwidth": 1.0}
JOBS: dict[str, dict[str, Any]] = {
    "200 neighbours": NEIGHBORS,
    "200 neighbours, with errors": NEIGHBORS | {"interval": 0.95},
    "Gaussian": {"bandwidth": 0.02},
    "a tenth of the rows": NEIGHBORS | {"neighbors": 0.1},
}


def sales(rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(harness.SEED)
    (x, y), income = rng.random((2, rows)), rng.lognormal(0, 0.5, rows)
    size, age = rng.gamma(4, 25, rows), rng.uniform(0, 80, rows)
    price = 50 * y + (1 + x) * size - np.sin(3 * y) * age + 20 * x * y * income
    columns = {"x": x, "y": y, "size": size, "age": age, "income": income}
    return pd.DataFrame(columns | {"price": price + rng.normal(0, 5, rows)})


def fitted(table: pd.DataFrame, **options: Any) -> pd.DataFrame:
    model = dasknw.KernelRegressor(features=PLACE, **options)
    return model.fit(table.drop(columns="price"), table.price).predict_frame(table)


def by_mgwr(table: pd.DataFrame, **settings: Any) -> np.ndarray:
    from mgwr.gwr import GWR

    columns = (table[names].to_numpy() for names in (PLACE, ["price"], REGRESSORS))
    return GWR(*columns, bw=200, kernel="bisquare", fixed=False, **settings).fit().params


def peer(size: Size) -> Iterator[Row]:
    table = sales(size(10_000))
    by_mgwr(sales(300), n_jobs=-1)  # which starts its processes
    # Those may cost more than they save, so it gets the better of both ways.
    each = (harness.measure(partial(by_mgwr, table, n_jobs=n), least=1) for n in (1, -1))
    theirs = min(each, key=lambda timing: timing.seconds)
    for name in list(JOBS)[:2]:
        ours = harness.measure(partial(fitted, table, regressors=REGRESSORS, **JOBS[name]))
        found = ours.value[[f"coefficient_{each}" for each in ("intercept", *REGRESSORS)]]
        gap = abs(found - theirs.value).max() / abs(theirs.value).max(axis=0)
        yield {
            "Job": name,
            "Rows": f"{len(table):,}",
            "dasknw": duration(ours.seconds),
            "mgwr": duration(theirs.seconds),
            "Ratio": ratio(theirs.seconds / ours.seconds),
            "Difference": f"{gap.max():.0e}",
        }


def large(rows: int, names: list[str], size: Size) -> Iterator[Row]:
    table = sales(size(rows))
    for name in names:
        options = JOBS[name]
        plain = harness.measure(partial(fitted, table, **options), budget=0)
        ours = harness.measure(partial(fitted, table, regressors=REGRESSORS, **options), budget=0)
        job = options | {"target": "price", "features": PLACE, "regressors": REGRESSORS}
        exact = coefficients.score(table, table[: harness.SPOTS], **job).prediction
        yield {
            "Job": name,
            "Rows": f"{len(table):,}",
            "With regressors": duration(ours.seconds),
            "Plain": duration(plain.seconds),
            "Memory": megabytes(ours.memory),
            "Error": harness.error(ours.value.prediction, exact, table.price.std()),
        }


if __name__ == "__main__":
    *narrow, wide = JOBS
    cases = {"million": partial(large, 1_000_000, narrow), "span": partial(large, 200_000, [wide])}
    harness.main({"mgwr": peer} | cases, __doc__)
