"""Local likelihood: its time beside the plain fit and R's locfit, and the coverage of its bounds.

The peer needs `Rscript` on the PATH, with the package locfit. It times itself, at a few
queries. In one feature it also runs as by default, interpolating between a few exact fits.
"""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from harness import SEED, SPOTS, Row, Size, duration, error, main, measure, ratio, score_estimator
from naive import likelihood
from scipy import special

import dasknw

PEER_QUERIES = 20
LOCFIT = """
suppressMessages(library(locfit)); a <- commandArgs(TRUE); d <- as.integer(a[2])
read <- function(name, k) matrix(readBin(file.path(a[1], name), "double", 1e8), ncol = k)
rows <- read("rows", d + 2); q <- read("queries", d); few <- q[1:as.integer(a[3]), , drop = FALSE]
fit <- function(ev) locfit.raw(
  rows[, 1:d], rows[, d + 1], weights = rows[, d + 2], family = a[4], kern = a[5],
  deg = as.integer(a[6]), alpha = as.numeric(a[7:8]), ev = ev, maxk = 5000)
setup <- system.time(fit(few[1, ]))[[3]]
exact <- system.time(at <- predict(fit(c(t(few))), where = "fitp"))[[3]] - setup
rough <- NaN; near <- at
if (d == 1) rough <- system.time(near <- predict(fit(rbox()), q))[[3]]
writeBin(c(exact, rough, at, near[1:nrow(few)]), file.path(a[1], "found"))
"""

JOBS = {  # rows, queries, features and options
    "curve": (500_000, 100_000, 1, {"family": "poisson", "bandwidth": 0.01}),
    "span": (200_000, 200_000, 1, {"family": "binomial", "kernel": "tricube", "neighbors": 0.1}),
    "map": (100_000, 10_000, 2, {"family": "poisson", "bandwidth": 0.03}),
    "nearest": (200_000, 100_000, 2, {"family": "binomial", "kernel": "tricube", "neighbors": 300}),
}


def truth(points: np.ndarray, family: str, level: float) -> np.ndarray:
    eta = level + np.sin(6 * points[0]) + points[-1]
    return np.exp(eta) if family == "poisson" else special.expit(eta)


def table(points: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame({f"x{axis}": values for axis, values in enumerate(points)})


def counts(
    rng: np.random.Generator, rows: int, axes: int, family: str, level: float = -2, shape: float = 0
) -> pd.DataFrame:
    """With a `shape`, each row's rate is multiplied by a gamma variable, and so overdispersed."""
    points, n = rng.random((axes, rows)), rng.integers(1, 6, rows)
    mean = truth(points, family, level) * (rng.gamma(shape, 1 / shape, rows) if shape else 1)
    y = rng.poisson(n * mean) if family == "poisson" else rng.binomial(n, mean)
    return table(points).assign(y=y, n=n)


def locfit(train: pd.DataFrame, query: pd.DataFrame, options: dict) -> np.ndarray:
    """Return its two times (the first without set-up), then its exact and interpolated values."""
    k = options.get("neighbors", 0)
    window = [k if k < 1 else (k + 0.5) / len(train), 0 if k else 2.5 * options["bandwidth"]]
    kernel = "tricube" if k else "gauss"  # whose width is 2.5 deviations
    with tempfile.TemporaryDirectory() as folder:
        for name, frame in {"rows": train, "queries": query}.items():
            frame.to_numpy(float).T.copy().tofile(Path(folder, name))
        settings = query.shape[1], PEER_QUERIES, options["family"], kernel, options["degree"]
        command = ["Rscript", "-e", LOCFIT, folder, *map(str, (*settings, *window))]
        subprocess.run(command, check=True, capture_output=True)
        return np.fromfile(Path(folder, "found"))


def timed(name: str, size: Size) -> Iterator[Row]:
    rows, queries, axes, options = JOBS[name]
    rng = np.random.default_rng(SEED)
    train = counts(rng, size(rows), axes, options["family"])
    query = table(rng.random((axes, size(queries))))
    deviation = (train.y / train.n).std()
    for degree in (0, 1):
        job = {"target": "y", "features": list(query), "bandwidth": 1, "degree": degree} | options
        own = measure(partial(score_estimator, train, query, **job, exposure="n"), 0.3)
        plain = measure(partial(score_estimator, train, query, **job | {"family": None}), 0.3)
        exact = likelihood.score(train, query[:SPOTS], **job, exposure="n").prediction
        row = {
            "Job": f"{name}: {len(train):,} rows, {len(query):,} queries, degree {degree}",
            "Time": duration(own.seconds),
            "Error": error(own.value.prediction, exact, deviation),
            "Plain fit": duration(plain.seconds),
        }
        if shutil.which("Rscript"):
            found = locfit(train, query, job)
            seconds = found[0] * len(query) / (PEER_QUERIES - 1), found[1]
            for label, time, values in zip(
                ("locfit, exact (scaled)", "locfit, interpolating"),
                seconds,
                found[2:].reshape(2, -1),
                strict=True,
            ):
                off = error(values, exact, deviation)
                said = f"{duration(time)}, {ratio(time / own.seconds)}, error {off}"
                row[label] = said if time > 0 else ""
        yield row


def coverage(_: Size) -> Iterator[Row]:
    """Tune on the first few of 200 tables, and see how often 95% bounds hold the true rate."""
    points, rng = np.linspace(0, 1, 21)[None], np.random.default_rng(SEED)
    for label, family, level, shape in [
        ("Poisson", "poisson", -1, 0),
        ("Poisson, rare", "poisson", -5, 0),
        ("Poisson, overdispersed", "poisson", 0, 1),
        ("Binomial", "binomial", 0, 0),
        ("Binomial, rare", "binomial", -5, 0),
    ]:
        rate = truth(points, family, level)
        for degree in (0, 1):
            tables = [counts(rng, 2000, 1, family, level, shape) for _ in range(200)]
            model = dasknw.KernelRegressor(family=family, exposure="n", degree=degree)
            widths = [model.fit(t[["x0", "n"]], t.y).bandwidth_["x0"] for t in tables[:3]]
            model.set_params(bandwidth=float(np.median(widths)), interval=0.95)
            fits = [model.fit(t[["x0", "n"]], t.y).predict_frame(table(points)) for t in tables]
            found = {name: np.array([fit[name] for fit in fits]) for name in fits[0]}
            covered = ((found["lower"] <= rate) & (rate <= found["upper"])).mean(axis=0)
            mean = rate * (rng.gamma(shape, 1 / shape, found["lower"].shape) if shape else 1)
            draw = rng.poisson if family == "poisson" else partial(rng.binomial, 1)
            new = draw(np.broadcast_to(mean, found["lower"].shape))
            inside = (found["outcome_lower"] <= new) & (new <= found["outcome_upper"])
            errors = np.sqrt((found["std_error"] ** 2).mean(axis=0))
            width = np.median((found["upper"] - found["lower"]) / (2 * 1.96 * errors))
            yield {
                "Counts": label,
                "Degree": str(degree),
                "Band, worst point": f"{covered.min():.0%}",
                "Band, mean": f"{covered.mean():.0%}",
                "Band's width over plain": ratio(width),
                "`std_error` over true": f"{np.median(errors / found['prediction'].std(0)):.2f}",
                "Outcomes in range": f"{inside.mean():.1%}",
            }


if __name__ == "__main__":
    main({name: partial(timed, name) for name in JOBS} | {"coverage": coverage}, __doc__)
