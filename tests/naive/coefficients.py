"""Geographically weighted regression as it is defined: one least squares fit for each query."""

import itertools

import numpy as np
import pandas as pd

from naive import Regression, exact_values, independent, is_missing, log_kernel


def score(train, query, *, target, regressors, **options):
    """Return `prediction`, the coefficients, and `whole`: whether the fit kept every term.

    With `interval`, add the sandwich errors of those.
    """
    gaps = [np.any([is_missing(each[n]) for n in regressors], axis=0) for each in (train, query)]
    train = train[~gaps[0]]
    model = Regression(train, target, **options)
    used = train[model.complete(train, [*model.keys, target, *filter(None, [model.weight])])]
    known, asked = ([_values(each[name]) for name in regressors] for each in (used, query))
    units = [1e9 if train[name].dtype.kind == "M" else 1 for name in regressors]
    names = ["intercept", *regressors]
    values = ["prediction", *(f"coefficient_{name}" for name in names)]
    errors = ["std_error", *(f"coefficient_error_{name}" for name in names)]
    result = pd.DataFrame(np.nan, range(len(query)), [*values, *errors, "whole"])
    for at, row in enumerate(model.rows_of(query)):
        if gaps[1][at] or not model.complete(query[at : at + 1], model.keys):
            continue
        rows, weights = _window(model, row)
        offsets = np.transpose([z[rows] - own[at] for z, own in zip(known, asked, strict=True)])
        design = np.column_stack([offsets / units, *_polynomial(model, row, rows, regressors)])
        own = np.divide([z[at] for z in asked], units)
        result.iloc[at] = _fit(design, model.y[rows], weights, own)
    return result if model.interval else result.drop(columns=errors)


def _values(column):
    return exact_values(column.astype(int) if column.dtype == bool else column)


def _window(model, row):
    """Return the rows that weigh anything, and their weights."""
    group = model.group(row)
    prior = model.log_prior(row, group)
    rows = np.flatnonzero(prior > -np.inf)
    u, flat = model.window(model.distances(row, rows), group)
    logs = prior[rows] + (np.where(u <= 1, 0, -np.inf) if flat else log_kernel(model.kernel, u))
    weighs = logs > -np.inf
    return rows[weighs], np.exp(logs[weighs] - logs.max())


def _polynomial(model, row, rows, regressors):
    """Return its terms, less the constant and those that are regressors already."""
    tangents = model.tangents(row, rows)
    twins = [(model.axes.index(name),) for name in regressors if name in model.axes]
    return [
        tangents[:, list(axes)].prod(axis=1)
        for power in range(1, model.degree + 1)
        for axes in itertools.combinations_with_replacement(range(len(model.axes)), power)
        if axes not in twins
    ]


def _fit(terms, y, weights, own):
    """The regressors lead the `terms`, as offsets from the query's `own` values."""
    roots, design = np.sqrt(weights), np.column_stack([np.ones(len(y)), terms])
    kept = independent(design * roots[:, None], 1e-11)
    weighted = design[:, kept] * roots[:, None]
    norms = np.linalg.norm(weighted, axis=0)
    solver = np.full(design.T.shape, np.nan)
    solver[kept] = np.linalg.pinv(weighted / norms) * roots / norms[:, None]
    residuals = y - design[:, kept] @ (solver[kept] @ y)
    left = np.average(1 - (design[:, kept] * solver[kept].T).sum(axis=1), weights=weights)
    slopes = solver[1 : 1 + len(own)]
    shares = np.vstack([solver[0], solver[0] - own @ np.nan_to_num(slopes), slopes])
    errors = np.linalg.norm(shares * residuals, axis=1) / np.sqrt(left)
    return [*shares @ y, *errors, float(len(kept) == len(solver))]
