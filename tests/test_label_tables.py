"""A long list of labels is hashed once, however many batches are looked up in it."""

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from dasknw.model import label_tables
from dasknw.model.columns import codes


@pytest.mark.parametrize(
    ("type_", "spell"),
    [
        (pa.int64(), lambda n: n << 40),
        (pa.int64(), lambda n: 3 * n),
        (pa.large_binary(), lambda n: b"%d" % n if n else b""),
    ],
)
def test_codes_come_from_one_table_that_goes_with_its_list(monkeypatch, type_, spell):
    rng = np.random.default_rng(0)
    labels = [spell(int(n)) for n in rng.permutation(np.arange(-5000, 5000))]
    known, places = pa.array(labels, type_)[7:], {label: at for at, label in enumerate(labels[7:])}
    monkeypatch.setattr(label_tables, "_tables", tables := {})
    monkeypatch.delattr("pyarrow.compute.index_in")
    for _ in range(2):
        asked = [
            *(spell(int(n)) for n in rng.integers(-7000, 7000, 2000)),
            None,
            spell(0),
            *labels[:9],
        ]
        expected = [np.nan if label is None else places.get(label, -1) for label in asked]
        assert_array_equal(codes(pa.array(asked, type_)[3:], known), expected[3:])
        assert_array_equal(codes(pa.nulls(2, type_), known), [np.nan] * 2)
        assert len(tables) == 1
    del known
    assert not tables
