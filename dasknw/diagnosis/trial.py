"""One set of held-out rows, on which every method is judged."""

import math
from collections.abc import Sequence
from copy import copy

import numpy as np

from dasknw.errors import InputError
from dasknw.model.columns import Columns, take
from dasknw.model.features import Feature
from dasknw.model.results import Result, column_name
from dasknw.model.statistics import Statistic, predictions_only
from dasknw.model.statistics.window import Window
from dasknw.options import Regression
from dasknw.tuning.holdout import Holdout

MOST_ROWS = 10_000
_TOL = 1e-4  # far below the noise in a sample of errors


class Trial:
    """The first rows of a `Holdout`, and the resolved options to judge on them."""

    def __init__(self, holdout: Holdout, options: Regression) -> None:
        rows = np.arange(min(len(holdout.counts), MOST_ROWS))
        self.options = self.plain(options)
        self.holdout, self.variables = holdout, holdout.run.model.variables
        self.columns, self.counts = take(holdout.columns, rows), holdout.counts[rows]
        self.targets, self._weights = holdout.targets[:, rows], holdout.weights[rows]
        self.group_rows = holdout.run.model.training.group_rows
        # Each continuous column that varies, over the whole sample. Times are in ticks.
        self.sample = {
            name: values
            for feature in self.variables.continuous
            for name, values in self.values(feature, holdout.sample.columns).items()
            if np.ptp(values)
        }

    @staticmethod
    def plain(options: Regression) -> Regression:
        plain = {"route": "auto"}
        return predictions_only(options).model_copy(update=plain | {"tol": max(options.tol, _TOL)})

    def values(self, feature: Feature, columns: Columns) -> dict[str, np.ndarray]:
        """Return a feature's columns, counted from an origin that keeps large integers apart."""
        origin = self.holdout.whole.model.encoding.origins.get(feature.name, 0)
        return feature.values(columns, 0 if feature.period else origin)

    def predict(
        self,
        candidates: Sequence[Regression],
        rows: np.ndarray | None = None,
        extra: Sequence[Statistic] = (),
    ) -> list[Result]:
        """Predict for these held-out rows. Candidates may give the features new roles."""
        holdout = copy(self.holdout)
        holdout.columns = self.columns if rows is None else take(self.columns, rows)
        return holdout.predict(candidates, extra=[Window(), *extra])

    def stacked(self, result: Result, quantity: str = "prediction") -> np.ndarray:
        return self.holdout.stacked(result, quantity)

    def first(self, result: Result, quantity: str) -> np.ndarray:
        """Return a quantity that hardly depends on the target."""
        return result[column_name(quantity, self.variables.targets[0], self.options)]

    def median(self, values: np.ndarray) -> float | None:
        known = np.isfinite(values)
        if not known.any():
            return None
        weights = self.counts[known]
        return float(np.quantile(values[known], 0.5, weights=weights, method="inverted_cdf"))

    def scorer(self, index: int, means: np.ndarray) -> "Scorer":
        """Judge one target, on the rows for which there is at least a mean."""
        judged = np.isfinite(self.targets[index] + means)
        if self.counts[judged].sum() < 3:
            raise InputError(
                f"Too few rows of {self.variables.targets[index]!r} can be held out and predicted "
                "from others. A diagnosis needs at least three, and more than one in a group."
            )
        return Scorer(self.targets[index], means, self._weights * judged, self.counts)


class Scorer:
    """Errors for one target. A method that has no answer for a row gives the mean."""

    def __init__(
        self, target: np.ndarray, means: np.ndarray, weights: np.ndarray, counts: np.ndarray
    ) -> None:
        self._target, self._means, self._counts = target, means, counts
        self._shares = weights / weights.sum()

    def squares(self, predictions: np.ndarray) -> np.ndarray:
        errors = np.where(np.isnan(predictions), self._means, predictions) - self._target
        return np.where(self._shares > 0, errors, 0) ** 2

    def average(self, values: np.ndarray) -> float:
        return float(self._shares @ values)

    def beats(self, one: np.ndarray, other: np.ndarray, by: float = 0.0) -> bool:
        """Say whether squared errors are lower by this share, and by two standard errors."""
        gain = self.average(other - one)
        noise = math.sqrt(((self._shares * (other - one - gain)) ** 2 / self._counts).sum())
        rounding = 1e-12 * self.average(self.squares(self._means))
        return gain > max(2 * noise, by * self.average(other), rounding)
