"""Scores points of the search, many in each pass, and remembers them."""

import math
from collections.abc import Iterable

from dasknw.tuning.criterion import Criterion, Score
from dasknw.tuning.holdout import Holdout
from dasknw.tuning.space import Point, Space

NEGLIGIBLE = 1e-5  # of the squared error

_FIRST_TOL = 1e-3
_CHEAP_PAIRS = 1e6  # so few that the job's own `tol` costs nothing more
_SMALL_GAIN = 0.01
_TIE = 1e-7
_MOST_SCORES = 2_000
_ROUND_WORK = 5e9  # pairs times features, for a round that moves each axis once
_BATCH_VALUES = 1 << 23  # held-out values that all the candidates of a pass encode


class Judge:
    """An `exact` judge has every row that can be held out, so the least gain is worth having.

    Before a `cautious` one, a rival must win by a `margin`.
    """

    def __init__(
        self,
        space: Space,
        holdout: Holdout,
        exact: bool = True,
        cautious: bool = False,
        passes: float = math.inf,
        tol: float = _FIRST_TOL,
    ) -> None:
        self.space, self.holdout, self._passes = space, holdout, passes
        self.exact, self.cautious = exact, cautious
        self.criterion = Criterion(holdout)
        self._tol = min(tol, 1e-2 * self.criterion.detail)
        self.scores: dict[Point, Score] = {}
        self._pairs = holdout.train_rows * len(holdout.counts)
        # A smaller gain in loss ends a descent. Fitting one number to noise gains 1 / rows.
        self.settled = NEGLIGIBLE if exact else 2 / len(holdout.counts)

    def affords(self, axes: int) -> bool:
        """Say whether so many axes may be moved one by one, and not only together."""
        return axes <= 4 or (axes <= 100 and self._pairs * axes**2 <= _ROUND_WORK)

    @property
    def spent(self) -> bool:
        return self._passes <= 0 or len(self.scores) >= _MOST_SCORES

    def losses(self, points: Iterable[Point]) -> list[float]:
        points = list(points)
        new = [point for point in dict.fromkeys(points) if point not in self.scores]
        self._passes -= bool(new)
        size = max(_BATCH_VALUES // (len(self.holdout.counts) * len(self.holdout.columns)), 16)
        for start in range(0, len(new), size):
            self._score(new[start : start + size])
        return [self.scores[point].loss for point in points]

    def _score(self, points: list[Point]) -> None:
        loose = self._tol * (not self.exact or self._pairs >= _CHEAP_PAIRS)
        update = {"tol": max(loose, self.space.base.tol)}
        candidates = [
            self.space.options(point, finite=self.holdout.in_memory).model_copy(update=update)
            for point in points
        ]
        # Which streamed rows are left out depends on the files, and that must not sway the choice.
        scores = self.criterion.scores(candidates, loose / (1 if self.holdout.in_memory else 20))
        self.scores |= zip(points, scores, strict=True)
        self._tol = min(self._tol, self.harmless_tol)

    @property
    def harmless_tol(self) -> float:
        """A bound on the engine's error that is far below the errors being compared."""
        least = min(score.unexplained for score in self.scores.values())
        return min(math.sqrt(least) / 50, 1e-2) * self.criterion.detail

    def margin(self, one: Point, other: Point) -> float:
        """Return the difference in loss that is both small and within the noise."""
        noise = self.criterion.noise(self.scores[one], self.scores[other])
        return min(noise, _SMALL_GAIN)

    def best(self, holder: Point, rivals: Iterable[Point]) -> Point:
        """Return the best of the rivals, if it beats the holder."""
        points = [holder, *rivals]
        losses = self.losses(points)
        if self.cautious:
            losses = [
                loss + self.margin(holder, point)
                for point, loss in zip(points, losses, strict=True)
            ]
        least = min(losses)
        return next(p for p, loss in zip(points, losses, strict=True) if loss <= least + _TIE)
