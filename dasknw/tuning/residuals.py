"""Compares a backtest's results with the rows' own targets: residuals, z-scores and their sums."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dasknw.engine.run import Run
from dasknw.engine.tasks import READ_ROWS
from dasknw.model.columns import Columns, concatenated, numbers
from dasknw.model.counts import outcome_range
from dasknw.model.families import family_of, observed
from dasknw.model.results import Classification, Presentation, Result, column_name
from dasknw.model.statistics.quantiles import quantile_names
from dasknw.model.student import as_normal
from dasknw.model.variables import Variables
from dasknw.options import Regression
from dasknw.sources.base import Chunk
from dasknw.sources.edited import unedited
from dasknw.tuning import z_scores

Measures = dict[str, np.ndarray]  # a value for each row, or NaN. The metrics are their means
_LEAST_PROBABILITY = 1e-15  # so that one surprise cannot make the log loss infinite


class Errors(NamedTuple):
    """What one target's held-out rows add up to."""

    rows: int  # that have a target, a weight and a prediction
    totals: dict[str, np.ndarray]  # Σ w v and Σ w for each measure v, over the rows that have it
    z_counts: np.ndarray  # empty without z-scores

    @classmethod
    def of(cls, measures: Measures, weights: np.ndarray | None, z: np.ndarray | None) -> "Errors":
        """A row counts if it has the first measure."""
        judged, totals = ~np.isnan(next(iter(measures.values()))), {}
        if weights is not None:
            judged &= (weights > 0) & (weights < np.inf)
        for name, values in measures.items():
            known = judged & ~np.isnan(values)
            weight = np.count_nonzero(known) if weights is None else weights[known].sum()
            values = values if weights is None else weights * values
            totals[name] = np.array([np.where(known, values, 0).sum(), weight])
        counts = np.empty(0, int) if z is None else z_scores.counted(z[judged])
        return cls(int(np.count_nonzero(judged)), totals, counts)

    def merged(self, other: "Errors") -> "Errors":
        totals = {name: own + other.totals[name] for name, own in self.totals.items()}
        return Errors(self.rows + other.rows, totals, self.z_counts + other.z_counts)

    @np.errstate(all="ignore")
    def metrics(self) -> dict[str, Any]:
        means = {name: total / weight for name, (total, weight) in self.totals.items()}
        found = {}
        if "squared" in means:
            squared, variance = means.pop("squared"), means.pop("spread") - means.pop("offset") ** 2
            found = {"rmse": squared**0.5, "r2": 1 - squared / variance if variance > 0 else np.nan}
        ranges = [name for name in means if name == "outcome" or name.startswith("quantile")]
        coverage = _known({name: means.pop(name) for name in ranges})
        described = z_scores.described(self.z_counts) if len(self.z_counts) else {}
        return _known(found | means) | {"coverage": coverage, "held_out": self.rows} | described


def _known(values: dict[str, float]) -> dict[str, Any]:
    return {name: None if np.isnan(value) else float(value) for name, value in values.items()}


class Judged(NamedTuple):
    """What the sink returns for a block."""

    errors: list[Errors]  # by target
    statuses: dict[str, int]
    written: Any


@dataclass(frozen=True)
class Residuals:
    """The engine's sink. It adds `residual` and `z_score` to the result that it has written."""

    options: Regression
    variables: Variables
    means: list[float]  # of the targets. Squares about them do not cancel
    z: bool
    write: Callable[[int, Sequence[Chunk], list[Result]], Any] | None

    @classmethod
    def of(cls, run: Run, options: Regression, z: bool, write: Callable | None) -> "Residuals":
        spread = run.model.training.spread
        means = spread.pooled(np.zeros(spread.rows.shape[1], np.intp), 1).mean
        return cls(options, run.model.variables, means.ravel().tolist(), z, write)

    def __call__(self, index: int, chunks: Sequence[Chunk], results: list[Result]) -> Judged:
        [result, *_], options, plain = results, self.options, list(map(unedited, chunks))
        names = list({*options.target, *filter(None, (options.weight, options.exposure))})
        batches = [batch for chunk in plain for batch in chunk.read(names, READ_ROWS)]
        rows = concatenated(batches) if batches else dict.fromkeys(names, np.empty(0))
        with np.errstate(all="ignore"):
            errors = (self._of_labels if self.variables.classes else self._of_numbers)(rows, result)
        statuses = Presentation.of_all(options, self.variables).count_statuses(result)
        return Judged(errors, statuses, self.write and self.write(index, plain, [result]))

    def _of_numbers(self, rows: Columns, result: Result) -> list[Errors]:
        options, family, errors = self.options, family_of(self.options), []
        targets, weights = observed(options, rows)
        exposure = numbers(rows[options.exposure]) if options.exposure else 1.0
        for name, y, mean in zip(options.target, targets, self.means, strict=True):

            def column(quantity: str, name: str = name) -> np.ndarray:
                return result[column_name(quantity, name, options)]

            y, prediction = (
                np.where(np.isfinite(y) & (exposure > 0), y, np.nan),
                column("prediction"),
            )
            result[column_name("residual", name, options)] = residual = y - prediction
            measures = {"squared": residual**2, "mae": abs(residual), "offset": y - mean}
            measures["spread"], z = measures["offset"] ** 2, None
            if family:
                measures["deviance"] = family.loss(y, prediction, mean)
            if options.interval:
                lower, upper = column("outcome_lower"), column("outcome_upper")
                seen = y
                if family and options.exposure:  # those are for one unit of it
                    rates, seen = (column("lower"), column("upper")), numbers(rows[name])
                    dispersion = column("std_dev") ** 2 / family.variance(prediction)
                    lower, upper = outcome_range(
                        family, options.interval, rates, dispersion, exposure, prediction
                    )
                inside = (lower <= seen) & (seen <= upper)
                measures["outcome"] = np.where(np.isnan(lower), np.nan, inside)
            for each in quantile_names(options):
                measures[each] = np.where(np.isnan(column(each)), np.nan, y <= column(each))
            if self.z:
                own = np.sqrt(family.variance(prediction) / exposure) if family else 1.0
                t = residual / np.where(own == 0, 0, own * column("noise"))
                z = as_normal(np.where(residual == 0, 0, t), column("freedom"))
                if family:  # counts scatter at least as it says, so Pearson's residual is a limit
                    z = np.where(abs(z) > abs(residual) / own, residual / own, z)
                result[column_name("z_score", name, options)] = z
            errors.append(Errors.of(measures, weights, z))
        return errors

    def _of_labels(self, rows: Columns, result: Result) -> list[Errors]:
        classes, weight = self.variables.classes, self.options.weight
        assert classes
        shares = np.array([*Classification.of_probabilities(classes).of(result).values()])
        codes = classes.codes(rows[classes.column]) if shares.size else np.empty(0)
        own = shares[np.fmax(codes, 0).astype(np.intp), np.arange(len(codes))] + 0 * codes
        measures = {
            "accuracy": (shares.argmax(axis=0) == codes) + 0 * own,
            "log_loss": -np.log(own.clip(_LEAST_PROBABILITY)),
        }
        return [Errors.of(measures, numbers(rows[weight]) if weight else None, None)]
