"""Scores a candidate's predictions for the held-out rows. Lower is better."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dasknw.model.columns import numbers
from dasknw.model.probes import evaluate
from dasknw.model.results import Result
from dasknw.model.statistics import predictions_only
from dasknw.model.statistics.window import Window
from dasknw.options import Regression
from dasknw.tuning.holdout import Holdout


class Score(NamedTuple):
    """A row's error is its square or, for a family, its deviance."""

    value: float  # what `Criterion.measure` names
    loss: float  # grows with `value`, and its differences are shares of the error
    unexplained: float  # the error over that of the target's mean
    unanswered: float  # the share of held-out rows that got no prediction
    parts: np.ndarray  # each held-out row's share of the error, less its share of weight


class Criterion:
    """Several targets count equally: each one's error is then divided by that of its mean.

    The errors of classes are added as they are, which is the Brier score.
    """

    def __init__(self, holdout: Holdout) -> None:
        self.holdout, self.aicc = holdout, holdout.validation.name == "aicc"
        variables, known = holdout.whole.model.variables, np.isfinite(holdout.targets)
        self._family, self._classes = variables.family, bool(variables.classes)
        self._targets, weights = np.where(known, holdout.targets, 0), known * holdout.weights
        self._weights = _shares(weights)
        self._counts = _shares(known * holdout.counts)
        self._mean = (self._weights * self._targets).sum(axis=1, keepdims=True)
        guessing = self._errors(self._mean)
        baseline = (self._weights * guessing).sum(axis=1, keepdims=True)
        # Worse than guessing the mean, so that a window too narrow to answer never wins.
        self._penalties = guessing + baseline
        baseline = baseline.mean(keepdims=True) if self._classes else baseline
        self._baseline = np.where(baseline > 0, baseline, 1)

    @property
    def measure(self) -> str:
        if self.aicc or self._classes:
            return "AICc" if self.aicc else "Brier score"
        several = len(self._targets) > 1
        if self._family:
            return "Mean deviance" + " over that of the mean" * several
        return "Mean squared error" + " over variance" * several

    @cached_property
    def detail(self) -> float:
        """The size of a prediction's errors that matter, in deviations: rare events have less."""
        if not self._family:
            return 1.0
        variance = (self._weights * (self._targets - self._mean) ** 2).sum(axis=1, keepdims=True)
        scale = self._family.variance(self._mean)
        return float((scale[variance > 0] / np.sqrt(variance[variance > 0])).min(initial=1))

    def _errors(self, predictions: np.ndarray) -> np.ndarray:
        if self._family:
            return self._family.loss(self._targets, predictions, self._mean)
        return (predictions - self._targets) ** 2

    def scores(self, candidates: Sequence[Regression], rough: float = 0) -> list[Score]:
        bare = list(map(predictions_only, candidates))
        return list(
            map(self._score, self.holdout.predict(bare, rough=rough, extra=[Window()] * self.aicc))
        )

    def _score(self, result: Result) -> Score:
        predictions = self.holdout.stacked(result)
        unanswered, targets = np.isnan(predictions), len(predictions)
        each = self._weights * np.where(unanswered, self._penalties, self._errors(predictions))
        errors, relative = each.sum(axis=1), each / self._baseline / targets
        unexplained = max(float(relative.sum()), 1e-24)  # any less is rounding
        value = float(errors.sum()) if targets == 1 or self._classes else unexplained
        loss = math.log(unexplained)
        if self.aicc and self._family:
            value = self._deviance_aicc(errors, self._leverage(result))
            loss = math.log(max(value, 1e-24))
        elif self.aicc:
            complexity = self._complexity(self._leverage(result))
            value = float(np.log(np.maximum(errors, 1e-300)).mean()) + complexity
            loss += complexity
        parts = relative.sum(axis=0) / unexplained - self._weights.mean(axis=0)
        share = float((self._counts * unanswered).sum()) / targets
        return Score(value, loss, unexplained, share, parts.astype(np.float32))

    def _leverage(self, result: Result) -> np.ndarray:
        """Return the mean diagonal of each target's hat matrix."""
        holdout, kernel = self.holdout, self.holdout.options.kernel
        peak = evaluate(kernel, [0.0]) if callable(kernel) else 1.0
        with np.errstate(invalid="ignore"):  # a row without exposure has no share in its own fit
            diagonal = np.nan_to_num(
                holdout.stacked(result, "leverage") * holdout.row_weights * peak
            )
        return (self._counts * diagonal).sum(axis=1)

    def _complexity(self, leverage: np.ndarray) -> float:
        """Return the penalty of Hurvich, Simonoff and Tsai."""
        left = 1 - leverage - 2 / self.holdout.train_rows
        return float(((1 + leverage) / left).mean()) if (left > 1e-9).all() else math.inf

    def _deviance_aicc(self, errors: np.ndarray, leverage: np.ndarray) -> float:
        """Return `(D + 2 k n / (n - k - 1)) / n`, for the deviance D of n rows and k parameters.

        A family fixes the noise, so D enters as it is. Sample weights count by their shares.
        """
        holdout, weight = self.holdout, self.holdout.options.weight
        rows = holdout.counts * (numbers(holdout.columns[weight]) if weight else 1)
        left = 1 - leverage - 1 / holdout.train_rows
        if not (left > 1e-9).all():
            return math.inf
        return float((errors * holdout.weights.sum() / rows.sum() + 2 * leverage / left).mean())

    def noise(self, one: Score, other: Score) -> float:
        """Return the standard error of the difference between two losses."""
        return math.sqrt(((one.parts - other.parts) ** 2 / self.holdout.counts).sum())


def _shares(weights: np.ndarray) -> np.ndarray:
    return weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)
