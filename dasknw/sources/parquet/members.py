"""Chooses the files that may hold rows which pass a filter, and reads their footers."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dasknw.errors import InputError
from dasknw.sources.parquet.deletions import Deletions
from dasknw.sources.parquet.filters import Filter
from dasknw.sources.parquet.footers import Footer, FooterReader, digest
from dasknw.sources.parquet.partitions import Partition, Partitions
from dasknw.sources.parquet.skipping import in_partition, settle
from dasknw.storage.files import DataFile
from dasknw.storage.listing import Listing, Table, natural_order
from dasknw.storage.requests import map_requests, redact
from dasknw.storage.snapshots.base import Snapshot
from dasknw.storage.snapshots.opening import reading


class Member(NamedTuple):
    """A file of an input."""

    file: DataFile
    footer: Footer
    left: Filter  # what its partition does not settle
    partition: Partition  # text if folders spell it, and values if a table's log does
    keys: tuple[tuple[str, ...], tuple[str, ...]] = (), ()  # of its folders: see `Variant`
    table: str = ""  # the folder of its Delta or Iceberg table
    deletions: Deletions | None = None


def choose_files(
    listing: Listing,
    partitions: Partitions,
    wanted: Filter,
    reader: FooterReader,
    check_count: Callable[[int], None],
) -> list[Member]:
    """Return the plain files, and then those of each table."""
    chosen = {table.snapshot: _unsettled(table, wanted) for table in listing.tables.values()}
    others = sum(map(len, chosen.values()))
    misfiled: set[str] = set()  # keys whose folders the files contradict, and so cannot prune
    while True:
        lefts = partitions.settle(wanted, ignoring=misfiled)
        unsettled = [at for at, left in enumerate(lefts) if left]
        check_count(len(unsettled) + others)
        files = [listing.files[at] for at in unsettled]
        footers = map_requests(reader, files, remote=not all(file.local for file in files))
        misfiled.update(name for footer in footers for name in footer.misfiled)
        if not misfiled or partitions.settle(wanted, ignoring=misfiled) == lefts:
            break
    members = []
    for at, file, footer in zip(unsettled, files, footers, strict=True):
        keys = partitions.inner_keys[at], tuple(partitions.values[at])
        members.append(Member(file, footer, lefts[at], partitions.values[at], keys))
    for table, left in chosen.items():
        members += _of_table(table, left, reader)
    for origin, count in Counter(each.file.origin for each in members if chosen).items():
        if count > 1:
            raise InputError(f"The file {origin} would count twice. Name its table only once.")
    return members


def _unsettled(table: Table, wanted: Filter) -> dict[int, Filter]:
    """Return what is left of the filter for each file that it leaves, by the file's number."""
    snapshot = table.snapshot
    asked = set().union(*(in_partition(snapshot, each) for each in table.partitions))

    def order(at: int) -> tuple:
        partition, age = snapshot.order[at]
        return natural_order(str(partition)), age, natural_order(snapshot.files[at].url)

    lefts = settle(snapshot, wanted)
    return {at: lefts[at] for at in sorted((at for at in asked if lefts[at]), key=order)}


def _of_table(table: Snapshot, lefts: dict[int, Filter], reader: FooterReader) -> list[Member]:
    def member(at: int) -> Member:
        file, constants, deletions = table.files[at], table.constants[at], None
        footer = reader(file, table)
        if (positions := deleted(at)) is not None:
            kept = np.ones(sum(footer.group_rows), bool)
            kept[positions] = False
            deletions = Deletions.of(kept)
        # The same bytes give other rows if the log says other things of them.
        logged = file.version, constants, deletions, reader.sources(footer)
        file = replace(file, version=digest(repr(logged).encode()))
        return Member(file, footer, lefts[at], constants, table=where, deletions=deletions)

    where = redact(table.location)
    with reading(table.name, table.storage_options):
        deleted = table.deleted(list(lefts))
        return map_requests(member, list(lefts), not all(table.files[at].local for at in lefts))
