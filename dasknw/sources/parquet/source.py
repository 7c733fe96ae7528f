"""Parquet files as one table, planned from their footers alone."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import cache, partial
from math import inf
from typing import Any, cast

import numpy as np
import pyarrow as pa

from dasknw.errors import InputError
from dasknw.model.columns import plain
from dasknw.sources.base import Chunk, Source
from dasknw.sources.parquet.chunks import BATCH_BYTES, ParquetChunk, Recipe
from dasknw.sources.parquet.deletions import Deletions
from dasknw.sources.parquet.file_metadata import merged
from dasknw.sources.parquet.filters import EVERYTHING, Condition, Filter, operands
from dasknw.sources.parquet.footers import Footer, FooterReader
from dasknw.sources.parquet.layout import TableLayout, Variant
from dasknw.sources.parquet.levels import ascending, in_order, stored_levels
from dasknw.sources.parquet.members import Member, choose_files
from dasknw.sources.parquet.partitions import Partitions
from dasknw.sources.parquet.schemas import check_distinct, is_text
from dasknw.storage.files import DataFile
from dasknw.storage.listing import Listing
from dasknw.storage.requests import map_requests, redact

MAX_FILES = 500_000  # the client keeps a summary of each footer
GROUP_ROWS = 1 << 19  # a row group of the result ends at this many rows, or at BATCH_BYTES


class ParquetSource(Source):
    """The rows of the listed files that pass `filters`.

    Every footer is checked for `columns`. With `keep_all`, the other columns are given one
    schema too, so that `passthrough` can copy them. A partition key is text if the column is
    text in `like`, the other input's schema: the query folder month=10 must match one of 01 to 12.
    Otherwise the keys in `numbers` are numbers even if they are padded with zeros.
    """

    def __init__(
        self,
        listing: Listing,
        columns: Sequence[str],
        *,
        filters: Sequence[Any] = (),
        keep_all: bool = False,
        levels: bool = True,
        like: pa.Schema | None = None,
        numbers: Iterable[str] = (),
    ) -> None:
        wanted = Filter.parse(filters)
        labels = [field.name for field in like or () if is_text(plain(field.type))]
        urls = [file.url for file in listing.files]
        partitions = Partitions(urls, listing.root, labels, numbers)
        names = [*columns, *(condition.column for condition in wanted.conditions)]
        reader = FooterReader({name.casefold() for name in names}, keep_all)
        members = choose_files(
            listing, partitions, wanted, reader, partial(_check_count, listing, filters)
        )
        files, footers = [each.file for each in members], [each.footer for each in members]

        distinct: dict[tuple, Variant] = {}
        variants = []
        for each in members:
            variant = Variant(each.table or each.file.origin, each.footer.shape, *each.keys)
            variants.append(distinct.setdefault((id(each.footer.shape), each.keys), variant))
        layout = TableLayout(list(distinct.values()), partitions.type_of)
        for variant, column in itertools.product(distinct.values(), columns):
            layout.require(column, variant)
        check_distinct(columns, layout.key)
        used_field = cache(layout.used_field)
        fields = [used_field(column) for column in dict.fromkeys(columns)]
        self.passthrough_schema = pa.schema([])
        if keep_all:
            schema = layout.whole_schema(_index_matters(footers))
            notes = [(file.origin, f.metadata) for file, f in zip(files, footers, strict=True)]
            self.passthrough_schema = schema.with_metadata(merged(notes) | (schema.metadata or {}))
        if levels:  # only the training rows' levels count
            held = list(zip(files, variants, strict=True))
            fields = [_with_levels(field, layout, held) for field in fields]
        self.schema = pa.schema(fields)
        leveled = {field.name: field for field in fields}
        self.logical_types = layout.logical_types(self.passthrough_schema.names)

        @cache
        def recipe(variant: Variant, left: Filter) -> Recipe:
            for condition in left.conditions:
                layout.require(condition.column, variant)
                if not pa.types.is_null(kind := used_field(condition.column).type):
                    operands(condition, kind)  # a bad value is an error before any work
            tested = {each.column: used_field(each.column) for each in left.conditions}
            used = {name: layout.slot(f, variant) for name, f in (tested | leveled).items()}
            whole = (layout.slot(f, variant, decoded=False) for f in self.passthrough_schema)
            return Recipe(used, tuple(whole), self.passthrough_schema, left)

        self._parts = [
            _Part(each, recipe(variant, each.left))
            for each, variant in zip(members, variants, strict=True)
        ]
        self.tables = [table.snapshot for table in listing.tables.values()]
        self.rows = sum(part.rows for part in self._parts)
        self.files = [file.url for file in files]
        self.newest = datetime.fromtimestamp(max(file.modified for file in files), UTC)
        self._cuts: dict[int, tuple[ParquetChunk, ...]] = {}

    def chunks(self, rows: int) -> Sequence[ParquetChunk]:
        if rows not in self._cuts:  # each pass asks afresh, mostly for the last cut
            self._cuts = {rows: tuple(chunk for part in self._parts for chunk in part.cut(rows))}
        return self._cuts[rows]


def passthrough(chunks: Iterable[Chunk]) -> Iterator[pa.Table]:
    """Yield every column of these query chunks, in tables that each make a good row group."""
    held: list[pa.Table] = []
    rows = size = 0
    for table in (table for chunk in chunks for table in cast(ParquetChunk, chunk).read_whole()):
        held.append(table)
        rows, size = rows + len(table), size + table.nbytes
        if rows >= GROUP_ROWS or size >= BATCH_BYTES:
            yield pa.concat_tables(held)
            held, rows, size = [], 0, 0
    if rows:
        yield pa.concat_tables(held)


def _check_count(listing: Listing, filters: Sequence[Any], files: int) -> None:
    where = redact(", ".join(filter(None, [listing.root, *listing.tables]))) or "the input"
    if not files:
        raise InputError(
            f"No training row is left after `filters`: no partition of {where} passes "
            f"{list(filters)!r}. Check the filters and the date."
        )
    if files > MAX_FILES:
        raise InputError(
            f"There are {files:,} files in {where}, and the limit is {MAX_FILES:,}. "
            "Filter on a partition column, or compact them into larger files."
        )


def _with_levels(
    field: pa.Field, layout: TableLayout, files: Sequence[tuple[DataFile, Variant]]
) -> pa.Field:
    """Note an ordered column's levels, if the files settle their order."""
    if not getattr(field.type, "ordered", False):
        return field
    slots = [(file, variant, layout.slot(field, variant)) for file, variant in files]
    slots = [each for each in slots if each[2].stored and each[2].meaning.ordered]
    stored = [(file, variant.stored[slot.name]) for file, variant, slot in slots]
    remote = not all(file.local for file, _ in stored)
    lists = set().union(*map_requests(lambda each: stored_levels(*each), stored, remote))
    counts = [slot.meaning.categories for *_, slot in slots]
    levels = ascending(lists, plain(field.type), counts) if any(counts) else in_order(lists)
    noted = {"levels": json.dumps(levels)} if levels else {}
    return field.with_metadata((field.metadata or {}) | noted)


def _index_matters(footers: Sequence[Footer]) -> bool:
    """Whether range indexes must be written out: pandas numbers plain rows 0, 1, 2 by itself."""
    return any(
        not footer.index.default if footer.index else footer.shape.pandas.index_columns
        for footer in footers
        if footer.shape.pandas
    )


class _Part:
    """One file of the table."""

    def __init__(self, member: Member, recipe: Recipe) -> None:
        self.member, self.footer, self.recipe = member, member.footer, recipe
        sizes = np.array(self.footer.group_rows, np.int64)
        # A range index that is written out counts every row of the file.
        numbered = self.footer.index and self.footer.index.column in self.recipe.whole_schema.names
        if self.recipe.filter != EVERYTHING and not numbered:
            sizes *= self.recipe.filter.evaluate(self._may_hold)
        self._sizes = sizes.tolist()  # 0 for a row group that need not be read
        self.rows = sum(self._sizes)
        if member.deletions:
            self.rows = int(self._live(np.flatnonzero(sizes).tolist(), member.deletions).sum())

    def cut(self, rows: int) -> Iterator[ParquetChunk]:
        """Pack whole row groups into chunks, and split evenly those that are too large."""
        member, footer, first_row = self.member, self.footer, 0
        file = member.file, footer.digest, self.recipe, member.partition, footer.row_bytes
        stored = member.file.size / (sum(footer.group_rows) or 1)  # bytes for each row
        for run in _runs(footer.group_rows, rows):
            groups = tuple(group for group in run if self._sizes[group])
            total = sum(self._sizes[group] for group in groups)
            pieces = -(-total // rows)
            live = self._live(groups, member.deletions) if member.deletions else None
            for piece in range(pieces):
                start, stop = total * piece // pieces, total * (piece + 1) // pieces
                index = footer.index and footer.index.sliced(first_row + start, first_row + stop)
                gone = None if live is None else Deletions.of(live[start:stop])
                known = index, self._bounds(groups), (stop - start) * stored, gone, member.table
                if count := stop - start - (gone.count if gone else 0):
                    yield ParquetChunk(*file, groups, start, count, *known)
            first_row += sum(footer.group_rows[group] for group in run)

    def _live(self, groups: Sequence[int], deletions: Deletions) -> np.ndarray:
        """Flag the rows of these row groups that are not deleted."""
        starts, kept = np.cumsum([0, *self.footer.group_rows]), deletions.kept()
        parts = (kept[starts[group] : starts[group + 1]] for group in groups)
        return pa.chunked_array(parts, pa.bool_()).to_numpy()

    def _ranges(self, column: str) -> np.ndarray | None:
        slot = self.recipe.used[column]
        return self.footer.ranges.get(slot.name) if slot.stored else None

    def _may_hold(self, condition: Condition) -> np.ndarray:
        ranges, kind = self._ranges(condition.column), self.recipe.used[condition.column].field.type
        if ranges is None or pa.types.is_null(kind):
            return np.ones(len(self.footer.group_rows), bool)
        return condition.may_hold(kind, ranges[:, 0], ranges[:, 1])

    def _bounds(self, groups: Sequence[int]) -> dict[str, tuple[float, float]]:
        bounds = {}
        whole = self.recipe.filter == EVERYTHING and not self.member.deletions
        for column in self.recipe.used if whole else ():
            if (ranges := self._ranges(column)) is not None:
                found = [ranges[group].tolist() for group in groups]
                if all(-inf < low <= high < inf and nulls == 0 for low, high, nulls in found):
                    bounds[column] = min(each[0] for each in found), max(each[1] for each in found)
        return bounds


def _runs(sizes: Sequence[int], most: int) -> Iterator[range]:
    """Yield runs of consecutive items that total at most `most`, or else are one item."""
    first, total = 0, 0
    for at, size in enumerate(sizes):
        if total and total + size > most:
            yield range(first, at)
            first, total = at, 0
        total += size
    yield range(first, len(sizes))
