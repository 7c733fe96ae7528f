"""Small changes to a job that should not change its cost much: 500,000 rows, 50,000 queries."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import harness
import numpy as np
from harness import Row, Size, duration, megabytes, ratio
from workloads import Array, draw

from dasknw import KernelRegressor

BANDWIDTHS = 0.01, 0.02, 0.05
Points = Callable[[Array], Array]


def same(x: Array) -> Array:
    return x


def fahrenheit(x: Array) -> Array:
    return np.column_stack([x[:, 0], 32 + 1.8 * x[:, 0]])


def levels(x: Array) -> Array:
    return np.column_stack([x[:, 0], np.floor(10 * x[:, 1])])


# How rows and queries change, the options at a bandwidth, and the degree to compare with.
CLIFFS: dict[str, tuple[Points, Points, Callable[[float], dict[str, Any]], int]] = {
    "redundant": (fahrenheit, fahrenheit, lambda h: {"bandwidth": [h, 1.8 * h]}, 1),
    "integer": (levels, levels, lambda h: {"bandwidth": [h, 0.1]}, 1),
    "past-the-edge": (same, lambda x: 1.4 * x - 0.2, lambda _: {}, 1),
    "all-past-the-edge": (same, lambda x: x * [0.1, 1] + [1, 0], lambda _: {}, 1),
    "degree-2": (same, same, lambda _: {"degree": 2}, 1),
    "period": (same, same, lambda _: {"periodic": {"x0": 1.0}}, 0),
    "manhattan": (same, same, lambda _: {"metric": "manhattan"}, 0),
}


@cache
def data(size: Size) -> tuple[Array, Array, Array]:
    return *draw(size(500_000), 2, harness.SEED), draw(size(50_000), 2, harness.SEED, part=1)[0]


def predict(x: Array, y: Array, queries: Array, **options: Any) -> Array:
    return KernelRegressor(**options).fit(x, y).predict(queries)


def compare(case: str, size: Size) -> Iterator[Row]:
    (rows, asked, options_at, degree), (x, y, queries) = CLIFFS[case], data(size)
    for bandwidth in BANDWIDTHS:
        usual = {"bandwidth": bandwidth, "degree": degree}
        job = partial(predict, rows(x), y, **usual | options_at(bandwidth))
        ordinary = harness.measure(partial(predict, x, y, queries, **usual), 0.2)
        changed = harness.measure(partial(job, asked(queries)), 0.2)
        exact = job(asked(queries)[: 8 * harness.SPOTS], route="direct", tol=0)
        yield {
            "Case": case,
            "Bandwidth": f"{bandwidth:g}",
            "Time": duration(changed.seconds),
            "Error": harness.error(changed.value, exact, y.std()),
            "Added memory": megabytes(changed.memory),
            "Ordinary job": f"degree {degree}, {duration(ordinary.seconds)}",
            "Over that": ratio(changed.seconds / ordinary.seconds),
        }


if __name__ == "__main__":
    harness.main({case: partial(compare, case) for case in CLIFFS}, __doc__)
