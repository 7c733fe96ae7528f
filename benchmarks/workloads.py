"""The data that the benchmarks run on."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Array = NDArray[np.float64]


class Workload(NamedTuple):
    features: int
    rows: int
    queries: int
    bandwidth: float


WORKLOADS = {
    "small": Workload(2, 2_000, 200, 0.05),
    "curve": Workload(1, 10_000_000, 1_000_000, 0.002),
    "map": Workload(2, 10_000_000, 1_000_000, 0.005),
    "volume": Workload(3, 5_000_000, 200_000, 0.03),
    "narrow": Workload(4, 2_000_000, 100_000, 0.015),
    "dense": Workload(8, 200_000, 10_000, 0.3),
    "wide": Workload(64, 100_000, 10_000, 1.0),
}


def draw(rows: int, features: int, seed: int, part: int = 0) -> tuple[Array, Array]:
    """Return unsorted rows, 70% in twelve clusters and 30% uniform, and a noisy target.

    `seed` places the clusters; each `part` is an independent sample around them.
    """
    layout = np.random.default_rng(seed)
    centres = layout.uniform(0.15, 0.85, (12, features))
    spreads = layout.uniform(0.02, 0.10, (12, 1))
    rng = np.random.default_rng([seed, part + 1])
    cluster = rng.integers(12, size=rows)
    x = centres[cluster] + spreads[cluster] * rng.standard_normal((rows, features))
    background = rng.random(rows) < 0.3
    x[background] = rng.random((int(background.sum()), features))
    y = np.sin(9 * x[:, 0]) + np.cos(7 * x[:, -1]) + 0.5 * rng.standard_normal(rows)
    return x, y


def names(features: int) -> list[str]:
    return [f"x{axis}" for axis in range(features)]


def frame(rows: int, features: int, part: int = 0) -> pd.DataFrame:
    """Return `draw` as the columns x0, x1, ... and y."""
    x, y = draw(rows, features, 0, part)
    return pd.DataFrame(x, columns=names(features)).assign(y=y)


def mixed_frame(rows: int, part: int = 0) -> pd.DataFrame:
    """Return three features, with columns of every other kind and targets y0 to y7."""
    table, rng = frame(rows, 3, part), np.random.default_rng(part)
    return table.assign(
        when=pd.Timestamp("2024-01-01") + pd.to_timedelta((table.x0 * 365 * 86400).round(), "s"),
        hour=24 * table.x1 % 24,
        lat=45 + 10 * table.x0,
        lon=15 * table.x1,
        label=rng.integers(5, size=rows),
        level=rng.integers(10, size=rows),
        group=rng.integers(100, size=rows),
        customer=rng.integers(max(1, rows // 10), size=rows),
        w=rng.exponential(size=rows),
        **{f"y{index}": table.y + rng.normal(size=rows) for index in range(8)},
    )
