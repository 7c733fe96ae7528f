"""What a job asks of an input that has no files."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from dasknw.sources.base import Source

# A last column, in a chunk's only table, if `read` gives its rows in another order: their places.
PLACE = "\0read at"


class Unfiled(Source):
    """If its rows are to be written out, its chunks have `read_whole`, like those of Parquet."""

    passthrough_schema: pa.Schema  # of the tables that `read_whole` yields
    files: Sequence[str] = ()
    tables: Sequence[Any] = ()  # of Delta or Iceberg
    logical_types: Mapping[str, Any] = {}
