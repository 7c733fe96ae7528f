"""Standard errors for rows whose errors are correlated within clusters (Liang and Zeger's CR1).

A combination of the coefficients is `Σ l y`. Each cluster's *score* is its `Σ l e`, and the
variance is the sum of the squared scores. That is not linear in the rows, so `engine.clusters`
finds it later, from the polynomials l and e that the draft carries.
"""

from dataclasses import replace

import numpy as np

from dasknw.model.fit import Fit
from dasknw.model.statistics.base import Quantities
from dasknw.model.statistics.interval import Band, Interval, error_names, term_names
from dasknw.model.student import half_width

_LARGEST_LINK = 700.0  # stands for a mean of 0 or 1


def linked(fit: Fit) -> bool:
    """Say whether Newton's method has fitted the polynomial, on the scale of a family's link."""
    return len(term_names(fit, "")) > len(fit.signature.basis(fit.signature.degree))


@np.errstate(all="ignore")
def polynomials(fit: Fit, found: Quantities) -> tuple[np.ndarray, np.ndarray]:
    """Return the queries' masses, to base 2, and their polynomials: (count, terms, queries).

    Those are each target's fit, and then each standard error's l over a row's share of the mass.
    """
    fits, *shares = (
        np.stack([found[term] for term in term_names(fit, name)], axis=1)
        for name in ("fit", *error_names(fit))
    )
    if linked(fit) and (family := fit.variables.family):  # some queries have kept their constants
        constants = family.link(fits[:, 0]).clip(-_LARGEST_LINK, _LARGEST_LINK)
        fits[:, 0] = np.where(found["on link"] == 1, fits[:, 0], constants)
    return found["log of mass"][0], np.concatenate([fits, *(each[:1] for each in shares)])


@np.errstate(all="ignore")
def with_clusters(fit: Fit, found: Quantities, totals: np.ndarray) -> Quantities:
    """Replace the standard errors and bounds. `totals` are those of `routes.pairwise.scores`."""
    level, names = fit.options.interval, error_names(fit)
    assert level
    clusters = totals[:, 0] ** 2 / totals[:, 1]  # their effective number
    left = np.where(clusters > 1 + 1e-9, 1 - 1 / clusters, np.nan)
    squares = totals[:, 2:].T.reshape(len(names), fit.layout.targets, -1)
    found = dict(found)
    for name, errors in zip(names, np.sqrt(squares / left) * found["error scale"], strict=True):
        known = np.isfinite(found[name] + found[term_names(fit, name)[0]])
        found[name] = np.where(known, errors, found[name])

    error, on_link, family = found["std_error"], found["on link"] == 1, fit.variables.family
    if family:
        error = np.where(on_link, error / family.variance(found["prediction"]), error)
    alone = Band(*(found[f"band {field}"] for field in Band._fields))
    freedom = np.minimum(alone.freedom, clusters - 1)
    # Clusters leave a proportion fewer trials, by the square of what they add to its margin.
    wider = error * half_width(level, freedom) / (alone.error * half_width(level, alone.freedom))
    trials = alone.trials if family else alone.trials / np.fmax(wider, 1) ** 2
    band = alone._replace(error=np.fmax(error, alone.error), freedom=freedom, trials=trials)
    [interval] = (each for each in fit.statistics if isinstance(each, Interval))
    bounds = interval.bounds(fit, found, band)
    if on_link.any():
        newton = replace(fit, signature=replace(fit.signature, link=family))
        others = interval.bounds(newton, found | {"prediction": found["fit 0"]}, band)
        bounds = {name: np.where(on_link, others[name], own) for name, own in bounds.items()}
    return found | bounds
