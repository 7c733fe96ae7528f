"""Counts the rows that this process reads from each Parquet file."""

from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from unittest.mock import patch

from dasknw.sources.parquet.cursor import Cursor


@contextmanager
def rows_read(folder):
    """Yield a counter of the rows decoded from each file under this folder, by its path there."""
    counts, take, lock = Counter(), Cursor.take, Lock()

    def counted(cursor, rows):
        batch, path = take(cursor, rows), Path(cursor.selection.file.url)
        if path.is_relative_to(folder):
            with lock:
                counts[str(path.relative_to(folder))] += len(batch)
        return batch

    with patch.object(Cursor, "take", counted):
        yield counts
