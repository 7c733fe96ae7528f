"""Choosing bandwidths when the training rows are streamed, and only a sample is held out."""

import dask.dataframe as dd
import naive
import numpy as np
import pandas as pd
import pytest
import support
from numpy.testing import assert_allclose
from test_tuning import tuned, wave

import dasknw
from dasknw.routes import choice
from dasknw.tuning import climb, holdout, sample
from dasknw.tuning.holdout import Holdout


@pytest.fixture
def small_memory(monkeypatch):
    """Treat a few thousand rows as too many to load."""
    for module in (sample, holdout, climb):
        monkeypatch.setattr(module, "MOST_ROWS", 1000)


def held(train, pieces, most=None, **options):
    options = {"target": "y", "features": ["x"], "bandwidth": 0.002} | options
    training, [options], _ = support.prepare(train, train, pieces, **options)
    found = Holdout(training, options, most=most)
    rows = pd.DataFrame({name: np.asarray(found.columns[name]) for name in options.train_columns})
    return found, rows, found.predict([options])[0]["prediction"]


def reference(train, rows, **options):
    return naive.score(train, rows, target="y", features=["x"], bandwidth=0.002, **options)


@pytest.mark.parametrize("validation", ["loo", None, "group:g"])
def test_a_held_out_row_skips_what_it_should(small_memory, validation):
    train = wave(1500).assign(g=np.arange(1500) % 7 + 2**60)
    train = pd.concat([train, train], ignore_index=True)
    found, rows, predictions = held(train, 5, validation=validation)
    assert not found.in_memory
    assert found.counts.tolist() == [2] * 1000
    for at in range(5):
        row = rows[at : at + 1]
        twins = train.index[train.x == row.x[at]]
        skipped = {"loo": twins[:1], None: twins}.get(validation)
        seen = train[train.g != row.g[at]] if skipped is None else train.drop(skipped)
        assert_allclose(predictions[at], reference(seen, row).prediction, atol=1e-7)


@pytest.mark.parametrize("more", [{}, {"half_life": {"t": 12}}, {"degree": 1}], ids=str)
def test_forward_validation_sees_only_the_past_when_every_route_is_priced(monkeypatch, more):
    monkeypatch.setattr(choice, "_OBVIOUS_PAIRS", 0)
    train = wave(1500).assign(t=np.arange(1500) // 30)  # each time is a step of its own
    options = {"target": "y", "features": ["x"], "bandwidth": 0.05, "past_only": "t"} | more
    _, rows, predictions = held(train, 5, validation="forward", **options)
    expected = naive.score(train, rows[-5:], **options).prediction
    assert_allclose(predictions[-5:], expected, atol=1e-7)


@pytest.mark.parametrize("copies", [1, 2])
def test_summaries_see_no_held_out_row(small_memory, copies):
    train = pd.concat([wave(3000)] * copies)
    _, rows, predictions = held(train, 4, most=10)
    assert len(rows) == pytest.approx(150, rel=0.1)
    seen = train[~train.x.isin(rows.x)]
    assert_allclose(predictions, reference(seen, rows).prediction, atol=1e-7)


def test_the_same_rows_are_held_out_in_any_layout(small_memory):
    train = wave(5000)
    shuffled = train.sample(frac=1, random_state=0)
    pd.testing.assert_frame_equal(held(train, 1)[1], held(shuffled, 9)[1])


def test_the_bandwidth_suits_all_rows_and_not_a_subsample():
    rows, noise = 400_000, 0.3
    train = wave(rows, noise)
    train["y"] += np.sin(40 * train.x) - np.sin(7 * train.x)
    choice = tuned(train, 3, degree=1)
    best = (noise**2 / (2 * np.sqrt(np.pi)) / (40**4 / 2) / rows) ** 0.2
    assert choice.held_out < rows / 10
    assert choice.bandwidth["x"] == pytest.approx(best, rel=0.3)


def test_detail_that_only_all_rows_can_show_is_found():
    train = wave(200_000, noise=1)
    train["y"] += 0.5 * np.sin(12_000 * train.x)
    assert tuned(train).bandwidth["x"] < 1e-4


def test_a_huge_table_is_read_a_few_times(small_memory, monkeypatch):
    monkeypatch.setattr(climb, "HUGE_ROWS", 0)
    reads, marked = [], holdout.Holdout.predict

    def counted(self, *args, **settings):
        reads.append(not self.in_memory)
        return marked(self, *args, **settings)

    monkeypatch.setattr(holdout.Holdout, "predict", counted)
    assert 0.003 < tuned(wave(20_000)).bandwidth["x"] < 0.03
    assert 1 <= sum(reads) <= 3


def test_files_a_cluster_and_dask_collections_agree(small_memory, cluster, tmp_path):
    train = wave(3000)
    job = {"train": support.write_parts(train, tmp_path / "train", 4), "target": "y"}
    expected = dasknw.tune(**job, features=["x"])["bandwidth"]
    assert dasknw.tune(**job, features=["x"], scheduler=cluster)["bandwidth"] == expected
    frame = dd.from_pandas(train, npartitions=3)
    for table in (frame, frame.persist(), frame.shuffle("x", shuffle_method="tasks")):
        assert dasknw.KernelRegressor().fit(table[["x"]], table.y).bandwidth_ == expected
