"""Numbers the distinct keys among rows, by hashing: cells of a grid, or identical features."""

import numpy as np

from dasknw.routes.compiler import FloatsIn, Indices, IndicesIn, Matrix, MatrixIn, compiled


def distinct(
    rows: np.ndarray,
    columns: np.ndarray,
    widths: np.ndarray | None = None,
    known: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's number, and the keys: the `known` ones first, then by first appearance.

    A key is a row's values in `columns`, each floored to a count of `widths` where that is not 0.
    """
    inverse = (
        np.zeros(len(columns)) if widths is None else (widths > 0) / np.where(widths, widths, 1)
    )
    return _distinct(
        rows, columns, inverse, np.empty((0, len(columns))) if known is None else known
    )


@compiled
def _distinct(
    rows: MatrixIn, columns: IndicesIn, inverse: FloatsIn, known: MatrixIn
) -> tuple[Indices, Matrix]:
    size, count = np.uint64(len(columns)), np.uint64(len(known))
    numbers, keys = (
        np.empty(len(rows), np.int64),
        np.empty((len(known) + len(rows) + 1, len(columns))),
    )
    for index in range(count):
        for column in range(size):
            keys[index, column] = known[index, column]
    bits, one = keys.view(np.uint64), np.uint64(1)
    row, shift = np.uint64(0), np.uint64(54)
    while row < len(rows):
        while one << (np.uint64(64) - shift) < 8 * count + 8:
            shift -= one
        table = np.zeros(one << (np.uint64(64) - shift), np.uint32)  # a key's number, plus one
        mask, stored, full = np.uint64(len(table) - 1), np.uint64(0), np.uint64(len(table) // 3)
        # A larger table is filled from the stored keys first, then from where the rows left off.
        while row < len(rows) and count < full:
            candidate = stored if stored < count else count
            if candidate == count:
                for column in range(size):
                    x = rows[row, np.uint64(columns[column])]
                    keys[count, column] = (
                        np.floor(x * inverse[column]) if inverse[column] else x
                    ) + 0.0
            mixed = np.uint64(0)
            for column in range(size):
                word = bits[candidate, column]
                mixed = (mixed ^ word ^ (word >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
                mixed ^= mixed >> np.uint64(29)
            slot = mixed * np.uint64(0xBF58476D1CE4E5B9) >> shift
            while table[slot]:
                differences = np.uint64(0)
                for column in range(size):
                    differences |= bits[table[slot] - one, column] ^ bits[candidate, column]
                if not differences:
                    break
                slot = (slot + one) & mask
            if not table[slot]:
                table[slot] = candidate + one
                stored += one
            if candidate == count:
                numbers[row] = table[slot] - one
                row, count = row + one, stored
    return numbers, keys[:count]


def merge_identical(rows: np.ndarray, keys: int) -> np.ndarray:
    """Add up the channels of rows with identical keys, if a sample shows that enough are."""
    if len(rows) < 4096:
        return rows
    columns = np.arange(keys)
    # Among 8 sqrt(n) random rows, about 32 repeat for each further copy that a typical row has.
    picks = np.unique(np.random.default_rng(0).integers(len(rows), size=int(8 * len(rows) ** 0.5)))
    if len(picks) - len(distinct(rows[picks], columns)[1]) < 24:
        return rows
    numbers, unique = distinct(rows, columns)
    return np.column_stack([unique, *(np.bincount(numbers, channel) for channel in rows.T[keys:])])
