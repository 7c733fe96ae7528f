"""Which work a run can take from the cache, and under what keys.

An entry holds the work on one unit: some chunks, known by their fingerprints. A unit is used
again only if all its chunks are still there unchanged, so no entry can be stale.
"""

import copy
import hashlib
import logging
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from dasknw.cache.store import Cache, code_digest
from dasknw.engine.copies import MOST_SHARE, WORDS, CopiedChunk, can_copy, shape_of
from dasknw.engine.tasks import STREAM_ROWS, Assignment, cut
from dasknw.model.encoding import Encoding, continued
from dasknw.model.kernels import UserFunction
from dasknw.model.training_statistics import SAMPLE_ROWS, TrainingStatistics
from dasknw.options import Regression
from dasknw.routes.base import Route, SummaryRoute
from dasknw.sources.base import Chunk

_SPARE_BYTES = 256 << 20  # a cache this small may hold an entry for every chunk, whatever it costs
_SAVING = 24  # otherwise an entry covers rows of this many times its own size
_ENTRY_BYTES = 4096  # about what a chunk's survey takes, without its sample
# Of the room that copies leave in a cache as large as the training files, for summaries.
_SCORING_SHARE, _REPORT_SHARE = 0.65, 0.3


class Reuse:
    def __init__(self, cache: Cache, options: Regression, chunks: Sequence[Chunk]) -> None:
        self.cache = cache
        settings = [
            UserFunction.of(value) if callable(value) else value
            for value in (getattr(options, name) for name in Regression.model_fields)
        ]
        # Each table has its own namespace. Digits are dropped, so that dated paths share one.
        folder = chunks[0].table or chunks[0].origin.partition("=")[0].rpartition("/")[0]
        table = re.sub(r"\d+", "", folder)
        self._namespace = _digest(code_digest(), settings, table)
        self._copies = _digest(self._namespace, "copies")
        self.targets: tuple[str, ...] = ()  # once they are known: a new class changes every sum
        self._warned = self._reporting = False
        self._own, self._surveys = self._namespace, dict[str, None]()  # a report shares these
        self._begin()

    def _begin(self) -> None:
        self._used: set[str] = set()
        self._room: float | None = None  # bytes for summaries, once there are copies of the rows
        self._limit = math.inf  # bytes for everything, likewise
        self._roomed: dict[str, None] = {}  # the keys of the entries that take that room
        self._regions = 1  # of a summary, whose tasks share the threads
        self._unkept: set[str] = set()  # the chunks whose summaries have no room
        self._units: dict[float, list[tuple[Chunk, ...]]] = {}  # by the size of an entry

    def for_report(self) -> "Reuse":
        """Return one that shares the copies of the rows, and keeps its own work apart."""
        other = copy.copy(self)
        other._namespace, other._reporting = _digest(self._namespace, "report"), True
        other._warned = True  # the survey has named any file, and a report's queries are in none
        other._begin()
        return other

    def key(self, *parts: Any) -> str:
        self._used.add(key := f"{self._namespace}/{_digest(self.targets, *parts)}")
        return key

    def encoding(self, new: Encoding, training: TrainingStatistics) -> Encoding:
        self._surveys[key := self.key("encoding")] = None
        encoding = continued(self.cache.load(key), new, training)
        self.cache.store(key, encoding)
        return encoding

    @cached_property
    def _copy_sizes(self) -> dict[str, int]:
        return self.cache.sizes(self._copies)

    def copied(self, chunks: Sequence[Chunk], routes: Sequence[Route], memory: int) -> list[Chunk]:
        """Have chunks read from their copies, if the work is a summary or a report."""
        fit, shapes = routes[0].fit, {shape_of(route.fit) for route in routes}
        regions = [route.regions for route in routes if isinstance(route, SummaryRoute)]
        if len(shapes) > 1 or not (regions or self._reporting):
            return list(chunks)
        found, shape, sizes = list[Chunk](), _digest(*shapes), self._copy_sizes
        width = 8 * len(fit.options.train_columns)
        data = sum(chunk.stored_bytes for chunk in chunks)
        usual = 2 * SAMPLE_ROWS * width + _ENTRY_BYTES * len(chunks)  # for surveys of few labels
        own = self.cache.sizes(self._own)
        room = data - max(usual, sum(own.get(key, 0) for key in self._surveys))
        for chunk in chunks:
            if can_copy(chunk, fit, memory):
                key = f"{self._copies}/{_digest(shape, chunk.fingerprint)}"
                self._used |= {key, key + WORDS}
                most = min(MOST_SHARE * chunk.stored_bytes, width * chunk.rows)
                room -= sizes.get(key, most) + sizes.get(key + WORDS, 0)
                chunk = CopiedChunk(chunk, self.cache, key, fit)
            found.append(chunk)
        self._regions, self._limit = max(regions, default=1), data + usual
        self._room = max(room, 0) * (_REPORT_SHARE if self._reporting else _SCORING_SHARE)
        return found

    def units(
        self, chunks: Sequence[Chunk], entry_bytes: float, row_bytes: int, threads: int
    ) -> list[tuple[Chunk, ...]]:
        """Group chunks as earlier runs did where possible, and record the grouping at once."""
        if entry_bytes not in self._units:
            self._units[entry_bytes] = self._grouped(chunks, entry_bytes, row_bytes, threads)
        return self._units[entry_bytes]

    def _grouped(
        self, chunks: Sequence[Chunk], entry_bytes: float, row_bytes: int, threads: int
    ) -> list[tuple[Chunk, ...]]:
        """Chunks whose entry would not fit are summed again each night, from their copies."""
        key, left = self.key("units"), {chunk.fingerprint: chunk for chunk in chunks}
        places = {fingerprint: at for at, fingerprint in enumerate(left)}
        units: list[tuple[Chunk, ...]] = []
        for unit in self.cache.load(key) or ():
            kept = tuple(left.pop(fingerprint) for fingerprint in unit if fingerprint in left)
            if len(kept) == len(unit):
                units.append(kept)
            else:
                # A rolling window drops its oldest chunk next, so the oldest units are smallest.
                units += [kept[2**n - 1 : 2 ** (n + 1) - 1] for n in range(len(kept).bit_length())]

        def worth(some: Sequence[Chunk]) -> int:
            count = _rows(some) * row_bytes // (_SAVING * max(entry_bytes, 1))
            return math.ceil(count / threads) * threads or 1

        rest, spare, most = list(left.values()), _SPARE_BYTES // max(entry_bytes, 1), len(chunks)
        if self._room is not None:
            entry_bytes = max(entry_bytes, self.cache.load(self.key("entry bytes")) or 0)
            wanted = max(spare, worth(chunks) + 2 * len(chunks).bit_length())
            most = int(min(wanted, self._room // max(entry_bytes, 1)))
        if len(units) + len(rest) <= min(spare, most):
            units += [(chunk,) for chunk in rest]
        else:
            units += cut(rest, min(worth(rest), most or 1))
        units = _joined(sorted(units, key=lambda unit: places[unit[0].fingerprint]), most + 1)
        unkept = units.pop(int(np.argmin([*map(_rows, units)]))) if len(units) > most else ()
        self._unkept = {chunk.fingerprint for chunk in unkept}
        self.cache.store(key, [[chunk.fingerprint for chunk in unit] for unit in units])
        busy = math.ceil(_rows(unkept) / STREAM_ROWS / threads) * threads
        return units + cut(unkept, math.ceil(busy / self._regions))

    def keyed(
        self, assignment: Assignment, *work: Any, queries: Sequence[Chunk] = ()
    ) -> Assignment:
        """Give each unit the key of this work on it, or none if a file's version is in doubt."""
        asked = _digest([chunk.fingerprint for chunk in queries])
        keys = [
            self.key(work, asked, [chunk.fingerprint for chunk in unit])
            if self._cacheable([*unit, *queries]) and unit[0].fingerprint not in self._unkept
            else None
            for unit in assignment.units
        ]
        if work == ("survey",):
            self._surveys |= dict.fromkeys(filter(None, keys))
        elif self._room is not None:
            self._roomed |= dict.fromkeys(filter(None, keys))
        return replace(assignment, keys=keys, cache=self.cache)

    def _cacheable(self, chunks: Sequence[Chunk]) -> bool:
        unversioned = next((chunk for chunk in chunks if not chunk.cacheable), None)
        if unversioned and unversioned.fingerprint and not self._warned:  # a table has none
            self._warned = True
            logging.getLogger("dasknw").warning(
                "Work on %s and files like it is not cached: their store gives no version that "
                "must change with the contents, such as a strong ETag.",
                unversioned.origin,
            )
        return not unversioned

    def sweep(self) -> None:
        """Remove what this run did not use, and any entries that turned out too large to keep."""
        if self._roomed and self._room is not None:
            sizes, taken = self.cache.sizes(self._namespace), 0
            for key in self._roomed:
                if (taken := taken + sizes.get(key, 0)) > self._room:
                    self._used.discard(key)
            largest = max(sizes.get(key, 0) for key in self._roomed) * self._regions
            self.cache.store(self.key("entry bytes"), largest)  # so that later nights plan fewer
        self.cache.sweep(self._used)
        if self._limit < math.inf:  # a survey of many small groups can be larger than its rows
            sizes = self.cache.sizes(self._own) | self.cache.sizes(self._copies)
            excess = sum(sizes.values()) - self._limit
            for key in (key for key in self._surveys if key in sizes and excess > 0):
                self.cache.remove(key)
                excess -= sizes[key]


def _rows(chunks: Sequence[Chunk]) -> int:
    return sum(chunk.rows for chunk in chunks)


def _joined(units: list[tuple[Chunk, ...]], most: int) -> list[tuple[Chunk, ...]]:
    """Join the smallest neighbours until there are at most so many units."""
    sizes = np.array([*map(_rows, units)])
    while len(units) > most:
        at = int((sizes[:-1] + sizes[1:]).argmin())
        units[at : at + 2] = [units[at] + units[at + 1]]
        sizes = np.r_[sizes[:at], sizes[at] + sizes[at + 1], sizes[at + 2 :]]
    return units


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
