import base64
import logging
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import fsspec
import matplotlib
import naive
import numpy as np
import pandas as pd
import pytest
from support import prepare

import dasknw
from dasknw.report import page
from dasknw.report.slices import slices


class Page(HTMLParser):
    """A report's words, its elements, and the words in each of its charts."""

    def __init__(self, html):
        super().__init__()
        self.text, self.tags, self.charts = "", set(), []
        self.feed(html)

    def handle_data(self, data):
        self.text += re.sub(r"\s+", " ", data)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.text += " " * (tag == "td")
        if source := dict(attributes).get("src"):
            kind, _, content = source.partition(",")
            assert kind == "data:image/svg+xml;base64"
            svg = ElementTree.fromstring(base64.b64decode(content))
            self.charts.append([text.text for text in svg.iterfind(".//{*}text")])


@pytest.fixture
def train():
    rng = np.random.default_rng(8)
    x, z = rng.random((2, 400))
    return pd.DataFrame({"x": x, "z": z, "y": rng.normal(np.sin(6 * x) + z, 0.2)})


@pytest.fixture
def job(tmp_path, train):
    train.assign(y=train.y.mask(train.index < 7)).to_parquet(tmp_path / "train.parquet")
    pd.DataFrame({"x": [0.5, 0.6, 9, None]}).to_parquet(tmp_path / "query.parquet")
    files = {name: tmp_path / f"{name}.parquet" for name in ("train", "query")}
    places = {"output": tmp_path / "out", "report": tmp_path / "pages/report.html"}
    return files | places | {"target": "y", "features": "x", "bandwidth": 0.05}


def test_a_score_report_is_one_file_with_the_fit_and_the_counts(job):
    dasknw.score(**job)
    job["report"].write_text(job["report"].read_text() + "stale")
    dasknw.score(**job)
    assert list(job["report"].parent.iterdir()) == [job["report"]]
    report = Page(job["report"].read_text())
    assert not report.tags & {"script", "link", "a", "iframe"}
    assert re.search(r"ok +2 +50% +extrapolated +1 +25% +missing_feature +1 +25%", report.text)
    assert re.search(r"Skipped training rows +y +7 ", report.text)
    assert "stale" not in report.text
    [curve] = report.charts
    assert {"x", "y", "rows"} <= set(curve)


@pytest.mark.parametrize(("command", "charts"), [("tune", 2), ("diagnose", 4)])
def test_tuning_adds_its_curve_and_a_diagnosis_its_verdict(job, command, charts):
    facts = getattr(dasknw, command)(**job | {"bandwidth": "auto"})
    report = Page(job["report"].read_text())
    assert len(report.charts) == charts
    assert "bandwidth of x" in report.charts[-1]
    assert not [text for chart in report.charts for text in chart if "$" in text]
    assert f"x = {facts['bandwidth']['x']:.4g}" in report.text
    assert all(words in report.text for words in facts.get("warnings", []))
    assert facts.get("verdict", "Choosing the bandwidth") in report.text


def test_the_surface_and_its_slices_are_the_formula(train):
    options = {"target": "y", "features": ["x", "z"], "bandwidth": 0.1}
    training, [regression], _ = prepare(train, train, **options)
    drawn = slices(training, regression)
    assert [[axis.name for axis in fit.axes] for fit in drawn] == [["x", "z"], ["x"], ["z"]]
    for fit in drawn:
        grid = np.meshgrid(*(axis.values.to_numpy() for axis in fit.axes), indexing="ij")
        moved = {axis.name: at.ravel()[::37] for axis, at in zip(fit.axes, grid, strict=True)}
        query = pd.DataFrame(moved | {name: value.as_py() for name, value in fit.held.items()})
        expected = naive.score(train, query, interval=0.95, **options)
        for name in ("prediction", "lower", "upper"):
            assert fit.columns[name].ravel()[::37] == pytest.approx(expected[name], abs=1e-3)


def test_the_fit_covers_rows_that_no_query_reaches(job):
    x = np.arange(400.0)
    pd.DataFrame({"x": x, "y": x}).to_parquet(job["train"])
    pd.DataFrame({"x": [5.0]}).to_parquet(job["query"])
    far = job["train"].with_name("far.parquet")
    pd.DataFrame({"x": x + 600, "y": x}).to_parquet(far)
    assert dasknw.score(**job | {"train": [job["train"], far]})["train_files_read"] == 1
    assert "800" in Page(job["report"].read_text()).charts[0]


def test_names_and_labels_stay_text(job, train):
    x, y, kind = '<img src="x">$a_$', "</title><script>&amp;", "価格\x07"
    labels = np.where(train.z < 0.5, r"$\frac$", "<b>")
    pd.DataFrame({x: train.x, y: train.y, kind: labels}).to_parquet(job["train"])
    names = {"target": [y], "features": [x, kind], "bandwidth": {x: 0.05, kind: 0.1}}
    with matplotlib.rc_context({"text.usetex": True}):
        dasknw.diagnose(**job | names | {"query": ()})
    report = Page(job["report"].read_text())
    assert not report.tags & {"script"}
    assert rf"{y} by {x}, 価格\x07" in report.text
    assert {x, y} <= set(report.charts[2])
    assert {r"$\frac$", "<b>", r"価格\x07"} <= set(report.charts[3])


def test_times_and_groups_are_drawn_as_they_are(job, train):
    times = pd.Timestamp("2024-01-01", tz="Europe/Paris") + pd.to_timedelta(train.x * 300, "D")
    train.assign(x=times, year=np.where(train.z < 0.5, 2023, 2024)).to_parquet(job["train"])
    dasknw.tune(**job | {"by": "year", "bandwidth": "9d"})
    by_time, by_year = Page(job["report"].read_text()).charts
    assert {"x (Europe/Paris)", "Mar"} <= set(by_time)
    assert {"2023", "2024"} <= set(by_year)


@pytest.mark.parametrize(
    ("place", "complaint"),
    [
        ("notes.html", "a file that dasknw did not write"),
        ("folder", "is a folder"),
        ("notes.html/report.html", "leads through a file"),
        ("train.parquet", "overlaps train"),
        ("out/report.html", "overlaps output"),
    ],
)
def test_a_bad_place_is_refused_before_any_work(job, tmp_path, place, complaint):
    (tmp_path / "notes.html").write_text(notes := "<!doctype html>\n" + "Mine. " * 20)
    (tmp_path / "folder").mkdir()
    with pytest.raises(dasknw.InputError, match=complaint):
        dasknw.score(**job | {"report": tmp_path / place})
    assert (tmp_path / "notes.html").read_text() == notes
    assert not job["output"].exists()


def test_a_report_that_fails_loses_neither_the_result_nor_a_newcomers_file(
    job, monkeypatch, caplog
):
    def render_while_someone_takes_the_place(*arguments):
        job["report"].parent.mkdir()
        job["report"].write_text("mine")
        return "<p>"

    monkeypatch.setattr(page, "render", render_while_someone_takes_the_place)
    with caplog.at_level(logging.WARNING, "dasknw"):
        dasknw.score(**job)
    assert len(dasknw.read(job["output"])) == 4
    assert job["report"].read_text() == "mine"
    assert "was not written" in caplog.text


def test_a_report_in_an_object_store_holds_no_secret(job, s3):
    url, storage_options = s3
    for _ in range(2):
        dasknw.score(**job | {"report": f"{url}/r.html", "storage_options": storage_options})
    with fsspec.open(f"{url}/r.html", "rt", **storage_options) as file:
        html = file.read()
    assert len(Page(html).charts) == 1
    assert storage_options["key"] not in html
    assert storage_options["secret"] not in html


def captions(train, **options):
    options = {"target": "y", "features": [name for name in train if name != "y"]} | options
    training, [regression], _ = prepare(train, train, **options)
    drawn = slices(training, regression)
    held = {name: value for fit in drawn for name, value in fit.held.items()}
    return drawn, {name: v if isinstance(v, str) else v.as_py() for name, v in held.items()}


def test_captions_give_round_values_among_the_rows(train):
    side = np.sign(train.x - 0.5)  # two clusters, with their medians in the void between
    start = pd.Timestamp("2024-01-01").as_unit("ns")
    train = train.assign(x=train.x + 50 * side, z=train.z + 50 * np.sign(train.z - 0.5))
    train["t"] = start + pd.to_timedelta(np.random.default_rng(0).random(400) * 300, "D")
    _, held = captions(train, bandwidth={"x": 0.2, "z": 0.2, "t": "30d"})
    assert held["t"] == held["t"].normalize()
    assert all(held[name] == round(held[name], 2) for name in "xz")
    assert 0 < np.hypot(train.x - held["x"], train.z - held["z"]).min() < 0.1


@pytest.mark.parametrize("rows", [1, 3, 9])
def test_a_small_table_gives_no_row_away(rows):
    train = pd.DataFrame({"x": np.arange(rows), "z": 10 * np.arange(rows), "y": 1.0})
    assert set(captions(train, bandwidth=5)[1].values()) == {"a typical value"}


def test_only_the_value_that_would_single_out_a_row_goes_unsaid():
    train = pd.DataFrame({"x": np.arange(9), "adults": [1] + [2] * 8, "y": 1.0})
    train["room"] = ["single"] + ["double"] * 8
    _, held = captions(train, bandwidth={"x": 5, "adults": 1, "room": 0.1})
    assert held == {"x": "a typical value", "adults": 2, "room": "double"}


def test_rare_labels_and_the_latest_time_are_not_named(job, train):
    names, shops = [f"patient {i}" for i in range(400)], ["Corner"] + ["Mall"] * 199 + ["Web"] * 200
    train.assign(name=names, shop=shops, t=np.arange(400) + 7000).to_parquet(job["train"])
    widths = {"x": 0.05, "name": 0.5, "shop": 0.5}
    dasknw.tune(**job | {"features": list(widths), "bandwidth": widths, "past_only": "t"})
    report = Page(job["report"].read_text())
    words = report.text + str(report.charts)
    assert "Mall" in words
    assert not re.search("patient|Corner|7,?399", words)


def test_large_integers_are_drawn_where_they_are(train):
    train = train.assign(x=2**60 + (1e6 * train.x).astype(int)).drop(columns="z")
    [fit], _ = captions(train, bandwidth=3e4)
    x = (fit.axes[0].values.to_numpy() - 2**60) / 1e6
    assert fit.columns["prediction"] == pytest.approx(np.sin(6 * x) + 0.5, abs=0.3)


def test_a_daily_cycle_is_drawn_by_its_own_clock():
    t = pd.date_range("2024-07-01", periods=24 * 20, freq="h", tz="Asia/Tokyo")
    train = pd.DataFrame({"t": t, "y": 1.0 * (t.hour == 8)})
    [fit], _ = captions(train, periodic={"t": "1d"}, bandwidth="20min")
    peak = fit.axes[0].values[fit.columns["prediction"].argmax()].as_py()
    assert peak.hour + peak.minute / 60 == pytest.approx(8, abs=0.2)


def test_a_decaying_mean_has_a_report_though_it_has_no_features(job):
    dasknw.score(**job | {"features": [], "bandwidth": "auto", "half_life": {"x": 0.1}})
    assert "y by x" in Page(Path(job["report"]).read_text()).text


def test_quantiles_and_the_outcome_range_are_drawn_when_asked_for(job):
    dasknw.score(**job, quantiles=[0.05, 0.5, 0.95], interval=0.9)
    [curve] = Page(job["report"].read_text()).charts
    assert {"5% and 95%", "50%", "90% of outcomes"} <= set(curve)


def test_classes_share_a_chart_that_names_no_rare_one(job, train):
    labels = np.array(["a", "b", "c", "d"])[(4 * train.x).astype(int)]
    train.assign(y=["rare", *labels[1:]]).to_parquet(job["train"])
    dasknw.score(**job)
    [curves] = Page(job["report"].read_text()).charts
    assert {text for text in curves if text.startswith("y = ")} == {f"y = {c}" for c in "abcd"}


def test_a_coefficient_has_a_section_without_the_targets_quantiles(job, train):
    train.to_parquet(job["query"])
    dasknw.score(**job, regressors="z", quantiles=0.5, prefix="fitted_")
    report = Page(job["report"].read_text())
    assert "The coefficient of z" in report.text
    assert ["50%" in chart for chart in report.charts] == [False, True, True, False]
