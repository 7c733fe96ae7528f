"""One more call to a fitted estimator, beside scikit-learn's k-NN on the same rows."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import field
import harness
import numpy as np
from harness import Row, Size, duration, ratio
from sklearn.neighbors import KNeighborsRegressor
from workloads import WORKLOADS, draw

from dasknw import KernelRegressor

CALLS = 21  # for each figure, each with queries of its own
BATCH = 1_000


def data(name: str, size: Size) -> tuple[Any, Any, Any, dict[str, Any]]:
    """Return the rows, their targets, the queries and the options."""
    if name in WORKLOADS:
        features, rows, _, bandwidth = WORKLOADS[name]
        queries, _ = draw(CALLS * BATCH, features, harness.SEED, part=1)
        return *draw(size(rows), features, harness.SEED), queries, {"bandwidth": bandwidth}
    train, query, options = field.JOBS[name](size(10**7) / 10**7, harness.SEED)
    queries = query.sample(CALLS * BATCH, replace=len(query) < CALLS * BATCH, random_state=0)
    return train[options["features"]], train.y, queries[options["features"]], options


def median_call(predict: Callable[[Any], Any], queries: Any, count: int) -> float:
    times = []
    for start in range(0, CALLS * count, count):
        asked, began = queries[start : start + count], time.perf_counter()
        predict(asked)
        times.append(time.perf_counter() - began)
    return float(np.median(times))


def serve(name: str, size: Size) -> Iterator[Row]:
    x, y, queries, options = data(name, size)
    model = KernelRegressor(**options)
    median_call(model.fit(x, y).predict, queries, 1)  # compiles
    model.fit(x, y)
    first, second = (harness.measure(lambda: model.predict(queries[:1]), least=1) for _ in range(2))
    one, batch = (median_call(model.predict, queries, count) for count in (1, BATCH))
    peer = median_call(KNeighborsRegressor(20).fit(x, y).predict, queries, 1)
    spots = queries[: 2 * harness.SPOTS]
    exact = KernelRegressor(**options, route="direct", tol=0).fit(x, y).predict(spots)
    yield {
        "Job": f"{name}: {len(x):,} rows",
        "First call": duration(first.seconds),
        "Second, which builds": duration(second.seconds),
        "Added memory": harness.megabytes(second.memory),
        "Error": harness.error(model.predict(spots), exact, y.std()),
        "One query": duration(one),
        "k-NN's time": duration(peer),
        "Over that": ratio(one / peer),
        f"{BATCH:,} queries": duration(batch),
    }


if __name__ == "__main__":
    harness.main(
        {name: partial(serve, name) for name in ("map", "narrow", "nearest", "city")}, __doc__
    )
