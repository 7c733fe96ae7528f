"""Robust fits, as in LOWESS: fit at every training row, weigh each by its residual, and repeat.

The result is a run whose rows carry a column of factors for each target. Residuals and factors
stay in blocks: on a cluster's workers, in a temporary file, or beside rows that are in memory.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dasknw.engine.description import describe
from dasknw.engine.plan import Plan, make_plan
from dasknw.engine.run import Run
from dasknw.engine.scoring import execute
from dasknw.engine.tasks import CHUNK_ROWS, READ_ROWS
from dasknw.executors.base import Executor, Ref
from dasknw.executors.spill import Spill
from dasknw.model.columns import Columns, codes, numbers
from dasknw.model.encoder import Encoder
from dasknw.model.fitted import Model
from dasknw.model.medians import Histograms, Selection
from dasknw.model.results import MISSING_FEATURE, Result, column_name
from dasknw.model.robustness import bisquare, factor_column
from dasknw.model.statistics import predictions_only
from dasknw.options import Regression
from dasknw.routes.base import READ_NANOSECONDS
from dasknw.sources.base import Chunk, Source
from dasknw.sources.edited import Edit, EditedChunk, EditedSource
from dasknw.sources.memory import MemorySource

Factors = dict[str, np.ndarray]  # by `factor_column`
Held = Callable[[], Any]  # returns a value, from memory or from a file

_HELD_VALUES = 1 << 22  # more residuals than this, of rows in files, go to a temporary file


def robustly(run: Run, options: Regression) -> Run:
    """Return the run for these resolved options: with `robust`, its rows carry their factors."""
    if not options.robust:
        return run
    if run.reuse:  # any row can change every factor, so no later work is worth keeping
        run.reuse.sweep()
    plain = run = Run(run.model, run.source, run.executor, None, run.files_read)
    for done in range(options.robust):
        plan = _refit(run, options)
        blocks = _Blocks(plan, options)
        medians = np.array([blocks.medians(at) for at in range(len(options.target))])
        exact = medians <= _rounding(run.model, options)
        if not (stops := np.all(exact | np.isnan(medians))):
            run = blocks.reweighed(plain, np.where(exact, np.nan, medians))
        if stops or done + 1 == options.robust:
            _say_stopped(options, exact)
            break
    return run


def with_refits(
    run: Run, options: Regression, queries: Source, reading: float = READ_NANOSECONDS
) -> dict[str, Any]:
    """Describe the job's plan, counting the fits at the training rows that `robust` makes first."""
    if not options.robust:
        return describe(make_plan(run, [options], queries), reading)
    weighed = _weighed(run, run.source)
    last, refit = (
        describe(make_plan(weighed, [options], queries), reading),
        describe(_refit(weighed, options), reading),
    )
    last |= {name: last[name] + options.robust * refit[name] for name in ("tasks", "seconds")}
    memory = max(last["memory_bytes"], refit["memory_bytes"])
    return last | {"memory_bytes": memory, "reuse": run.reuse and "the survey of unchanged files"}


def _refit(run: Run, options: Regression) -> Plan:
    return make_plan(run, [predictions_only(options)], run.source)


def held_factors(run: Run) -> Factors:
    """Return the factors of rows that are in memory or in Dask collections."""
    names = [factor_column(name) for name in run.model.variables.targets] * run.model.robust
    if isinstance(source := run.source, MemorySource):
        return _columns(source, names)
    parts = [chunk.edit({}, range(chunk.rows)) for chunk in source.chunks(0) if names]  # type: ignore[attr-defined]
    return {name: np.concatenate([part[name] for part in parts]) for name in names}


def with_factors(run: Run, factors: Factors) -> Run:
    """The inverse of `held_factors`."""
    if not factors:
        return run
    if isinstance(source := run.source, MemorySource):
        return _weighed(run, MemorySource(_columns(source, source.schema.names) | factors))
    chunks = source.chunks(CHUNK_ROWS)
    starts = accumulate((chunk.rows for chunk in chunks), initial=0)
    edits = (
        partial(_sliced, {name: each[start : start + chunk.rows] for name, each in factors.items()})
        for chunk, start in zip(chunks, starts, strict=False)
    )
    return _edited(run, zip(chunks, edits, [None] * len(chunks), strict=True))


def _columns(source: MemorySource, names: Sequence[str]) -> dict[str, Any]:
    return dict(next(source.chunk(0, source.rows).read(names, source.rows)))


def _sliced(factors: Factors, _: Columns, at: range) -> Columns:
    return {name: each[at.start : at.stop] for name, each in factors.items()}


def _ones(names: Sequence[str], _: Columns, at: range) -> Columns:
    return dict.fromkeys(names, np.ones(len(at)))


def _edited(run: Run, chunks: Iterable[tuple]) -> Run:
    """Each item is a chunk, its edit, and a reference to the edit if that only stands in."""
    names = list(map(factor_column, run.model.variables.targets))
    edited = [EditedChunk(chunk, 0, edit, (), names, sent) for chunk, edit, sent in chunks]
    fields = [pa.field(name, pa.float64()) for name in names]
    return _weighed(run, EditedSource(run.source, edited, fields))


def _weighed(run: Run, source: Source) -> Run:
    training, targets = run.model.training, run.model.variables.targets
    ones = _ones(list(map(factor_column, targets)), {}, range(len(training.sample[targets[0]])))
    training = replace(training, sample={**training.sample, **ones})
    model = replace(run.model, schema=source.schema, training=training, robust=True)
    return Run(model, source, run.executor, None, run.files_read)


def _rounding(model: Model, options: Regression) -> np.ndarray:
    """Return (targets, groups): the residuals that the error of a perfect fit could explain."""
    scale, deviation = model.encoding.scale, model.encoding.aligned(model.training).deviation
    detail = np.minimum(deviation, np.where(scale.floors, scale.floors, np.inf)[:, None])
    return np.clip(options.tol, 1e-13, 1e-8) * detail + 1e-15 * abs(scale.centres)


def _say_stopped(options: Regression, exact: np.ndarray) -> None:
    for name, groups in zip(options.target, exact, strict=True):
        if count := np.count_nonzero(groups):
            logging.getLogger("dasknw").warning(
                "`robust` stopped early for %r%s: half the rows or more are fitted exactly, so "
                "their residuals give no scale by which to judge the others.",
                name,
                f" in {count:,} of {len(groups):,} groups" if options.by else "",
            )


class _Residuals(NamedTuple):
    """Those of one block of training rows."""

    sizes: np.ndarray  # (targets, rows): absolute, and NaN for a row that is not used
    groups: np.ndarray  # each row's code, or empty without `by`
    factors: np.ndarray  # (targets, rows): those of the fit, or empty in the first
    ends: list[int]  # of each chunk's rows, after filters


@dataclass(frozen=True)
class _Sink:
    options: Regression
    encoder: Encoder
    robust: bool
    spill: Spill | None

    def __call__(self, index: int, chunks: Sequence[Chunk], results: list[Result]) -> Held:
        [result], options, targets = results, self.options, self.options.target
        rows, weighed = len(next(iter(result.values()))), targets * self.robust
        found = _Residuals(
            np.empty((len(targets), rows)),
            np.zeros(rows * bool(options.by), np.int64),
            np.empty((len(weighed), rows)),
            [],
        )
        names = *targets, *options.by, options.weight, *map(factor_column, weighed)
        step, end = max(READ_ROWS, 4 * self.encoder.encoding.most_labels), 0
        for chunk in chunks:
            for batch in chunk.read(list(dict.fromkeys(filter(None, names))), step):
                self._fill(found, slice(end, end := end + len(batch[targets[0]])), batch, result)
            found.ends.append(end)
        return _held(self.spill, index, found)

    @np.errstate(invalid="ignore", over="ignore")
    def _fill(self, found: _Residuals, part: slice, batch: Columns, result: Result) -> None:
        options, encoder, weighs = self.options, self.encoder, np.True_
        if options.weight:
            weight = numbers(batch[options.weight])
            weighs = (weight > 0) & (weight < np.inf)
        if options.by:
            groups = codes(encoder.variables.groups(batch), encoder.encoding.groups)
            found.groups[part] = np.fmax(groups, 0)
        for at, name in enumerate(options.target):
            y, sizes = numbers(batch[name]), found.sizes[at, part]
            fitted, status = (result[column_name(n, name, options)][part] for n in _FITTED)
            # As in Cleveland's program, a row whose window has lost all its weight fits itself.
            np.fmax(abs(y - fitted), 0, out=sizes)
            sizes[~(weighs & np.isfinite(y) & (status != MISSING_FEATURE))] = np.nan
            if self.robust:
                found.factors[at, part] = batch[factor_column(name)]


_FITTED = "prediction", "status"


def _held(spill: Spill | None, key: int, value: Any) -> Held:
    if spill is None:
        return partial(_itself, value)
    spill.send(0, lambda: ({key: value}, None))
    return lambda: spill.receive(key)[0]


def _itself(value: Any) -> Any:
    return value


class _Blocks:
    """Runs one fit at the training rows, and works on its residuals where they lie."""

    def __init__(self, plan: Plan, options: Regression) -> None:
        run, self.plan, self.targets = plan.run, plan, options.target
        self.in_files = not (isinstance(run.source, MemorySource) or run.source.one_chunk_per_task)
        here = bool(run.executor.shared_memory)
        self.executor = run.executor if here or self.in_files else Executor()
        self.spills = self.in_files and here and run.source.rows * len(self.targets) > _HELD_VALUES
        sink = _Sink(options, plan.routes[0].fit.encoder, run.model.robust, self._spill())
        self.refs: list[Ref] = execute(plan, sink, fetch=not self.in_files).values

    def _spill(self) -> Spill | None:
        return Spill() if self.spills else None

    def medians(self, target: int) -> np.ndarray:
        """Return each group's median absolute residual."""
        executor = self.executor
        selection = Selection.begun(self.plan.run.model.encoding.scale.centres.shape[1])
        while len(selection.open):
            shared = executor.share(selection)
            counts = (executor.submit(_histograms, ref, target, shared) for ref in self.refs)
            [found] = executor.gather([executor.reduce(Histograms.merged, counts)])
            selection = selection.after(found)
        return selection.medians

    def reweighed(self, plain: Run, medians: np.ndarray) -> Run:
        """Give the rows their new factors. A group whose median is NaN keeps those that it has."""
        executor, names = self.executor, list(map(factor_column, self.targets))
        shared, spill = executor.share(medians), self._spill()
        if not self.in_files:
            parts = executor.gather([executor.submit(_factors, ref, shared) for ref in self.refs])
            return with_factors(plain, dict(zip(names, np.hstack(parts), strict=True)))
        chunks: list[tuple] = []
        for ref, block in zip(self.refs, self.plan.blocks, strict=True):
            edits = executor.submit(_edits, ref, shared, names, spill, len(chunks))
            for at, chunk in enumerate(block):
                inner = chunk.chunk if self.plan.run.model.robust else chunk  # type: ignore[attr-defined]
                # The planner reads a few rows in this process, and needs no real factors.
                chunks.append((inner, partial(_ones, names), executor.submit(getitem, edits, at)))
        return _edited(plain, chunks)


def _histograms(residuals: Held, target: int, selection: Selection) -> Histograms:
    found = residuals()
    return selection.histograms(found.sizes[target], found.groups)


@np.errstate(over="ignore")
def _factors(residuals: Held, medians: np.ndarray) -> np.ndarray:
    found = residuals()
    factors = bisquare(
        found.sizes, medians[:, found.groups] if len(found.groups) else medians[:, :1]
    )
    np.copyto(factors, found.factors if len(found.factors) else 1.0, where=np.isnan(factors))
    return factors


def _edits(
    residuals: Held, medians: np.ndarray, names: list[str], spill: Spill | None, first: int
) -> list[Edit]:
    """Return an edit for each chunk of a block. `first` numbers the block's first chunk."""
    found, edits = residuals(), list[Edit]()
    for chunk, own in enumerate(np.split(_factors(lambda: found, medians), found.ends[:-1], 1)):
        parts = enumerate(np.split(own, range(READ_ROWS, own.shape[1], READ_ROWS), 1))
        pieces = [_held(spill, (first + chunk) << 20 | at, part.copy()) for at, part in parts]
        edits.append(partial(_from_pieces, names, pieces))
    return edits


def _from_pieces(names: list[str], pieces: list[Held], _: Columns, at: range) -> Columns:
    first, skipped = divmod(at.start, READ_ROWS)
    factors = np.hstack([piece() for piece in pieces[first : -(-at.stop // READ_ROWS)]])
    return dict(zip(names, factors[:, skipped : skipped + len(at)], strict=True))
