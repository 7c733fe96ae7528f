"""Standard errors and bounds as they are defined, from each row's share of one query's fit."""

import itertools
from dataclasses import dataclass

import numpy as np
from scipy import stats

COLUMNS = ["n_effective", "std_dev", "std_error", "lower", "upper"]
COLUMNS += ["outcome_lower", "outcome_upper"]


@dataclass
class Window:
    """The rows that weigh something for one query, and what the job does with them."""

    fit: object  # a `naive.Fit`
    weights: np.ndarray
    curved: np.ndarray | None  # the offsets along which a quadratic estimates the bias, if any do
    smooths: int  # how many continuous columns have a finite bandwidth
    labelled: bool  # categories or a half-life weigh the rows
    weighted: bool = False  # the rows have sample weights
    clusters: np.ndarray | None = None

    def __post_init__(self):
        self.n_effective = self.weights.sum() ** 2 / (self.weights**2).sum()
        left = self.weights @ (1 - self.fit.leverages) / self.weights.sum()
        self.left = left if left > 1e-12 else np.nan
        self.freedom = self.n_effective * self.left

    def pooled_error(self, shares):
        variance = np.average(self.fit.residuals**2, weights=self.weights**2)
        return np.sqrt(variance * (shares @ shares) / self.left)

    @property
    def n_clusters(self):
        return self.weights.sum() ** 2 / (np.bincount(self.clusters, self.weights) ** 2).sum()

    def error(self, shares):
        """Return the standard error of `shares @ y`."""
        if self.clusters is None:
            return self.independent_error(shares)
        if self.n_clusters < 1 + 1e-9:
            return np.nan
        factor = (1 - 1 / self.n_effective) / self.left / (1 - 1 / self.n_clusters)
        return np.linalg.norm(np.bincount(self.clusters, shares * self.fit.residuals)) * factor**0.5

    def independent_error(self, shares):
        most = 15 if self.weighted else 6 if max(self.fit.powers) < 2 else 3
        if len(self.fit.powers) > most:
            return self.pooled_error(shares)
        return np.linalg.norm(shares * self.fit.residuals) / np.sqrt(self.left)

    def refit(self, terms, powers, weights):
        """Return each row's share of a ridge regression's constant."""
        norms = np.sqrt(weights @ terms**2)
        terms = terms / np.where(norms, norms, 1)
        ridges = np.diag(np.choose(powers, [0, 1e-3, 0.1]))
        return np.linalg.solve(terms.T * weights @ terms + ridges, terms.T * weights)[0] / norms[0]

    def bias(self, error):
        """Return the least and greatest shifts of the band's centre, and its widening."""
        fit, weights, shifts = self.fit, self.weights, np.zeros(2)
        variance = 1 + 0.45 * min(self.smooths or self.labelled, 10)
        if self.curved is not None:
            pairs = itertools.combinations_with_replacement(self.curved.T, 2)
            linear = [] if max(fit.powers) else list(self.curved.T)
            squares = [a * b for a, b in pairs]
            terms = np.column_stack([fit.terms, *linear, *squares])
            shares = self.refit(terms, fit.powers + [1] * len(linear) + [2] * len(squares), weights)
            excess = max(np.sum(shares**2 / weights) / np.sum(fit.shares**2 / weights) - 1, 0)
            shift = shares @ fit.residuals
            surplus = max(abs(shift) - error * np.sqrt(excess), 0)
            shifts = np.sort([shift, shift + 3 * surplus * np.sign(shift)])
            variance = 1 + excess + min(0.45, 2 * excess)
        if self.labelled or (self.smooths and self.curved is None):
            shift = 3 * self.refit(fit.terms, fit.powers, weights**2) @ fit.residuals
            shifts += np.sort([0, shift])
        return shifts, np.sqrt(variance)

    def columns(self, level, probability):
        fit, weights = self.fit, self.weights
        std_dev = np.sqrt(np.average(fit.residuals**2, weights=weights) / self.left)
        std_error = self.error(fit.shares)
        found = [self.n_effective, std_dev, std_error]
        freedom = self.freedom
        if self.clusters is not None:
            freedom = np.minimum(freedom, self.n_clusters - 1)
        if not freedom > 1 - 1e-6:
            return dict(zip(COLUMNS, found, strict=False))
        alone = max(self.independent_error(fit.shares), self.pooled_error(fit.shares))
        (shifts, widening), error, tail = self.bias(alone), max(alone, std_error), (1 - level) / 2
        multiple, independent = stats.t.ppf(1 - tail, [freedom, self.freedom])
        effect = max(multiple * std_error / (independent * alone), 1) if alone else 1
        centres, factors = fit.value + np.r_[0, shifts], np.array([1, widening, widening])
        if probability:
            trials = 1 / sum(fit.shares**2) / (factors * effect) ** 2
            lowers, uppers = wilson(level, centres.clip(0, 1), trials)
            outcomes = [float(lowers.min() >= 1 - tail), float(uppers.max() > tail)]
        else:
            lowers, uppers = centres + np.outer([-1, 1], multiple * error * factors)
            outcomes = fit.value + np.array([-1, 1]) * multiple * np.hypot(std_dev, std_error)
        return dict(zip(COLUMNS, [*found, lowers.min(), uppers.max(), *outcomes], strict=True))


def wilson(level, p, n):
    z = stats.norm.ppf((1 + level) / 2)
    centre, margin = p + z**2 / (2 * n), z * np.sqrt(p * (1 - p) / n + z**2 / (4 * n**2))
    return (centre - margin) / (1 + z**2 / n), (centre + margin) / (1 + z**2 / n)
