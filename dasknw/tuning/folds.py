"""Edits the training rows as they are read: adds each one's fold, or hides some targets."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from dasknw.engine.run import Run
from dasknw.model.columns import Columns, arrow, numbers
from dasknw.model.variables import Variables
from dasknw.sources.edited import Edit, EditedChunk, EditedSource
from dasknw.tuning.sample import numbered_chunks
from dasknw.tuning.validation import Validation

FOLD = "\0fold"  # no user's column has this name
FOLD_FIELD = pa.field(FOLD, pa.float64())


def folded(run: Run, validation: Validation, hidden: np.ndarray | None) -> Run:
    """Give each row its fold or, if `hidden` lists folds, hide the rows of those."""
    edit: Edit = partial(_fold, validation)
    if hidden is not None:
        edit = partial(_hide, validation, run.model.variables, np.sort(hidden))
    return edited(run, edit, validation.reads, FOLD_FIELD)


def _fold(validation: Validation, batch: Columns, at: range) -> Columns:
    fold = validation.fold
    return {FOLD: fold(batch) if fold else np.arange(at.start, at.stop, dtype=float)}


def _hide(
    validation: Validation, variables: Variables, hidden: np.ndarray, batch: Columns, at: range
) -> Columns:
    """The engine skips a row that has no target."""
    if validation.fold:  # copies: the held-out rows are those with the least hashes
        rows = validation.fold(batch) <= hidden[-1]
    else:
        rows = hidden[slice(*np.searchsorted(hidden, [at.start, at.stop]))].astype(int) - at.start
    gaps, names = np.zeros(len(at), bool), batch.keys() & variables.target_columns
    gaps[rows] = True
    if variables.classes:
        return {
            name: arrow(batch[name]).take(pa.array(np.arange(len(at)), mask=gaps)) for name in names
        }
    return {name: np.where(gaps, np.nan, numbers(batch[name])) for name in names}


def edited(run: Run, edit: Edit, reads: Sequence[str] = (), *added: pa.Field) -> Run:
    """Apply `edit` to every batch. It needs the columns `reads`, and makes those `added`."""
    names = [field.name for field in added]
    chunks = [EditedChunk(*numbered, edit, reads, names) for numbered in numbered_chunks(run)[0]]
    source = EditedSource(run.source, chunks, added)
    return Run(replace(run.model, schema=source.schema), source, run.executor)
