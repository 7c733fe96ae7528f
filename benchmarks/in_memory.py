"""The named workloads in memory, fit and predict, beside a peer for each."""

from collections.abc import Iterator
from functools import cache, partial

import harness
import peers
from harness import Row, Size, duration, megabytes, ratio
from workloads import WORKLOADS, Array, draw

from dasknw import KernelRegressor

RACES = {  # workload, tol and peer
    "small": ("small", 1e-8, peers.statsmodels),
    "small-tiles": ("small", 1e-8, peers.numpy_tiles),
    "dense": ("dense", 1e-8, peers.numpy_tiles),
    "narrow": ("narrow", 1e-8, peers.keops_sparse),
    "curve": ("curve", 1e-8, peers.finufft),
    "map": ("map", 1e-8, peers.finufft),
    "volume": ("volume", 1e-8, peers.finufft),
    "wide": ("wide", 1e-8, peers.numpy_tiles),
    "curve-loose": ("curve", 1e-2, peers.histogram),
    "map-loose": ("map", 1e-2, peers.histogram),
    "volume-loose": ("volume", 1e-2, peers.histogram),
    "wide-loose": ("wide", 1e-4, peers.numpy_tiles),
}


@cache
def data(name: str, size: Size) -> tuple[Array, Array, Array, Array]:
    """Return x, y, the queries, and the formula's values for the first of them."""
    features, rows, count, bandwidth = WORKLOADS[name]
    x, y = draw(size(rows), features, 0)
    queries, _ = draw(size(count), features, 0, part=1)
    return x, y, queries, peers.formula(x, y, queries[: 2 * harness.SPOTS], bandwidth)


def race(case: str, size: Size) -> Iterator[Row]:
    name, tol, peer = RACES[case]
    x, y, queries, exact = data(name, size)
    bandwidth = WORKLOADS[name].bandwidth
    model = KernelRegressor(bandwidth=bandwidth, tol=tol)
    ours = harness.measure(lambda: model.fit(x, y).predict(queries))
    theirs = harness.measure_peer(peer, x, y, queries, bandwidth)
    speed = theirs.seconds / ours.seconds
    yield {
        "Workload": f"{name}: {len(x):,} rows, {len(queries):,} queries",
        "Features": str(x.shape[1]),
        "tol": f"{tol:.0e}",
        "Time": duration(ours.seconds),
        "Error": harness.error(ours.value, exact, y.std()),
        "Added memory": megabytes(ours.memory),
        "Peer": peer.__name__,
        "Its time": duration(theirs.seconds),
        "Its error": harness.error(theirs.value, exact, y.std()),
        "Faster by": ratio(speed),
    }


if __name__ == "__main__":
    harness.main({case: partial(race, case) for case in RACES}, __doc__)
