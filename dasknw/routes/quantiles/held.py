"""Quantiles from one tree that holds all the rows, each by the quickest way that serves it."""

from dataclasses import replace

import numpy as np

from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.routes.pairwise.pairs import MOST_ROWS, rows_of_mass
from dasknw.routes.pairwise.tree import Tree
from dasknw.routes.quantiles import expansions
from dasknw.routes.quantiles.expansions import Cells, Expansion
from dasknw.routes.quantiles.search import SKIPPED, Search
from dasknw.routes.quantiles.selection import residuals_of, select
from dasknw.simd.lanes import LANES

_STATE_BYTES = 1 << 24
_WIDE_QUERIES = 64  # that are searched at a time


def answers(plain: Fit, tree: Tree, asked: Queries) -> np.ndarray:
    """Return (queries, targets x levels), for queries that are all live."""
    levels = np.array(plain.options.quantiles)
    found = np.full((len(asked.rows), plain.layout.targets * len(levels)), np.nan)

    def complete(work: Search | Expansion) -> None:
        while not work.done:
            (making := work.accumulator()).walk(tree)
            work = work.after(making.state)  # type: ignore[arg-type]
        assert work.found
        found[work.found[0]] = work.found[1]

    if expansions.serves(plain):
        cells = Cells.of(plain, asked)
        step = min(LANES, 1 + 2 * _STATE_BYTES // expansions.cell_bytes(plain))
        for start in range(0, len(cells.members), step):
            complete(Expansion.begun(cells.some(start, step)))
    left = np.isnan(found).any(axis=1)
    vast = rows_of_mass(plain, asked.rows) * 2 > MOST_ROWS  # so many would not be held at once
    wide, asked = [np.flatnonzero(left & vast)], replace(asked, live=np.flatnonzero(left & ~vast))
    for run in residuals_of(plain, asked, tree, SKIPPED, splits=False):
        select(run.spans, run.weights, run.values, levels, found)
        wide.append(run.spans[run.spans[:, 3] == 0, 0])
    left = np.concatenate(wide)
    for start in range(0, len(left), _WIDE_QUERIES):
        search = Search.begun(plain, asked, left[start : start + _WIDE_QUERIES], _STATE_BYTES)
        complete(replace(search, room=0))
    return found
