"""A search for slow corners: every option, awkward data and each interface, small and large.

Each case stands beside the best peer that can do it, or else beside the plain Gaussian.
"First run adds" is the compile time if DASKNW_CACHE_DIR names an empty folder.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.resources import files
from typing import Any

import commands
import dask.dataframe as dd
import harness
import numpy as np
import pandas as pd
import peers
from features import MIXED, cauchy, stretched
from harness import Row, Size, Timing, duration, megabytes, ratio, score_estimator
from workloads import mixed_frame, names

from dasknw import KernelRegressor

Tables = tuple[pd.DataFrame, pd.DataFrame]
Peer = tuple[Callable[..., Any], int | None]  # with the most queries that it is timed on

SMALL, LARGE = (2_000, 200), (300_000, 30_000)
PLAIN = {"target": "y", "features": names(2), "bandwidth": 0.02}
TILES: Peer = (peers.numpy_tiles, 512)
BINS: Peer = (peers.kdepy, None)


def widths(**bandwidth: Any) -> dict[str, Any]:
    return {"features": list(bandwidth), "bandwidth": bandwidth}


OPTIONS: dict[str, tuple[dict[str, Any], Peer | None]] = {
    "plain": ({}, BINS),
    "exponential": ({"kernel": "exponential"}, None),
    **{
        kernel: ({"kernel": kernel}, (partial(peers.sklearn_radius, kernel=function), 3000))
        for kernel, (function, _) in harness.naive.COMPACT.items()
    },
    "custom-kernel": ({"kernel": cauchy}, None),
    "manhattan": ({"metric": "manhattan"}, None),
    "chebyshev": ({"metric": "chebyshev"}, None),
    "minkowski": ({"metric": "minkowski", "p": 3}, None),
    "cosine": ({"metric": "cosine", "features": names(3), "bandwidth": 1e-3}, None),
    "mahalanobis": ({"metric": "mahalanobis", "bandwidth": 0.1}, None),
    "custom-metric": ({"metric": stretched, "features": names(3)}, None),
    "degree-1": ({"degree": 1}, (partial(peers.statsmodels, degree=1), 20)),
    "degree-2": ({"degree": 2}, None),
    "gradient": ({"gradient": True}, None),
    "interval": ({"interval": 0.95}, None),
    "everything": ({"degree": 1, "gradient": True, "interval": 0.95, "weight": "w"}, None),
    "time": (widths(when="7d", x1=0.02), None),
    "periodic": (widths(x0=0.02, hour=0.5) | {"periodic": {"hour": 24}}, None),
    "geo": (
        {"features": ["lat", "lon"], "geo": ["lat", "lon"], "bandwidth": {"geo": "22km"}},
        None,
    ),
    "categorical": (widths(x0=0.02, x1=0.02, label=0.2) | {"categorical": ["label"]}, None),
    "ordinal": (widths(x0=0.02, x1=0.02, level=0.5) | {"ordinal": ["level"]}, None),
    "mixed": (MIXED, None),
    "nearest": (
        {"kernel": "uniform", "neighbors": 20},
        (partial(peers.sklearn_nearest, neighbors=20), None),
    ),
    "adaptive": ({"neighbors": 100}, None),
    "loess": ({"kernel": "tricube", "neighbors": 500, "degree": 1}, None),
    "by": ({"by": ["group"]}, None),
    "by-small-groups": ({"by": ["customer"]}, None),
    "past-only": (widths(when="7d", x1=0.02) | {"past_only": "when"}, None),
    "very-wide": ({"bandwidth": 10.0}, (partial(peers.kdepy, nodes_per_bandwidth=100), None)),
    "very-narrow": ({"bandwidth": 1e-5}, TILES),
    "tuning": ({"bandwidth": "auto"}, None),
}


@cache
def tables(rows: int, queries: int) -> Tables:
    return mixed_frame(rows), mixed_frame(queries, part=1)


@cache
def flights() -> pd.DataFrame:
    """Delay by day of the year and hour of the day, both scaled to [0, 1]."""
    table = pd.read_parquet(files("dasknw.demo") / "flights.parquet").dropna()
    when = table.departure.dt
    hour = when.hour + when.minute / 60
    table = pd.DataFrame({"x0": when.day_of_year / 365, "x1": hour / 24, "y": table.delay})
    return table.sample(frac=1, random_state=0, ignore_index=True)


DATA: dict[str, tuple[Callable[[pd.DataFrame], pd.DataFrame], Peer]] = {
    "flights": (lambda table: flights()[: len(table)], BINS),
    "skewed": (lambda table: table.assign(x0=np.exp(12 * table.x0 - 6), y=np.exp(table.y)), TILES),
    "sorted": (lambda table: table.sort_values("x0", ignore_index=True), BINS),
    "tied": (lambda table: table.round({"x0": 2, "x1": 1}), BINS),
}


def estimator(train: pd.DataFrame, query: pd.DataFrame, options: dict[str, Any]) -> Timing:
    return harness.measure(lambda: score_estimator(train, query, **options), budget=0.1)


def collections(train: pd.DataFrame, query: pd.DataFrame, options: dict[str, Any]) -> Timing:
    features, model = options["features"], KernelRegressor(bandwidth=options["bandwidth"])
    rows, queries = dd.from_pandas(train[[*features, "y"]], 8), dd.from_pandas(query[features], 4)
    return harness.measure(
        lambda: model.fit(rows[features], rows.y).predict_frame(queries).compute(), budget=0.1
    )


def command(train: pd.DataFrame, query: pd.DataFrame, options: dict[str, Any], **where) -> Timing:
    paths = {name: str(commands.FOLDER / f"{name}.parquet") for name in ("train", "query")}
    train.to_parquet(paths["train"])
    query[options["features"]].to_parquet(paths["query"])
    first, warm = (commands.score(**paths, **options, **where) for _ in range(2))
    memory = warm.client + sum(warm.workers)
    return Timing(warm.seconds, first.seconds, memory, commands.first_results())


INTERFACES = {
    "dask": collections,
    "command": command,
    "cluster": partial(command, **commands.CLUSTER),
}


@cache
def plain(rows: int, queries: int) -> Timing:
    return estimator(*tables(rows, queries), PLAIN)


def compare(
    case: str,
    size: Size,
    *,
    options: dict[str, Any] = PLAIN,
    peer: Peer | None = None,
    reshape: Callable[[pd.DataFrame], pd.DataFrame] = pd.DataFrame,
    interface: Callable[..., Timing] = estimator,
) -> Iterator[Row]:
    small = interface(*map(reshape, tables(*SMALL)), options)
    counts = tuple(map(size, LARGE))
    train, query = map(reshape, tables(*counts))
    large = interface(train, query, options)
    if peer:
        function, most = peer
        x, queries = train[options["features"]].to_numpy(), query[options["features"]].to_numpy()
        y, bandwidth = train.y.to_numpy(), options["bandwidth"]
        other = harness.measure_peer(function, x, y, queries, bandwidth, most)
        name = harness.peer_name(getattr(function, "func", function).__name__, len(query), most)
        comparison = f"{ratio(other.seconds / large.seconds)} as fast"
    else:
        name, other = "plain", plain(*counts)
        comparison = f"{ratio(large.seconds / other.seconds)} the time"
    tuned = options["bandwidth"] == "auto"
    yield {
        "Case": case,
        "First run adds": duration(sum(max(0, t.first - t.seconds) for t in (small, large))),
        "Small": duration(small.seconds),
        "Large": duration(large.seconds),
        "Error": "" if tuned else harness.frame_error(large.value, train, query[:4], **options),
        "Added memory": megabytes(large.memory),
        "Beside": name,
        "Its time": duration(other.seconds),
        "Ratio": comparison,
    }


if __name__ == "__main__":
    settings = {
        **{case: {"options": PLAIN | extra, "peer": p} for case, (extra, p) in OPTIONS.items()},
        **{case: {"reshape": reshape, "peer": p} for case, (reshape, p) in DATA.items()},
        **{case: {"interface": interface} for case, interface in INTERFACES.items()},
    }
    harness.main({case: partial(compare, case, **more) for case, more in settings.items()}, __doc__)
