"""Runs whose rows carry a column of robustness factors for each target."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from dasknw.engine.run import Run
from dasknw.engine.tasks import CHUNK_ROWS
from dasknw.executors.base import Ref
from dasknw.model.columns import Columns
from dasknw.model.robustness import factor_column
from dasknw.sources.base import Chunk, Source
from dasknw.sources.edited import Edit, EditedChunk, EditedSource
from dasknw.sources.memory import MemorySource

Factors = dict[str, np.ndarray]  # by `factor_column`
PLACE = "\0place"  # of each row of a sorted copy, among the rows as they came


def factor_columns(run: Run) -> list[str]:
    return list(map(factor_column, run.model.variables.targets))


def held_factors(run: Run) -> Factors:
    """Return any factors of rows that are in memory or in Dask collections, in the rows' order."""
    if not run.model.robust:
        return {}
    source, names = run.source, factor_columns(run)
    if isinstance(source, EditedSource):
        parts = [chunk.edit({}, range(chunk.rows)) for chunk in source.partitions]
        return {name: np.concatenate([part[name] for part in parts]) for name in names}
    columns = columns_of(source)
    factors = {name: np.empty(source.rows) for name in names}
    for name in names:
        factors[name][columns.get(PLACE, slice(None))] = columns[name]
    return factors


def with_factors(
    run: Run, factors: Factors, chunks: Sequence[Chunk] = (), sizes: Sequence[int] = ()
) -> Run:
    """The inverse of `held_factors`. For files, give their chunks and the rows that each yields."""
    if not factors:
        return run
    if isinstance(source := run.source, MemorySource):
        return carrying(run, MemorySource(columns_of(source) | factors))
    chunks = chunks or source.chunks(CHUNK_ROWS)
    ends = pairwise(accumulate(sizes or [chunk.rows for chunk in chunks], initial=0))
    parts = ({name: each[start:stop] for name, each in factors.items()} for start, stop in ends)
    edits = zip(chunks, (partial(_sliced, part) for part in parts), strict=True)
    return _edited(run, ((chunk, edit, None) for chunk, edit in edits))


def with_edits(run: Run, chunks: Iterable[tuple[Chunk, Ref]]) -> Run:
    """Give each chunk its factors by an `Edit` that workers hold.

    The planner reads a few rows in this process, and gets factors of 1.
    """
    ones = partial(_ones, factor_columns(run))
    return _edited(run, ((chunk, ones, sent) for chunk, sent in chunks))


def carrying(run: Run, source: Source) -> Run:
    """Return the run on this source, whose rows have the factors."""
    training, names = run.model.training, factor_columns(run)
    ones = _ones(names, {}, range(len(next(iter(training.sample.values())))))
    training = replace(training, sample={**training.sample, **ones})
    schema = pa.schema([*run.model.schema, *_fields(run)])
    model = replace(run.model, schema=schema, training=training, robust=True)
    return Run(model, source, run.executor, None, run.files_read)


def columns_of(source: Source) -> dict[str, Any]:
    """Return the whole columns of a source that is in memory."""
    [chunk] = source.chunks(source.rows)
    return dict(next(chunk.read(source.schema.names, source.rows)))


def _edited(run: Run, chunks: Iterable[tuple[Chunk, Edit, Ref]]) -> Run:
    names = factor_columns(run)
    edited = [EditedChunk(chunk, 0, edit, (), names, sent) for chunk, edit, sent in chunks]
    return carrying(run, EditedSource(run.source, edited, _fields(run)))


def _fields(run: Run) -> list[pa.Field]:
    return [pa.field(name, pa.float64()) for name in factor_columns(run)]


def _sliced(factors: Factors, _: Columns, at: range) -> Columns:
    return {name: each[at.start : at.stop] for name, each in factors.items()}


def _ones(names: Sequence[str], _: Columns, at: range) -> Columns:
    return dict.fromkeys(names, np.ones(len(at)))
