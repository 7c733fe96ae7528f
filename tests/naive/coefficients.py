"""Geographically weighted regression as it is defined: one least squares fit for each query."""

import itertools

import numpy as np
import pandas as pd

from naive import Regression, exact_values, independent, is_missing, log_kernel


def score(train, query, *, target, regressors, **options):
    """Return `prediction`, the coefficients, and `whole`: whether the fit kept every term."""
    gaps = [np.any([is_missing(each[n]) for n in regressors], axis=0) for each in (train, query)]
    train = train[~gaps[0]]
    model = Regression(train, target, **options)
    used = model.complete(train, [*model.keys, target, *filter(None, [model.weight])])
    known, asked = (_values(each, regressors) for each in (train[used], query))
    results = []
    complete = model.complete(query, model.keys) & ~gaps[1]
    for at, row in enumerate(model.rows_of(query)):
        rows, weights = _window(model, row) if complete[at] else ((), ())
        offsets = [
            (column[rows] - own[at]) / unit
            for (column, unit), (own, _) in zip(known, asked, strict=True)
            if len(rows)
        ]
        own = np.array([column[at] / unit for column, unit in asked])
        results.append(
            _fit(model, row, rows, weights, dict(zip(regressors, offsets, strict=True)), own)
            if len(rows)
            else {}
        )
    names = [f"coefficient_{name}" for name in ("intercept", *regressors)]
    return pd.DataFrame(results, columns=["prediction", *names, "whole"])


def _values(frame, names):
    """Return each column's exact values, and how many of those make its unit."""
    times = {name: 1e9 if frame[name].dtype.kind == "M" else 1 for name in names}
    columns = (frame[n].astype(int) if frame[n].dtype == bool else frame[n] for n in names)
    return [(exact_values(column), times[column.name]) for column in columns]


def _window(model, row):
    """Return the rows that weigh anything, and their weights."""
    group = model.group(row)
    prior = model.log_prior(row, group)
    rows = np.flatnonzero(prior > -np.inf)
    u, flat = model.window(model.distances(row, rows), group)
    logs = prior[rows] + (np.where(u <= 1, 0, -np.inf) if flat else log_kernel(model.kernel, u))
    weighs = logs > -np.inf
    return rows[weighs], np.exp(logs[weighs] - logs.max(initial=-np.inf))


def _fit(model, row, rows, weights, offsets, own):
    tangents, twins = (
        model.tangents(row, rows),
        [(model.axes.index(n),) for n in offsets if n in model.axes],
    )
    polynomial = [
        tangents[:, list(axes)].prod(axis=1)
        for power in range(1, model.degree + 1)
        for axes in itertools.combinations_with_replacement(range(len(model.axes)), power)
        if axes not in twins
    ]
    roots = np.sqrt(weights)
    design = np.column_stack([np.ones(len(rows)), *offsets.values(), *polynomial]) * roots[:, None]
    kept = independent(design, 1e-11)
    norms, y = np.linalg.norm(design[:, kept], axis=0), model.y[rows]
    found = np.full(design.shape[1], np.nan)
    found[kept] = np.linalg.lstsq(design[:, kept] / norms, (y - y[0]) * roots)[0] / norms
    prediction, slopes = y[0] + found[0], found[1 : 1 + len(own)]
    return {
        "prediction": prediction,
        "coefficient_intercept": prediction - np.nansum(slopes * own),
        **{f"coefficient_{name}": slope for name, slope in zip(offsets, slopes, strict=True)},
        "whole": len(kept) == design.shape[1],
    }
