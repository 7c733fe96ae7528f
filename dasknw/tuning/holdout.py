"""Rows that are held out, and the engine's predictions for them from the other rows."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from dasknw.engine.plan import Plan, make_plan
from dasknw.engine.run import Run
from dasknw.engine.scoring import results_of
from dasknw.executors.base import Executor
from dasknw.executors.threads import Threads
from dasknw.model.columns import Columns, numbers, take
from dasknw.model.families import as_rates
from dasknw.model.newton import iterates
from dasknw.model.results import Result, column_name
from dasknw.model.training_statistics import describe_rows
from dasknw.options import Regression
from dasknw.progress.meters import guessed_part
from dasknw.routes import ROUTES
from dasknw.routes.base import SummaryRoute
from dasknw.sources.memory import MemorySource
from dasknw.tuning.folds import FOLD, FOLD_FIELD, folded
from dasknw.tuning.outliers import without_outliers
from dasknw.tuning.sample import MOST_ROWS, Sample, draw
from dasknw.tuning.space import spaces
from dasknw.tuning.validation import Validation, validation_for

_WORK = 3e9  # training rows times held-out rows times features, for each candidate
_SEARCH_WORK = 3e8  # the same, for the many candidates of a search
_LEAST_HELD = 4_000
_HIDDEN_SHARE = 0.05  # a table without these rows wants a bandwidth only 1% wider
_RECENT = 0.1  # of the rows. Fewer would span too few days
_THREADED_PAIRS = 2e6
_PLANNER_ROWS = 512  # it studies them again for every candidate


class Holdout:
    """Holds out every row of a small table, and a sample of a large one.

    Identical rows are held out once, and weigh as many. `sample`, `validation` and `most` (rows
    to hold out) replace those that the training rows and options call for.

    `whole` is the training data less its wild targets, and `training` is what the held-out rows
    are predicted from. `targets` is (targets, held-out rows).
    """

    def __init__(
        self,
        run: Run,
        options: Regression,
        sample: Sample | None = None,
        validation: Validation | None = None,
        most: int | None = None,
    ) -> None:
        run = Run(run.model, run.source, run.executor)
        self.notices: list[str] = []
        if sample is None:
            sample = draw(run, options)
            run, self.notices = without_outliers(run, options, sample)
            sample = draw(run, options) if self.notices else sample
        self.options, self.whole, self.sample = options, run, sample
        self.validation = validation or validation_for(options, run.model.variables, sample)
        self.in_memory = sample.share == 1 and sample.counts.sum() <= MOST_ROWS
        self.train_rows = int(sample.counts.sum()) if sample.share == 1 else run.model.rows
        fold = self.validation.fold
        folds = fold(sample.columns) if fold else sample.positions.astype(float)

        most = most or self._affordable(_WORK)
        hideable = self._hideable()
        self._hides = hideable > most and self.validation.name != "aicc"
        eligible = np.flatnonzero(folds >= self.validation.first)
        if self.validation.name == "forward":
            # The latest rows go first, since they see nearly all that a query will.
            share = min(max(min(most, self._affordable(_SEARCH_WORK)) / len(folds), _RECENT), 1)
            recent = np.nanquantile(folds, 1 - share, method="lower")
            eligible = eligible[np.argsort(folds[eligible] < recent, kind="stable")]
        held = eligible[: max(most, hideable)]
        self.complete = self.in_memory and len(held) == len(eligible)
        everything = {**sample.columns, FOLD: folds}
        lagged = {FOLD: lag(sample.columns)} if (lag := self.validation.lagged) else {}
        self._hold(take(everything | lagged, held), sample.counts[held])
        ready = self._loaded(everything) if self.in_memory else self._streamed()
        few = take(everything, np.arange(min(len(sample), _PLANNER_ROWS)))
        # Going forward, folds stand for times. Rows outside the sample may have any.
        ranges = ready.model.training.ranges | {FOLD: (-np.inf, np.inf)}
        model = replace(
            ready.model, training=replace(ready.model.training, sample=few, ranges=ranges)
        )
        self.run = Run(model, ready.source, ready.executor)

    def _affordable(self, work: float) -> int:
        return max(int(work / self.train_rows / max(len(self.options.features), 3)), _LEAST_HELD)

    def _hold(self, columns: Columns, counts: np.ndarray) -> None:
        self.columns, self.counts, variables = columns, counts, self.whole.model.variables
        targets = list(variables.outcomes(columns).values())
        self.row_weights = numbers(columns[variables.weight]) if variables.weight else 1.0
        if name := variables.exposure:
            targets, self.row_weights = as_rates(targets, self.row_weights, numbers(columns[name]))
        self.targets = np.array(targets)
        self.weights = self.row_weights * counts

    def sufficient(self) -> "Holdout":
        """Return this with only as many held-out rows as a search needs."""
        if self._hides or len(self.counts) <= (rows := self._affordable(_SEARCH_WORK)):
            return self
        fewer = copy(self)
        fewer._hold(take(self.columns, np.arange(rows)), self.counts[:rows])
        fewer.complete = False
        return fewer

    def _hideable(self) -> int:
        """Return how many rows to hold out if cell summaries can serve, where queries are cheap.

        Summaries cannot skip a row for one query, so all those rows are hidden from all queries.
        """
        if self.in_memory or self.validation.name not in ("loo", "copies", "aicc"):
            return 0
        space, *_ = spaces(self.whole, self.options, self.sample.columns)
        options = space.options(space.start).model_copy(update={"tol": 1e-3})
        fit, *_ = self.whole.model.fits(options)
        serves = any(issubclass(r, SummaryRoute) and r.serves(fit) for r in ROUTES.values())
        # Newton's steps weigh pairs, and only along one axis do equivalent sources make those few.
        serves &= fit.layout.coordinates == 1 or not iterates(options, fit.encoder.geometry)
        copies = self.validation.name == "copies"
        rows = len(self.sample) / self.sample.share if copies else self.train_rows
        return int(rows * _HIDDEN_SHARE) * serves

    def _loaded(self, columns: Columns) -> Run:
        run, counts = self.whole, self.sample.counts
        origins = np.repeat(np.arange(len(counts)), counts)
        rows = dict(take(columns, origins))
        if not self.validation.fold:
            # Only the first of identical rows is left out. With one fold, the others can merge.
            rows[FOLD] = np.where(np.diff(origins, prepend=-1), rows[FOLD], -1.0)
        seen = describe_rows(run.model.variables, rows, "the sample")
        seen = replace(seen, covariance=run.model.training.covariance)
        source = MemorySource(rows)
        schema = pa.schema([*run.model.schema, FOLD_FIELD])
        model = replace(run.model, schema=schema, training=seen, rows=source.rows)
        return Run(model, source, Executor())

    def _streamed(self) -> Run:
        hidden = numbers(self.columns[FOLD]) if self._hides else None
        return folded(self.whole, self.validation, hidden)

    def thinned(self, rows: int, most: int | None = None) -> "Holdout":
        """Return the same for a table of about so many of these rows."""
        sample = self.sample.thinned(rows)
        return Holdout(self.whole, self.options, sample, self.validation, most)

    def plan(self, candidates: Sequence[Regression], **settings: Any) -> Plan:
        """Plan one pass of the held-out rows. `settings` go to `make_plan`."""
        update: dict[str, Any] = {"route": "auto"}  # a forced route may be unable to skip rows
        if self.validation.name == "forward":
            update |= {"past_only": FOLD, "gap": None}
        elif self.validation.name != "aicc" and not self._hides:
            settings["fold"] = FOLD
        candidates = [candidate.model_copy(update=update) for candidate in candidates]
        return make_plan(self.run, candidates, MemorySource(self.columns), **settings)

    def predict(self, candidates: Sequence[Regression], **settings: Any) -> list[Result]:
        """Return each candidate's result columns for the held-out rows, from one pass."""

        def predict(some: Sequence[Regression]) -> list[Result]:
            return results_of(self.plan(some, **settings))

        with guessed_part(self._share_of_tuning) as meter:
            if not self.in_memory or self.train_rows * len(self.counts) < _THREADED_PAIRS:
                return predict(candidates)
            if meter:
                meter.task_sizes = {"Judging": 1 / len(candidates)}
            # A thread for each candidate shares out the planning too, which is much of the work.
            with Threads() as threads:
                refs = [threads.submit(predict, [each], stage="Judging") for each in candidates]
                return [result for [result] in threads.gather(refs)]

    @property
    def _share_of_tuning(self) -> float:
        """About that of one pass. A search ends with a few on the table, after many on samples."""
        whole = self.whole.model.rows
        return max(self.train_rows / whole / (4 if whole > 10**6 else 12), 0.005)

    def stacked(self, result: Result, quantity: str = "prediction") -> np.ndarray:
        """Return one quantity of a result as (targets, held-out rows), like `targets`."""
        targets = self.whole.model.variables.targets
        names = (column_name(quantity, target, self.options) for target in targets)
        return np.array([result[name] for name in names])
