"""How often 95% bands cover the true curve in simulation, and what `interval` costs.

Each simulation tunes its bandwidths on 8 samples, and applies each choice to 50 more.
"""

import itertools
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import harness
import numpy as np
import pandas as pd
import peers
from harness import Row, Size, duration, ratio, score_estimator
from workloads import frame, names

import dasknw

TUNINGS, SAMPLES, NOISE = 8, 50, 0.3
Curve = Callable[[pd.DataFrame], Any]


def slopes(t: pd.DataFrame) -> Any:
    return 2 * t.x0 + np.sin(5 * t.filter(like="x").iloc[:, -1])


def peak(t: pd.DataFrame) -> Any:
    x = t.filter(like="x")
    return t.x0 + 1.5 * np.exp(-((x - 0.5) ** 2).sum(axis=1) / 2 / (0.03 * x.shape[1]) ** 2)


def cusp(t: pd.DataFrame) -> Any:
    return 2 * np.exp(-10 * abs(t.x0 - 0.5))


def shops(t: pd.DataFrame) -> Any:
    return np.sin(5 * t.x0) + 0.05 * t.shop


def waves(t: pd.DataFrame) -> Any:
    return np.sin(3 * t.filter(like="x")).sum(axis=1)


SHAPES = {
    slopes: "Sloped edges",
    peak: "A sharp peak",
    cusp: "A cusp",
    shops: "A wave",
    waves: "Waves",
}
# The curve, its features and the options.
SIMULATIONS: list[tuple[Curve, int, dict[str, Any]]] = [
    *itertools.product((slopes, peak), (1, 2), ({}, {"degree": 1})),
    (cusp, 1, {}),
    (peak, 2, {"kernel": "epanechnikov"}),
    (peak, 1, {"kernel": "tricube", "neighbors": "auto", "degree": 1}),
    (peak, 1, {"degree": 2}),
    (slopes, 2, {"degree": 2}),
    (slopes, 1, {"past_only": "x0"}),
    (shops, 1, {"categorical": ["shop"]}),
    (waves, 4, {}),
    (waves, 4, {"degree": 1}),
]
PLACES = {1: np.linspace(0, 1, 21), 2: np.linspace(0, 1, 9), 4: [0.1, 0.5, 0.9]}


def coverage(size: Size) -> Iterator[Row]:
    return (simulated(*each, size) for each in SIMULATIONS)


def simulated(curve: Curve, features: int, options: dict[str, Any], size: Size) -> Row:
    rng, rows, samples = np.random.default_rng(0), 1000 * min(features, 2), min(size(1000), SAMPLES)
    columns = names(features) + options.get("categorical", [])
    places = pd.DataFrame(itertools.product(PLACES[features], repeat=features))
    places = places.set_axis(names(features), axis=1).assign(shop=places.index % 5)
    query = places[int("past_only" in options) :].merge(
        pd.Series(range(samples), name="n"), "cross"
    )
    found = []
    for _ in range(TUNINGS):
        train = pd.DataFrame(rng.random((rows * samples, features)), columns=names(features))
        train = train.assign(shop=rng.integers(5, size=len(train)), n=train.index // rows)
        y = curve(train) + NOISE * rng.normal(size=len(train))
        tuned = dasknw.KernelRegressor(**options).fit(train[columns][:rows], y[:rows])
        chosen = options | {"bandwidth": tuned.bandwidth_, "neighbors": tuned.neighbors_}
        model = dasknw.KernelRegressor(by=["n"], features=columns, **chosen)
        model.fit(train[[*columns, "n"]], y)
        found.append(model.predict_frame(query[[*columns, "n"]], interval=0.95))
    result, truth = pd.concat(found), np.tile(curve(query), TUNINGS)
    margin = 1.96 * result.std_error
    covered, plain = (
        hits.groupby(result.index // samples).mean()
        for hits in (
            (result.lower <= truth) & (truth <= result.upper),
            abs(result.prediction - truth) <= margin,
        )
    )
    width = ((result.upper - result.lower) / (2 * margin)).median()
    others = (value if name == "kernel" else name for name, value in options.items())
    return {
        "True curve": SHAPES[curve],
        "Features": str(features),
        "Degree": str(options.get("degree", 0)),
        "Options": ", ".join(f"`{each}`" for each in others if each != "degree"),
        "Band, worst point": f"{covered.min():.0%}",
        "Band, mean": f"{covered.mean():.0%}",
        "Plain range, worst point": f"{plain.min():.0%}",
        "Band's width over plain": ratio(width),
    }


TIMED: dict[str, tuple[int, int, int, dict[str, Any]]] = {  # features, rows, queries and options
    "curve": (1, 2_000_000, 200_000, {"bandwidth": 0.002}),
    "curve-degree-1": (1, 2_000_000, 200_000, {"bandwidth": 0.002, "degree": 1}),
    "map": (2, 2_000_000, 200_000, {"bandwidth": 0.01}),
    "map-degree-1": (2, 2_000_000, 200_000, {"bandwidth": 0.01, "degree": 1}),
    "dense-grid": (2, 200_000, 1_000_000, {"bandwidth": 0.03}),
    "line-tricube": (1, 500_000, 500_000, {"bandwidth": 0.01, "kernel": "tricube", "degree": 1}),
    "line-epanechnikov": (1, 500_000, 500_000, {"bandwidth": 0.01, "kernel": "epanechnikov"}),
    "map-epanechnikov": (2, 500_000, 50_000, {"bandwidth": 0.05, "kernel": "epanechnikov"}),
    "map-exponential": (2, 100_000, 20_000, {"bandwidth": 0.02, "kernel": "exponential"}),
    "map-neighbors": (2, 200_000, 100_000, {"bandwidth": 1, "kernel": "tricube", "neighbors": 100}),
    "clustered": (2, 200_000, 20_000, {"bandwidth": 0.01, "clustered_by": "customer"}),
    "pair-by-pair": (2, 50_000, 5_000, {"bandwidth": 0.05, "route": "direct"}),
}


def by_hand(x: Any, y: Any, queries: Any, bandwidth: float) -> None:
    """Three of the smooths that a sandwich error needs at degree 0. It leaves out the bias."""
    for target, width in ((y, 1), (y, 0.5**0.5), (y * y, 0.5**0.5)):
        peers.finufft(x, target, queries, bandwidth * width)


def cost(case: str, size: Size) -> Iterator[Row]:
    features, rows, queries, options = TIMED[case]
    train, query = frame(size(rows), features), frame(size(queries), features, part=1)
    train["customer"] = train.index % 1000
    job = partial(score_estimator, train, query, target="y", features=names(features), **options)
    plain, banded = (harness.measure(partial(job, interval=at), 0.5) for at in (None, 0.95))
    peer = ""
    if list(options) == ["bandwidth"]:
        x, asked = (table[names(features)].to_numpy() for table in (train, query))
        timing = harness.measure_peer(by_hand, x, train.y.to_numpy(), asked, options["bandwidth"])
        peer = duration(timing.seconds)
    yield {
        "Job": case,
        "Plain": duration(plain.seconds),
        "With interval": duration(banded.seconds),
        "Over plain": ratio(banded.seconds / plain.seconds),
        "Errors alone, by FINUFFT": peer,
    }


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # tuning's notices would break up the tables
    harness.main({"coverage": coverage} | {case: partial(cost, case) for case in TIMED}, __doc__)
