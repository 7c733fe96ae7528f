"""The residuals of a fit at its own rows, their medians, and the factors that follow from both.

They stay in blocks: on a cluster's workers, in a temporary file, or beside rows that are in memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import getitem
from typing import Any, NamedTuple, cast

import numpy as np

from dasknw.engine.factors import factor_columns, with_edits, with_factors
from dasknw.engine.plan import Plan
from dasknw.engine.run import Run
from dasknw.engine.scoring import execute
from dasknw.engine.tasks import READ_ROWS
from dasknw.executors.base import Executor, Ref
from dasknw.executors.spill import Spill
from dasknw.model.columns import Columns, codes, numbers
from dasknw.model.encoder import Encoder
from dasknw.model.medians import Histograms, Selection
from dasknw.model.results import MISSING_FEATURE, Result, column_name
from dasknw.model.robustness import bisquare, factor_column
from dasknw.options import Regression
from dasknw.sources.base import Chunk
from dasknw.sources.edited import Edit, EditedChunk
from dasknw.sources.memory import MemorySource

Held = Callable[[], Any]  # returns a value, from memory or from a file

_HELD_VALUES = 1 << 22  # more residuals than this, of rows in files, go to a temporary file
_FITTED = "prediction", "status"


class _Block(NamedTuple):
    """The residuals of one block of training rows."""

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
        found = _Block(
            np.empty((len(targets), rows)),
            np.zeros(rows * bool(options.by), np.int64),
            np.empty((len(weighed), rows)),
            [],
        )
        names = *targets, *options.by, options.weight, *map(factor_column, weighed)
        end = 0
        for chunk in chunks:
            for batch in chunk.read(list(dict.fromkeys(filter(None, names))), READ_ROWS):
                self._fill(found, slice(end, end := end + len(batch[targets[0]])), batch, result)
            found.ends.append(end)
        return _held(self.spill, index, found)

    @np.errstate(invalid="ignore", over="ignore")
    def _fill(self, found: _Block, part: slice, batch: Columns, result: Result) -> None:
        options, encoder, weighs = self.options, self.encoder, np.ones(1, bool)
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


def _held(spill: Spill | None, key: int, value: Any) -> Held:
    if spill is None:
        return partial(_itself, value)
    spill.send(0, lambda: ({key: value}, None))
    return lambda: spill.receive(key)[0]


def _itself(value: Any) -> Any:
    return value


class Residuals:
    """Runs one fit at the training rows, and works on its residuals where they lie."""

    def __init__(self, plan: Plan, options: Regression) -> None:
        run, self.plan, targets = plan.run, plan, options.target
        self.in_files = not (isinstance(run.source, MemorySource) or run.source.one_chunk_per_task)
        here = bool(run.executor.shared_memory)
        self.executor = run.executor if here or self.in_files else Executor()
        self.spills = self.in_files and here and run.source.rows * len(targets) > _HELD_VALUES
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
        executor, names = self.executor, factor_columns(plain)
        shared, spill = executor.share(medians), self._spill()
        if not self.in_files:
            parts = executor.gather([executor.submit(_factors, ref, shared) for ref in self.refs])
            return with_factors(plain, dict(zip(names, np.hstack(parts), strict=True)))
        chunks: list[tuple[Chunk, Ref]] = []
        for ref, block in zip(self.refs, self.plan.blocks, strict=True):
            edits = executor.submit(_edits, ref, shared, names, spill, len(chunks))
            for at, chunk in enumerate(block):
                inner = cast(EditedChunk, chunk).chunk if self.plan.run.model.robust else chunk
                chunks.append((inner, executor.submit(getitem, edits, at)))
        return with_edits(plain, chunks)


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
