"""KernelClassifier, beside the plain fit of one number and beside scikit-learn's classifiers.

Each time covers `fit` and `predict_proba`. scikit-learn searches a k-d tree or, in many features,
all pairs.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import harness
import numpy as np
from harness import Row, Size, duration, ratio
from sklearn.neighbors import KNeighborsClassifier

import dasknw

NEAREST = {"bandwidth": 1.0, "kernel": "uniform", "neighbors": 20}
JOBS: dict[str, tuple[int, int, int, int, dict[str, Any]]] = {  # rows, queries, features, classes
    "20-NN": (1_000_000, 200_000, 3, 5, NEAREST),
    "20-NN, many classes": (200_000, 50_000, 3, 100, NEAREST),
    "20-NN, many features": (100_000, 10_000, 32, 10, NEAREST),
    "Gaussian": (1_000_000, 200_000, 2, 5, {"bandwidth": 0.02}),
}


def probabilities(model: Any, x: np.ndarray, y: np.ndarray, queries: np.ndarray) -> np.ndarray:
    return model.fit(x, y).predict_proba(queries)


def plain(x: np.ndarray, y: np.ndarray, queries: np.ndarray, **options: Any) -> np.ndarray:
    return dasknw.KernelRegressor(**options).fit(x, y).predict(queries)


def race(name: str, size: Size) -> Iterator[Row]:
    rows, count, features, classes, options = JOBS[name]
    rng = np.random.default_rng(harness.SEED)
    x, queries = rng.random((size(rows), features)), rng.random((size(count), features))
    amount = np.sin(3 * x[:, 0]) + x[:, 1] + rng.normal(0, 0.2, len(x))
    y = amount.argsort().argsort() * classes // len(x)
    ours = harness.measure(
        partial(probabilities, dasknw.KernelClassifier(**options), x, y, queries)
    )
    one = harness.measure(partial(plain, x, amount, queries, **options))
    peer = KNeighborsClassifier(20, algorithm="kd_tree" if features < 10 else "brute", n_jobs=-1)
    theirs = harness.measure(partial(probabilities, peer, x, y, queries), budget=0)
    same = options is NEAREST  # otherwise the peer's 20 neighbours are only a yardstick of time
    yield {
        "Job": name,
        "Rows, queries": f"{len(x):,}, {len(queries):,}",
        "Features, classes": f"{features}, {classes}",
        "dasknw": duration(ours.seconds),
        "Plain": duration(one.seconds),
        "scikit-learn": duration(theirs.seconds),
        "Ratio": ratio(theirs.seconds / ours.seconds),
        "Difference": f"{abs(ours.value - theirs.value).max():.0e}" if same else "",
    }


if __name__ == "__main__":
    names = "nearest", "classes", "features", "gaussian"
    harness.main({key: partial(race, name) for key, name in zip(names, JOBS, strict=True)}, __doc__)
