"""The task of a single pass: it describes each batch, and adds it to provisional sums."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dasknw.engine.describing import Describer
from dasknw.engine.tasks import READ_ROWS, Partial, States
from dasknw.model.columns import Columns, codes
from dasknw.model.encoder import Encoder, Queries
from dasknw.model.encoding import Encoding, Labels
from dasknw.model.training_statistics import TrainingStatistics
from dasknw.routes.base import Accumulator
from dasknw.sources.base import Chunk
from dasknw.sources.memory import MemorySource

_SURVEY, _SUMS = 0, 1  # the keys of a task's states


@dataclass(frozen=True)
class _Summed:
    """Sums, and an encoder with their codes. A summary may have met labels that others have not."""

    encoder: Encoder
    states: States

    def merged(self, other: "_Summed") -> "_Summed":
        encoder, theirs = _grown(self.encoder, other.encoder.encoding.tables), other.states
        if recoding := _recoding(other.encoder, encoder):
            theirs = {at: summary.recoded(recoding) for at, summary in theirs.items()}
        return _Summed(encoder, Partial(self.states).merged(Partial(theirs)).states)


def _grown(encoder: Encoder, labels: Labels) -> Encoder:
    encoding = encoder.encoding.grown(labels)
    if encoding is encoder.encoding:
        return encoder
    return replace(encoder, encoding=encoding, scale=encoding.scale)


def _recoding(old: Encoder, new: Encoder) -> dict[int, np.ndarray]:
    """Return the new code for each old one, by the column of the rows, wherever any differs."""
    before, after, layout = old.encoding, new.encoding, old.layout
    found = {
        column: codes(before.labels[feature.name], after.labels[feature.name])
        for column, feature in zip(layout.discrete, old.discrete[: layout.categories], strict=False)
    }
    found |= {layout.group: codes(before.groups, after.groups)} if layout.grouped else {}
    return {at: each for at, each in found.items() if (each != np.arange(len(each))).any()}


class _Adder:
    """Collects pieces of rows, and encodes and adds them a batch at a time."""

    def __init__(self, takers: list[tuple[Encoder, Accumulator]], batch: int, grows: bool) -> None:
        self._takers, self._batch, self._grows = takers, batch, grows
        self._pieces: list[Columns] = []
        self._rows = 0

    def add(self, rows: Columns, found: TrainingStatistics) -> None:
        if self._grows:
            labels = Labels(found.labels, found.groups)
            self._takers = [(_grown(encoder, labels), taker) for encoder, taker in self._takers]
        for piece in MemorySource(rows).chunks(min(self._batch, READ_ROWS)):
            self._pieces += piece.read(list(rows), piece.rows)
            self._rows += piece.rows
            if self._rows + READ_ROWS // 2 >= self._batch:
                self._flush()

    def _flush(self) -> None:
        pieces, self._pieces, self._rows = self._pieces, [], 0
        with np.errstate(all="ignore"):  # rows that the guess does not suit may overflow
            for encoder, taker in self._takers if pieces else ():
                rows = encoder.rows(pieces)
                if encoder.layout.grouped and not self._grows:  # no query is in another group
                    rows = rows.compress(rows[:, encoder.layout.group] >= 0, axis=0)
                taker.add(rows)

    @property
    def summed(self) -> _Summed:
        self._flush()
        states = {at: taker.state for at, (_, taker) in enumerate(self._takers)}
        return _Summed(self._takers[0][0], states)


def survey_and_add(
    chunks: Sequence[Chunk],
    describer: Describer,
    routes: list[Any],
    queries: list[Queries] | None,
    region: int,
    batch: int,
) -> States:
    """Sum pairs for these queries or, without any, make the only route's summary of a region."""
    if queries is None:
        [route] = routes
        adder = _Adder([(route.encoder, route.summariser(region))], route.batch(batch), True)
    else:
        pairs = zip(routes, queries, strict=True)
        adder = _Adder([(r.fit.encoder, r.accumulator(asked)) for r, asked in pairs], batch, False)
    return describer.states(chunks, adder.add) | {_SUMS: adder.summed}


def findings_of(done: Partial) -> tuple[Partial, Encoding]:
    """Return the survey, and the encoding of the sums."""
    survey = {at: state for at, state in done.states.items() if at == _SURVEY}
    return replace(done, states=survey), done.states[_SUMS].encoder.encoding


def sums_of(done: Partial) -> Partial:
    return Partial(done.states[_SUMS].states)
