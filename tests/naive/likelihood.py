"""Local likelihood as it is defined: one generalised linear model for each query."""

import itertools

import numpy as np
import pandas as pd
from scipy import optimize, special

from naive import Regression, independent, is_missing
from naive.coefficients import _window

LINKS = {  # b, b' and b''
    "poisson": (np.exp, np.exp, np.exp),
    "binomial": (
        lambda eta: np.logaddexp(0, eta),
        special.expit,
        lambda eta: special.expit(eta) * special.expit(-eta),
    ),
}


def score(train, query, *, target, family, exposure=None, regressors=(), **options):
    """Return `prediction`, the slopes, and `whole`: whether the fit kept every term.

    `std_error` is the sandwich's, with no factor for small samples.
    """
    train = train[~is_missing(train[exposure])] if exposure else train
    model = Regression(train, target, family=family, **options)
    used = train[model.complete(train, [*model.keys, target, *filter(None, [model.weight])])]
    exposures = used[exposure].to_numpy(float) if exposure else np.ones(len(used))
    linear, asked = (each[list(regressors)].to_numpy(float) for each in (used, query))
    results = []
    for row, own in zip(model.rows_of(query), asked, strict=True):
        rows, weights = _window(model, row)
        rows, weights = rows[exposures[rows] > 0], weights[exposures[rows] > 0]
        data = model.y[rows], exposures[rows], weights
        tangents, offsets = model.tangents(row, rows), linear[rows] - own
        found = _estimate(model, tangents, offsets, *data) if weights.any() else {}
        slopes = dict(zip(regressors, found.pop("coefficients", ()), strict=False))
        if slopes:
            slopes["intercept"] = found["eta"] - np.nansum(own * [*slopes.values()])
        results.append(found | {f"coefficient_{name}": slope for name, slope in slopes.items()})
    return pd.DataFrame(results)


def _estimate(model, tangents, offsets, y, exposure, weights):
    _, mean, variance = LINKS[model.family]
    for degree in range(model.degree, -1 if offsets.size else 0, -1):
        polynomial = [
            tangents[:, list(axes)].prod(axis=1)
            for power in range(1, degree + 1)
            for axes in itertools.combinations_with_replacement(range(tangents.shape[1]), power)
        ]
        terms = np.column_stack([np.ones(len(y)), offsets, *polynomial])
        kept = independent(terms * np.sqrt(weights * exposure)[:, None], 1e-11)
        norms = np.sqrt(weights @ terms[:, kept] ** 2 / weights.sum())
        design = terms[:, kept] / norms
        if _separated(model.family, design, y, exposure):
            continue
        beta = _maximum(model.family, design, y, exposure, weights)
        named = np.full(terms.shape[1], np.nan)
        named[kept], eta = beta / norms, design @ beta
        bread = np.linalg.inv(design.T * (weights * exposure * variance(eta)) @ design)
        error = np.linalg.norm(design @ bread[0] * weights * (y - exposure * mean(eta)))
        slopes = named[1 + offsets.shape[1] :] * variance(beta[0])
        return {
            "eta": beta[0],
            "prediction": mean(beta[0]),
            "std_error": error * variance(beta[0]),
            "whole": degree == model.degree and len(kept) == len(named),
            "coefficients": named[1:],
            **{f"gradient_{name}": s for name, s in zip(model.axes, slopes, strict=False)},
        }
    rate = weights @ y / (weights @ exposure)
    error = np.linalg.norm(weights * (y - exposure * rate)) / (weights @ exposure)
    return {"prediction": rate, "std_error": error, "whole": not (model.degree or offsets.size)}


def _separated(family, design, y, exposure):
    """Say whether the likelihood rises for ever in some direction (Albert and Anderson's test)."""
    signs = 1.0 * (y == exposure) * (family == "binomial") - (y == 0)
    if np.linalg.matrix_rank(design[signs == 0]) == design.shape[1] if (signs == 0).any() else 0:
        return False
    pushed, held = design * signs[:, None], design[signs == 0]
    best = optimize.linprog(
        -pushed.sum(axis=0), -pushed, np.zeros(len(y)), held, np.zeros(len(held)), (-1, 1)
    )
    return best.fun < -1e-6


@np.errstate(over="ignore", invalid="ignore")
def _maximum(family, design, y, exposure, weights):
    cumulant, mean, variance = LINKS[family]

    def likelihood(beta):
        return weights @ (y * (design @ beta) - exposure * cumulant(design @ beta))

    beta = np.zeros(design.shape[1])
    for _ in range(500):
        eta = design @ beta
        hessian = design.T * (weights * exposure * variance(eta)) @ design
        step = np.linalg.solve(hessian, design.T @ (weights * (y - exposure * mean(eta))))
        if abs(step).max() < 1e-9:
            return beta + step
        now = likelihood(beta)
        while not likelihood(beta + step) >= now - 1e-12 * abs(now):
            step /= 2
        beta += step
    raise AssertionError("Newton's method did not converge")
