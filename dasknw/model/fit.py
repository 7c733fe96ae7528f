"""One regression, made ready to compute."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from dasknw.model import kernels
from dasknw.model.encoder import Encoder, Queries
from dasknw.model.signature import KernelSignature, RowLayout
from dasknw.model.sums import Sums
from dasknw.model.terms import SQUARED_WEIGHT
from dasknw.model.training_statistics import Spread
from dasknw.model.variables import Variables
from dasknw.options import Regression

if TYPE_CHECKING:
    from dasknw.model.statistics import Statistic

# The relative error of 2^t, by the degree of the polynomial that stands for it.
EXP_ERRORS = {4: 1e-5, 7: 1.3e-10, 9: 5e-14, 11: 0.0}
SLACK = 5.0  # see `Fit.bounded_order`
ROUNDING = 1e-19  # a share of the mass whose loss float64 would not show


def exp_degree(error_budget: float) -> int:
    return next(degree for degree, error in EXP_ERRORS.items() if error <= error_budget)


@dataclass(frozen=True, eq=False)
class Fit:
    """All that a worker needs to sum rows for queries and to finish them. It holds no rows."""

    subtracts: ClassVar[bool] = False  # each query's own row from its sums: see `model.own_rows`
    options: Regression
    statistics: tuple["Statistic", ...]
    signature: KernelSignature
    encoder: Encoder
    spread: Spread  # of its own targets, by group code
    probabilities: list[bool]  # whether each target's predictions must lie within its 0 and 1
    log_factors: list[float]  # to base 2, for a unit of difference in each of `layout.discrete`
    error_budget: float  # the share of a query's mass that may be left out, or wrong in each weight
    finite_differences: bool  # whether gradients come from moved copies of the queries
    ranges: dict[str, tuple[float, float]]  # of the training rows, as `TrainingStatistics` has them
    steps: dict[str, int]  # likewise
    log_unit: int = 0  # a scale-free kernel is summed at other widths; 2^this restores its mass
    rough: bool = False  # whether its results only rank candidates, and need no certifying

    @cached_property
    def lattices(self) -> dict[int, tuple[int, int, int]]:
        """By direction, each line whose values are whole steps: its coordinate, step and origin."""
        geometry, origins = self.encoder.geometry, self.encoder.encoding.origins
        return {
            at: (geometry.directions[at].start, step, origins.get(feature.name, 0))
            for at, feature in enumerate(geometry.owners[: len(geometry.directions)])
            if feature.straight and not self.variables.metric.one_bandwidth
            if (step := self.steps.get(feature.name, -1)) > 0
        }

    @property
    def latest(self) -> tuple[float, float]:
        """About the latest row's keys of `past_only` and of `half_life`, or 0 without them."""
        instant = tick = 0.0
        if clock := self.variables.clock:
            instant = self.ranges[clock.name][1] / clock.raw_unit
        if recency := self.encoder.recency:
            tick = self.ranges[recency.name][1] - self.encoder.encoding.origins.get(recency.name, 0)
        return instant, tick

    @property
    def variables(self) -> Variables:
        return self.encoder.variables

    @property
    def layout(self) -> RowLayout:
        return self.signature.layout

    @cached_property
    def rows(self) -> float:
        """How many training rows have its targets."""
        return float(self.spread.rows[0].sum())

    @cached_property
    def neighbor_counts(self) -> np.ndarray:
        """The k of each group, from 1 to its number of rows."""
        k, rows = float(self.options.neighbors or 0), self.spread.rows[0]
        counts = rows * k * (1 + 1e-15) if k < 1 else np.minimum(rows, k)  # 0.29 of 100 is 29
        return np.maximum(counts, 1).astype(np.int64)

    @cached_property
    def neighbors(self) -> int:
        """The greatest k of any group, or 0 if windows are fixed."""
        return int(self.neighbor_counts.max()) if self.signature.adaptive else 0

    def counts_for(self, queries: Queries) -> np.ndarray:
        """Return each query's k."""
        group = queries.rows[:, self.layout.group] if self.layout.grouped else 0 * queries.missing
        return self.neighbor_counts[np.fmax(group, 0).astype(np.intp)]

    def own_rows(self, queries: Queries) -> np.ndarray:
        """Return, for each query, how many of its k rows are itself, to be subtracted: 0 or 1."""
        return np.zeros(len(queries.rows), np.int64)

    def less_own(self, queries: Queries, sums: Sums) -> tuple[Sums, np.ndarray]:
        """Return the sums without those rows, and flag the queries whose sums have cancelled."""
        return sums, np.zeros(len(queries.rows), bool)

    @cached_property
    def widths(self) -> np.ndarray:
        return np.array(self.encoder.geometry.widths, float)

    @property
    def bounded_order(self) -> int:
        """The highest degree of the monomials that the promise rests on.

        Higher ones serve only `interval`, and may each err `SLACK` times more than the one before.
        """
        signature = self.signature
        if self.layout.wild or not self.options.interval or self.options.tol > 1e-7:
            return signature.order
        own = max(2 * signature.degree, 2 * bool(signature.regressors), int(self.options.gradient))
        return min(own, signature.order)

    @property
    def pruning_budget(self) -> float:
        """The share of a query's mass that skipped boxes may be charged for."""
        if self.signature.compact:
            return 0.0
        # Their charges already count the offsets, so they need less of the margin for slopes.
        sloped = self.signature.has_slopes and self.needs_certifying
        return self.error_budget * (30 if sloped else 1)

    @cached_property
    def parameters(self) -> np.ndarray:
        """For compiled code: the budget, 1 / width or log2(factor) by column, then the widths."""
        widths, logs = self.encoder.geometry.widths, self.log_factors
        return np.array([self.pruning_budget, *(1 / width for width in widths), *logs, *widths])

    @cached_property
    def group_table(self) -> np.ndarray:
        """(4, targets, groups): the centre, deviation, least and greatest, in the scale's units."""
        spread, scale = self.spread, self.encoder.scale
        fields = scale.centres, spread.deviation, spread.low, spread.high
        return np.array(fields) / scale.units[:, None]

    @cached_property
    def log_range(self) -> float:
        """The logarithm of the most that a wild target's magnitudes exceed its floor by."""
        floors, filled = self.encoder.scale.floors, self.spread.weight > 0
        largest = np.where(filled, np.maximum(abs(self.spread.low), abs(self.spread.high)), 0)
        wild = floors > 0
        return float((np.log(largest.max(axis=1)[wild]) - np.log(floors[wild])).max(initial=0))

    @cached_property
    def faint(self) -> np.ndarray:
        """By group, the mass of an average row three bandwidths away. Less is extrapolated."""
        average = self.spread.weight[0] / np.maximum(self.spread.rows[0], 1)
        if kernels.has_pole(self.signature.kernel):  # no distance is far, as there is no scale
            return 0 * average
        return average * (kernels.value(self.signature.kernel, 3.0) * (1 - 1e-9))

    @property
    def identity(self) -> tuple:
        """Equal for fits whose sums are interchangeable, given one encoding."""
        return (
            self.signature,
            self.encoder.identity,
            self.parameters.tobytes(),
            self.finite_differences and self.encoder.steps,
            self.variables.gap,
        )

    @property
    def needs_certifying(self) -> bool:
        """Whether pruning within the error budget might still break the promise."""
        delicate = self.signature.has_slopes or SQUARED_WEIGHT in self.layout.channels
        exact = self.signature.compact or self.error_budget <= ROUNDING
        return delicate and not (exact or self.rough)

    def roughened(self, error_budget: float) -> "Fit":
        """Return this fit with a larger budget, and no promise to certify."""
        budget = max(error_budget, self.error_budget)
        signature = replace(self.signature, exp_degree=exp_degree(budget))
        return replace(self, error_budget=budget, signature=signature, rough=True)

    def strict(self) -> "Fit":
        """Return this fit as it is computed for queries that no quicker way could certify."""
        if not (self.needs_certifying or self.layout.wild):
            return self
        layout = replace(self.layout, recentred=self.layout.wild)
        return replace(
            self,
            error_budget=min(self.error_budget, ROUNDING),
            signature=replace(self.signature, layout=layout, exp_degree=11),
            encoder=replace(self.encoder, layout=layout),
        )
