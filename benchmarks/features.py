"""What each statistical option costs beside the plain Gaussian, and beside other packages.

The first table gives each cost twice: on the route that the planner chooses, and pair by pair,
which shows the option's own cost.
"""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import harness
import pandas as pd
import peers
from harness import Row, Size, Timing, duration, megabytes, ratio, score_estimator
from workloads import mixed_frame, names

PLAIN = {"target": "y", "features": names(3), "bandwidth": 0.1}
MIXED = {
    "features": ["x0", "x1", "label", "level"],
    "bandwidth": {"x0": 0.1, "x1": 0.1, "label": 0.25, "level": 0.5},
    "categorical": ["label"],
    "ordinal": ["level"],
}


def stretched(p: Any, q: Any) -> float:
    return ((p[0] - q[0]) ** 2 + 2 * (p[1] - q[1]) ** 2 + 3 * (p[2] - q[2]) ** 2) ** 0.5


def cauchy(u: float) -> float:
    return 1 / (1 + u * u)


COSTS: dict[str, dict[str, Any]] = {
    "plain": {},
    "degree-1": {"degree": 1},
    "degree-2": {"degree": 2},
    "interval": {"interval": 0.95},
    "gradient": {"gradient": True},
    "weights": {"weight": "w"},
    "eight-targets": {"target": [f"y{index}" for index in range(8)]},
    "mixed-types": MIXED,
    "custom-metric": {"metric": stretched},
    "custom-kernel": {"kernel": cauchy},
}
RACES = {  # options, the peer, its bandwidth, and the most queries that it gets
    "local-linear": ({"degree": 1}, partial(peers.statsmodels, degree=1), 0.1, 100),
    "mixed-type": (MIXED, partial(peers.statsmodels, kinds="ccuo"), [0.1, 0.1, 0.5, 0.5], 100),
    **{
        f"{k}-nn": (
            {"kernel": "uniform", "neighbors": k},
            partial(peers.sklearn_nearest, neighbors=k),
            1.0,
            None,
        )
        for k in (1, 50)
    },
}


@cache
def tables(size: Size) -> tuple[pd.DataFrame, pd.DataFrame]:
    return mixed_frame(size(100_000)), mixed_frame(size(10_000), part=1)


@cache
def timing(case: str, route: str, size: Size) -> Timing:
    options = PLAIN | (COSTS[case] if case in COSTS else RACES[case][0])
    return harness.measure(lambda: score_estimator(*tables(size), route=route, **options), 0.5)


def cost(case: str, size: Size) -> Iterator[Row]:
    options = COSTS[case]
    chosen, direct = timing(case, "auto", size), timing(case, "direct", size)
    slowdown = direct.seconds / timing("plain", "direct", size).seconds
    yield {
        "Option": case,
        "Time": duration(chosen.seconds),
        "Over plain": ratio(chosen.seconds / timing("plain", "auto", size).seconds),
        "Error": harness.frame_error(chosen.value, *tables(size), **PLAIN | options),
        "Added memory": megabytes(chosen.memory),
        "Pair by pair": duration(direct.seconds),
        "Over plain pairs": ratio(slowdown),
    }


def race(case: str, size: Size) -> Iterator[Row]:
    options, peer, bandwidth, most = RACES[case]
    train, query = tables(size)
    x, queries = (table[(PLAIN | options)["features"]].to_numpy(float) for table in (train, query))
    ours = timing(case, "auto", size)
    theirs = harness.measure_peer(peer, x, train.y.to_numpy(), queries, bandwidth, most)
    speed = theirs.seconds / ours.seconds
    yield {
        "Fit": case,
        "Time": duration(ours.seconds),
        "Error": harness.frame_error(ours.value, train, query, **PLAIN | options),
        "Added memory": megabytes(ours.memory),
        "Peer": harness.peer_name(peer.func.__name__, len(query), most),
        "Its time": duration(theirs.seconds),
        "Faster by": ratio(speed),
    }


if __name__ == "__main__":
    cases = {case: partial(cost, case) for case in COSTS}
    harness.main(cases | {case: partial(race, case) for case in RACES}, __doc__)
