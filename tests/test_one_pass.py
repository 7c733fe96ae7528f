"""With given bandwidths the rows are read once, and a wrong guess costs only another read."""

import numpy as np
import pandas as pd
import pytest
from reads import rows_read
from support import assert_promise_kept

import dasknw

MODEL = {"target": "y", "features": ["x"], "bandwidth": 0.1}
SHOPS = {"features": ["x", "shop"], "bandwidth": {"x": 0.1, "shop": 0.3}}
FILES, ROWS = 8, 1000


@pytest.fixture
def few_held(monkeypatch):
    """Only the first and the last file fit in memory."""
    monkeypatch.setattr("dasknw.engine.one_pass._room", lambda *_: 2 * ROWS)


def reads(folder, edit=lambda at, rows: rows, run={}, keep=lambda rows: rows, **model):  # noqa: B006
    """Score, hold the result to the formula, and return how often the average row was read."""
    rng, days, model = np.random.default_rng(0), [], MODEL | model
    (folder / "train").mkdir()
    for at in range(FILES):
        x, shop = rng.random(ROWS), rng.choice(["b", "d"], ROWS)
        rows = {"x": x, "shop": shop, "y": np.sin(6 * x) + rng.normal(size=ROWS), "day": at + x}
        days.append(edit(at, pd.DataFrame(rows)))
        days[-1].to_parquet(folder / f"train/{at}.parquet")
    query = pd.DataFrame({"x": rng.uniform(0.1, 0.9, 30), "shop": list("abcde") * 6, "day": 9.0})
    query.to_parquet(folder / "query")
    job = {name: str(folder / name) for name in ("train", "query", "output")}
    with rows_read(folder / "train") as counts:
        record = dasknw.score(**job, **model, **run)
    train = keep(pd.concat(days, ignore_index=True))
    assert (record["train_rows"], record["train_files_read"]) == (len(train), FILES)
    result = dasknw.read(job["output"]).drop(columns=query.columns)
    assert_promise_kept(result, train, query, **model)
    return counts.total() / (FILES * ROWS)


def late_labels(at, rows):
    """The two halves of the table meet them in different orders, and no probe has them."""
    rows.loc[:99, "shop"] = "bacdzcab"[at]
    rows.loc[100:102, "shop"] = "bzzdaazb"[at]
    return rows


@pytest.mark.parametrize("model", [{}, {"neighbors": 20}])
def test_a_small_table_is_read_once_on_any_route(tmp_path, model):
    run = {"filters": [["y", "<", 1.0]]}
    assert reads(tmp_path, run=run, keep=lambda rows: rows[rows.y < 1], **model) == 1


@pytest.mark.parametrize("route", ["cells", "pruned"])
@pytest.mark.parametrize("model", [{}, {"by": ["shop"]}, SHOPS])
def test_labels_are_merged_by_value(tmp_path, few_held, monkeypatch, route, model):
    monkeypatch.setattr("dasknw.engine.one_pass.reading_tasks", lambda *_: 2)
    monkeypatch.setattr("dasknw.engine.plan.reading_tasks", lambda *_: 2)
    assert reads(tmp_path, late_labels, {"route": route}, **model) == 1


@pytest.mark.parametrize("route", ["cells", "auto"])
def test_recency_holds_though_a_later_row_is_found(tmp_path, few_held, route):
    def late(at, rows):
        return rows.assign(day=rows.day + 5.5 * (at == 2))

    model = {"past_only": "day", "half_life": {"day": 3}}
    assert reads(tmp_path, late, {"route": route}, **model) == 1


@pytest.mark.parametrize("route", ["cells", "pruned"])
@pytest.mark.parametrize(
    ("edit", "model"),
    [
        (lambda rows: rows.assign(y=rows.y.where(rows.x > 0.01, 9.97e36)), {}),
        (lambda rows: rows.assign(shop="a", y=rows.y + 1e9), {"by": ["shop"]}),
    ],
)
def test_a_wrong_guess_costs_another_read(tmp_path, few_held, route, edit, model):
    def third(at, rows):
        return edit(rows) if at == 2 else rows

    assert reads(tmp_path, third, {"route": route}, **model) >= 2


def test_workers_survey_and_sum_at_once(tmp_path, few_held, cluster, monkeypatch):
    monkeypatch.setattr("dasknw.engine.one_pass.make_plan", None)  # which a wrong guess would need
    reads(tmp_path, late_labels, {"route": "cells", "scheduler": cluster}, by=["shop"])
