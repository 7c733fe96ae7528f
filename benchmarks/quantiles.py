"""Quantiles: how often new outcomes pass them, and their time beside the plain fit and a peer."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from harness import SEED, Row, Size, duration, main, measure, naive, ratio
from scipy.spatial import cKDTree

from dasknw import KernelRegressor

LEVELS = [0.05, 0.5, 0.95]
CHECKED = 4  # queries on which the level is measured
UNIFORM = {"bandwidth": 1, "kernel": "uniform"}


def sample(rows: int, features: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A wave, plus gamma noise that grows fivefold along the first feature."""
    random = np.random.default_rng([SEED, seed])
    x = random.random((rows, features))
    return x, np.sin(4 * x).sum(axis=1) + random.gamma(2, 0.1 + 0.4 * x[:, 0])


def predicted(x: np.ndarray, y: np.ndarray, queries: np.ndarray, **options: Any) -> pd.DataFrame:
    return KernelRegressor(**options).fit(x, y).predict_frame(queries)


def tails(size: Size) -> Iterator[Row]:
    """Windows are tuned. The noise is least in the first third of the rows."""
    for rows, features, options in (
        (20_000, 1, {}),
        (20_000, 1, {"degree": 1}),
        (20_000, 2, {}),
        (20_000, 2, {"degree": 1}),
        (200_000, 2, {"degree": 1}),
        (20_000, 2, UNIFORM | {"neighbors": "auto"}),
        (20_000, 2, UNIFORM | {"neighbors": 200}),
        (20_000, 2, UNIFORM | {"neighbors": 200, "degree": 1}),
    ):
        new, outcomes = sample(size(50_000), features, 1)
        found = predicted(*sample(size(rows), features, 0), new, quantiles=LEVELS, **options)
        passed = pd.DataFrame(
            {
                "Below `quantile_0.05`": outcomes < found["quantile_0.05"],
                "Above `quantile_0.95`": outcomes > found["quantile_0.95"],
            }
        )
        thirds = passed.groupby((3 * new[:, 0]).astype(int)).mean()
        k = options.get("neighbors")
        window = {None: "Tuned bandwidth", "auto": "Tuned `neighbors`"}.get(k, f"{k} `neighbors`")
        row = {"Rows": f"{size(rows):,}", "Features": str(features), "Window": window}
        row["Degree"] = str(options.get("degree", 0))
        for name, share in passed.mean().items():
            row[name] = f"{share:.1%} ({thirds[name].min():.1%} to {thirds[name].max():.1%})"
        yield row


def tree_and_sort(x: np.ndarray, y: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    nearest = cKDTree(x, balanced_tree=False).query(queries, k, workers=-1)[1]
    return np.sort(y[nearest], axis=1)[:, np.ceil(np.multiply(LEVELS, k) - 1e-9).astype(int) - 1]


def neighbors(size: Size) -> Iterator[Row]:
    for rows, count, features, k in (
        (20_000, 20_000, 1, 50),
        (1_000_000, 100_000, 3, 20),
        (1_000_000, 100_000, 2, 200),
        (200_000, 10_000, 2, 2000),
        (200_000, 200_000, 2, 10),
        (50_000, 5_000, 8, 30),
        (5_000, 2_000, 2, 30),
    ):
        data = *sample(size(rows), features, 0), sample(size(count), features, 1)[0]
        plain = measure(partial(predicted, *data, neighbors=k, **UNIFORM), 0.2)
        ours = measure(partial(predicted, *data, neighbors=k, quantiles=LEVELS, **UNIFORM), 0.2)
        peer = measure(partial(tree_and_sort, *data, k), 0.2)
        yield {
            "Rows, queries, features, k": f"{size(rows):,}, {size(count):,}, {features}, {k}",
            "Plain fit": duration(plain.seconds),
            "With quantiles": duration(ours.seconds),
            "SciPy's tree and a sort": duration(peer.seconds),
            "Equal": f"{(ours.value.filter(like='quantile_') == peer.value).mean(axis=None):.0%}",
            "Speed": ratio(peer.seconds / ours.seconds),
        }


def wide(size: Size) -> Iterator[Row]:
    """Each job at two sizes. The last column checks levels 0.002 to either side."""
    for features, count, options in (
        (1, 1_000_000, {"bandwidth": 0.02}),
        (2, 100_000, {"bandwidth": 0.05}),
        (1, 20_000, {"bandwidth": 1, "kernel": "tricube", "neighbors": 0.3, "degree": 1}),
    ):
        for scale in 10, 1:
            rows, asked = size(2_000_000 // scale), size(count // scale)
            (x, y), queries = sample(rows, features, 0), sample(asked, features, 1)[0]
            plain = measure(partial(predicted, x, y, queries, **options), 0)
            ours = measure(
                partial(predicted, x, y, queries, quantiles=LEVELS, **options), 0, 1 + (scale > 1)
            )
            train, query = (pd.DataFrame(each).add_prefix("x") for each in (x, queries[:CHECKED]))
            moved = [level + move for level in LEVELS for move in (-0.002, 0.002)]
            names = {"target": "y", "features": list(train), "quantiles": moved}
            exact = naive.score(train.assign(y=y), query, **names, **options)
            ends = exact.filter(like="quantile_").to_numpy()
            found = ours.value.filter(like="quantile_").to_numpy()[:CHECKED]
            within = (ends[:, ::2] <= found) & (found <= ends[:, 1::2])
            yield {
                "Rows, queries, features": f"{rows:,}, {asked:,}, {features}",
                "Options": str(options),
                "Plain fit": duration(plain.seconds),
                "With quantiles": duration(ours.seconds),
                "Within 0.002 in level": f"{within.sum()} of {within.size}",
            }


if __name__ == "__main__":
    main({"tails": tails, "neighbors": neighbors, "wide": wide}, __doc__)
