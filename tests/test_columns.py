"""What a column means, however its writer spelt it, in the estimator and in a job."""

import datetime as dt
import math
import struct
import uuid
from decimal import Decimal
from functools import partialmethod
from zoneinfo import ZoneInfo

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import support
from numpy.testing import assert_allclose
from pytest import approx

import dasknw
from dasknw import InputError, KernelRegressor
from dasknw.model.columns import instants
from dasknw.options.durations import seconds

NEAR_ZERO = 10 / (1 + math.exp(0.5))  # at the first of two rows that are one bandwidth apart
PAIR = [0.0, 10.0]
IDS = [uuid.UUID(int=n * 3**70) for n in (1, 2)]
both = pytest.mark.parametrize("way", support.INTERFACES)


def predict(way, x, y, query, **options):
    train = pd.DataFrame({"x": x, "y": y})
    result = support.score(
        way, train, pd.DataFrame({"x": query}), target="y", features=["x"], **options
    )
    return result.prediction.to_numpy(float)


def job(tmp_path, train, query, **options):
    """Score Arrow tables, or DuckDB queries, as files."""
    paths = {"train": tmp_path / "train.parquet", "query": tmp_path / "query.parquet"}
    for table, path in zip((train, query), paths.values(), strict=True):
        if isinstance(table, str):
            duckdb.sql(table).write_parquet(str(path))
        else:
            pq.write_table(table, path)
    dasknw.score(**paths, output=tmp_path / "out", target="y", **options)
    return dasknw.read(tmp_path / "out", ["prediction", "status"])


def objects(*values):
    return pd.Series(values, dtype=object)


def arrow_backed(values, type_=None):
    return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values, type_)))


@pytest.mark.parametrize(
    ("dtype", "step"),
    [
        *[("M8[10s]", "10s"), ("M8[h]", "1h"), ("M8[15m]", "15min"), ("M8[W]", "1w")],
        *[("M8[M]", "31d"), ("M8[Y]", "365d"), ("M8[2D]", "2d"), ("M8[3000ps]", "3ns")],
        *[("m8[10s]", "10s"), ("m8[D]", "1d"), ("m8[W]", "7d"), ("m8[25ms]", "25ms")],
        (">M8[s]", "1s"),
    ],
)
def test_numpy_times_count_their_own_unit(dtype, step):
    times = np.array([[0], [1], ["NaT"]], object).astype(dtype)
    for X in (times, np.array([[time] for time in times[:, 0]], object)):
        model = KernelRegressor(bandwidth=step).fit(X[:2], PAIR)
        assert_allclose(model.predict(X), [NEAR_ZERO, 10 - NEAR_ZERO, np.nan], atol=1e-6)


@pytest.mark.parametrize(
    ("values", "step"),
    [
        (objects(dt.date(2024, 1, 1), dt.datetime(2024, 1, 1, 5), None), "5h"),
        (objects(dt.date(1500, 1, 1), dt.date(1500, 1, 3), pd.NaT), 2),
        (objects(pd.Timestamp(5), pd.Timestamp(12), np.nan), "7ns"),
        (objects(pd.Timedelta(0), pd.Timedelta(1500), None), pd.Timedelta("1500ns")),
        (objects(dt.timedelta(0), dt.timedelta(minutes=90), pd.NA), "1h30m"),
        (objects(dt.time(8), dt.time(8, 30), None), np.timedelta64(3, "10m")),
        (objects(pd.Period("2024-01"), pd.Period("2024-02"), None), "31d"),
        (objects(Decimal("1.5"), 2, Decimal("Infinity")), 0.5),
        (objects(Decimal("1.5"), Decimal(2), Decimal("NaN")), 0.5),
        (objects(2**70, 2**71, None), 2.0**70),
        (pd.array([2**62, 2**62 + 1, None], "UInt64"), 1),
        (
            arrow_backed([(0, 1, 0), (0, 2, 3600 * 10**9), None], pa.month_day_nano_interval()),
            "25h",
        ),
        (arrow_backed(pd.Series(pd.PeriodIndex(["2024Q1", "2024Q2", None], freq="Q"))), "91d"),
        (arrow_backed([0, 86_400_000, None], pa.date64()), 1),
        (arrow_backed([0, 1, -(2**63)], pa.timestamp("s")), "1s"),
    ],
)
def test_other_spellings_of_times_and_numbers(values, step):
    X = pd.DataFrame({"x": values})
    with pytest.warns(UserWarning, match="Skipped"):
        model = KernelRegressor(bandwidth={"x": step}).fit(X, [*PAIR, 99])
    assert_allclose(model.predict(X), [NEAR_ZERO, 10 - NEAR_ZERO, np.nan], atol=1e-6)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.array([0, 1], "m8[M]"), "months or years"),
        (np.array([0, 1], "M8[ps]"), "nanoseconds"),
        (arrow_backed([(1, 0, 0), (2, 0, 0)], pa.month_day_nano_interval()), "months or years"),
        (objects(dt.datetime(2024, 1, 1), dt.datetime(2024, 1, 1, tzinfo=dt.UTC)), "zone"),
        (objects(pd.Period("2024-01"), pd.Period("2024-01-05")), "frequencies"),
        (objects(range(2), range(3)), "holds objects: range"),
        (objects([1], [2]), "holds list"),
        (objects({"a": "b"}, {"a": "c"}), "holds struct"),
        (pd.interval_range(0, 2), "pandas.interval"),
        (arrow_backed([[("a", 1)], []], pa.map_(pa.string(), pa.int8())), "holds map"),
    ],
)
def test_what_is_not_understood_is_refused(values, message):
    X = values[:, None] if isinstance(values, np.ndarray) else pd.DataFrame({"x": values})
    with pytest.raises(InputError, match=message):
        KernelRegressor().fit(X, PAIR)


@pytest.mark.parametrize("type_", ["TIMESTAMP", "TIMESTAMP_NS", "TIMESTAMPTZ", "DATE"])
def test_infinite_times_are_missing(tmp_path, type_):
    rows = "('-infinity', 500), ('2024-01-01', 0), ('2024-01-02', 10), ('infinity', 900)"
    table = f"SELECT t::{type_} AS t, y FROM (VALUES {rows}) v(t, y)"
    expected = [np.nan, NEAR_ZERO, 10 - NEAR_ZERO, np.nan]
    result = job(tmp_path, table, table, features=["t"], bandwidth="1d")
    assert_allclose(result.prediction, expected, atol=1e-6)
    assert result.status[0] == result.status[3] == "missing_feature"
    table = pa.table(duckdb.sql(table))
    with pytest.warns(UserWarning, match="2 in 't'"):
        model = KernelRegressor("1d").fit(table.select(["t"]), table["y"].to_numpy())
    assert_allclose(model.predict(table), expected, atol=1e-6)


@both
@pytest.mark.parametrize("hours", [24, 168])
@pytest.mark.parametrize("degree", [0, 1])
def test_a_period_follows_the_clock_of_the_training_column(way, hours, degree):
    times = pd.date_range("2023-03-20", periods=24 * 14, freq="h", tz="Europe/Berlin")
    y = np.cos(times.hour) + times.day_of_week
    asked = pd.DatetimeIndex(["2023-07-03 08:10", "2023-12-05 09:00", "2050-07-01 08:00"])
    options = {"bandwidth": "40min", "periodic": {"x": f"{hours}h"}, "degree": degree}
    options |= {"target": "y", "features": ["x"], "gradient": True}
    elsewhere = asked.tz_localize("Europe/Berlin").tz_convert("Asia/Tokyo").as_unit("s")
    train, query = pd.DataFrame({"x": times, "y": y}), pd.DataFrame({"x": elsewhere})
    result = support.score(way, train, query, **options)
    local = train.assign(x=times.tz_localize(None)), pd.DataFrame({"x": asked})
    support.assert_promise_kept(result, *local, **options)


def test_nanoseconds_that_span_centuries():
    times = np.array(["1700-01-01", "2020-01-01", "2020-01-02"], "M8[ns]")
    query = np.array(["1700-01-02", "2200-01-01"], "M8[s]")
    assert_allclose(predict("estimator", times, [-5, *PAIR], query, bandwidth="1d"), [-5, 10])


@both
def test_without_a_period_a_zoned_time_is_an_instant(way):
    times = pd.DatetimeIndex(["2023-03-26 01:30", "2023-03-26 03:30"], tz="Europe/Berlin")
    assert predict(way, times, PAIR, times[:1], bandwidth="1h") == approx(NEAR_ZERO)


@pytest.mark.parametrize(("unit", "tick"), [("s", 10**9), ("ms", 10**6), ("us", 10**3), ("ns", 1)])
def test_times_split_exactly_into_seconds_and_a_fraction(unit, tick):
    rng, second = np.random.default_rng(0), 10**9 // tick
    whole = (rng.integers(-(2**63), 2**63, 200) >> rng.integers(1, 64, 200)) // second * second
    ticks = np.r_[whole - 1, whole, whole + second // 4, 2**63 - 2, 2 - 2**63]
    found = instants(pa.array(ticks).view(pa.timestamp(unit)), gap=0.25)
    parts = [divmod(each * tick - 10**9 // 4, 10**9) for each in ticks.tolist()]
    assert list(zip(*found, strict=True)) == [(float(s), rest / 10**9) for s, rest in parts]


def test_times_of_several_zones_are_instants_without_a_clock():
    zones = [ZoneInfo("Europe/London"), ZoneInfo("Europe/Paris")]
    times = objects(*(dt.datetime(2024, 1, 1, tzinfo=zone) for zone in zones))
    assert predict("estimator", times, PAIR, times[:1], bandwidth="1h") == approx(NEAR_ZERO)
    with pytest.raises(InputError, match="several zones"):
        predict("estimator", times, PAIR, times, bandwidth="1h", periodic={"x": "1d"})


@both
def test_periods_of_different_frequencies_are_compared_as_times(way):
    months, day = pd.period_range("2024-01", periods=2, freq="M"), [pd.Period("2024-02-01")]
    assert predict(way, months, PAIR, day, bandwidth="31d") == approx(10 - NEAR_ZERO)


DAYS = [dt.date(1969, 12, 30), dt.date(1969, 12, 31)]


@both
@pytest.mark.parametrize(
    ("times", "query"),
    [
        (DAYS, pd.to_datetime(["1969-12-31 01:00", "1970-01-01 00:00"])),
        (pd.to_datetime(["1969-12-29 23:00", "1969-12-30 00:00"]), DAYS),
        (np.array([1, 2], "M8[s]"), np.array([2000, 2001], "M8[ms]")),
        (np.array([1999, 2000], "M8[ms]"), np.array([2, 3], "M8[s]")),
        (
            pd.period_range("2024-01", periods=2, freq="M"),
            pd.period_range("2024-02-29", periods=2, freq="D"),
        ),
        (np.uint64([2**62, 2**62 + 1]), np.uint64([2**62 + 1, 2**62 + 2])),
        (np.uint64([2**64 - 3, 2**64 - 2]), np.uint64([2**64 - 2, 2**64 - 1])),
        (np.int64([2**63 - 2, 2**63 - 1]), np.uint64([2**63 - 1, 2**63])),
        ([Decimal(2**62), Decimal(2**62 + 1)], np.int64([2**62 + 1, 2**62 + 2])),
    ],
)
def test_past_only_sees_what_has_ended(way, times, query):
    train, query = pd.DataFrame({"t": times, "x": 0.0, "y": PAIR}), pd.DataFrame({"t": query})
    options = {"target": "y", "features": ["x"], "past_only": "t", "bandwidth": 1}
    result = support.score(way, train, query.assign(x=0.0), **options)
    assert_allclose(result.prediction, [0, 5], atol=1e-9)


def test_past_only_refuses_periods_that_may_start_anywhere():
    periods = pd.period_range("2024-01", periods=2, freq="2M")
    with pytest.raises(InputError, match="periods of '2M'"):
        predict("estimator", periods, PAIR, periods, bandwidth="30d", past_only="x")


@both
@pytest.mark.parametrize(
    "levels",
    [["low", "mid", "high"], [90, 1, 2], [2.0, 0.5, 1.0], [*DAYS, dt.date(2000, 1, 1)]],
    ids=str,
)
@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.filterwarnings("ignore:The '(fastparquet|future.infer_string)' .* is deprecated")
def test_declared_categories_are_labels(way, levels, ordered, monkeypatch):
    if ordered and isinstance(levels[0], int | float):  # pyarrow's files hold no order for numbers
        write = partialmethod(pd.DataFrame.to_parquet, engine="fastparquet")
        monkeypatch.setattr(pd.DataFrame, "to_parquet", write)
    x, y = pd.Categorical(levels, levels, ordered), np.array([0.0, 10, 40])
    gaps = abs(np.arange(3) - np.arange(3)[:, None])
    weights = 0.5 ** (gaps if ordered else gaps > 0)
    got = predict(way, x, y, levels, bandwidth={"x": 0.5})
    assert_allclose(got, weights @ y / weights.sum(1), atol=1e-6)


def test_an_enum_is_ordinal_in_every_container():
    levels = ["low", "mid", "high"]
    enum = pl.DataFrame({"x": pl.Series(["high", "low"], dtype=pl.Enum(levels))})
    frame = pd.DataFrame({"x": pd.Categorical(["high", "low"], levels, ordered=True)})
    for X in (enum, enum.to_arrow(), frame, dd.from_pandas(frame, 2)):
        model = KernelRegressor({"x": 0.5}).fit(X, PAIR)
        assert_allclose(model.predict(pd.DataFrame({"x": levels})), [8, 5, 2], atol=1e-6)
    model = KernelRegressor({"x": 0.5}, categorical=["x"]).fit(enum, PAIR)
    assert model.predict(enum)[0] == approx(10 / 3)


@both
@pytest.mark.parametrize(
    ("labels", "query"),
    [
        (IDS, IDS),
        (IDS, [str(each).upper() for each in IDS]),
        ([str(each) for each in IDS], IDS),
        (IDS, [each.bytes for each in IDS]),
        (np.float32([0.1, 0.2]), [0.1, 0.2]),
        ([0.1, 0.2], np.float32([0.1, 0.2])),
        ([1, 2], [Decimal("1.0"), Decimal("2.0")]),
        ([Decimal(2**62), Decimal(2**62 + 1)], [2**62, 2**62 + 1]),
        ([2**62, 2**62 + 1], [Decimal(2**62), Decimal(2**62 + 1)]),
        (np.array([1, 2], "M8[s]"), np.array([1000, 2000], "M8[ms]")),
        (DAYS, pd.to_datetime(DAYS) + pd.Timedelta("5h")),
        (arrow_backed(pa.array([0, 7], pa.int8()).cast(pa.bool8())), [False, True]),
    ],
)
def test_labels_match_across_types(tmp_path, way, labels, query):
    train = pa.table({"g": pa.array(labels), "x": [0.0, 0.0], "y": PAIR})
    query = pa.table({"g": pa.array(query), "x": [0.0, 0.0]})
    if way == "files":
        got = job(tmp_path, train, query, features=["x"], by=["g"], bandwidth=1).prediction
    else:
        got = KernelRegressor(1, by=["g"]).fit(train.select(["g", "x"]), PAIR).predict(query)
    assert_allclose(got, PAIR)


def test_a_time_between_two_labels_is_neither():
    x, query = np.array([1, 2], "M8[s]"), np.array([1500], "M8[ms]")
    assert predict("estimator", x, PAIR, query, categorical=["x"], bandwidth={"x": 0.1}) == 5


def test_uuids_from_duckdb_name_groups_and_categories(tmp_path):
    table = (
        f"SELECT g::UUID AS g, 0 AS x, y FROM (VALUES ('{IDS[0]}', 0), ('{IDS[1]}', 10)) v(g, y)"
    )
    result = job(tmp_path, table, table, features=["x"], by=["g"], bandwidth=1)
    assert_allclose(result.prediction, PAIR)
    result = job(tmp_path, table, table, features=["g"], bandwidth={"g": 0.25})
    assert_allclose(result.prediction, [2, 8])
    X = pd.DataFrame({"g": IDS})
    assert_allclose(KernelRegressor({"g": 0.25}).fit(X, PAIR).predict(X), [2, 8])


def test_a_json_column_in_a_file_is_refused_however_few_its_values(tmp_path):
    table = pa.table({"x": pa.array(['{"a": 1}', '{"a": 2}'] * 9, pa.json_()), "y": range(18)})
    with pytest.raises(InputError, match="'x' holds JSON"):
        job(tmp_path, table, table, features=["x"], bandwidth={"x": 0})


FORTY = range(40)
FORTY_DAYS = pd.date_range("2024-01-01", periods=40)


@pytest.mark.parametrize(
    ("way", "values", "holds"),
    [
        ("files", [f"{n / 7:.3f}" for n in FORTY], "numbers as text"),
        ("files", [struct.pack("<BIdd", 1, 1, n, 0.1) for n in FORTY], "WKB geometry"),
        ("files", FORTY_DAYS.strftime("%Y-%m-%d"), "dates as text"),
        ("estimator", ["n/a", *(f"{n},5" for n in FORTY)], "numbers as text"),
        ("estimator", [str(n * n) for n in FORTY], "numbers as text"),
        ("estimator", [str(1_700_000_000 + n) for n in FORTY], "numbers as text"),
        *(
            ("estimator", FORTY_DAYS.strftime(form), "dates as text")
            for form in ("%Y-%m-%dT%H:%M:%SZ", "%d/%m/%Y", "%Y%m%d", "%Y-%m", "%b %d, %Y", "%B %Y")
        ),
        ("estimator", [day.ctime() for day in FORTY_DAYS], "dates as text"),
        *(
            ("estimator", [form.format(n) for n in FORTY], "times as text")
            for form in ("08:{:02}", "{}min", "1h {}m", "PT{}M", "{} days")
        ),
        ("estimator", [f"{n / 3:.2f} kg" for n in FORTY], "numbers with units"),
        ("estimator", [f"60.{n}, 25.1" for n in FORTY], "coordinates as text"),
        ("estimator", [f"POINT ({n} 1)" for n in FORTY], "geometry as text"),
        ("estimator", [struct.pack(">BIdd", 0, 1, n, 0.1) for n in FORTY], "WKB geometry"),
        ("estimator", [struct.pack("<III", 0, 0, n) for n in FORTY], "bytes that are not text"),
        ("estimator", arrow_backed([f'{{"a": {n}}}' for n in FORTY], pa.json_()), "JSON"),
        ("estimator", arrow_backed(["1", "2.5", "[3]"] * 9, pa.json_()), "JSON"),
    ],
)
def test_text_that_is_not_labels_is_refused_unless_listed(way, values, holds):
    y, options = np.arange(len(values)), {"bandwidth": {"x": 0}}
    with pytest.raises(InputError, match=f"'x' holds {holds}.*`categorical`"):
        predict(way, values, y, values, **options)
    means = pd.Series(y).groupby(list(values)).transform("mean")
    assert_allclose(predict(way, values, y, values, categorical=["x"], **options), means, atol=1e-6)


@pytest.mark.parametrize(
    "values",
    [
        [f"{n:03}" for n in FORTY],
        [str(94100 + n) for n in FORTY] * 2,
        [str(n) for n in FORTY] * 5,
        ["1", "2", "10"],
        ["1.9", "1.10", "2.0"] * 3,
        [f"10.0.0.{n}" for n in FORTY],
        [f"{row}{seat}" for row in range(1, 9) for seat in "ABCDEFGH"],
        ["may", "june", "north", "Zürich"],
        [b"a", b"b"],
    ],
)
def test_codes_are_labels(values):
    y = pd.factorize(np.array(values))[0]
    assert_allclose(predict("estimator", values, y, values, bandwidth={"x": 0}), y, atol=1e-6)


@pytest.mark.parametrize(
    "geo", [["lon", "lat"], ["pickupLng", "pickupLat"], ["Longitude", "b"], ["x", "y"]]
)
def test_longitude_listed_first_is_refused(geo):
    X = pd.DataFrame([[25.0, 60.1], [25.2, 60.0]], columns=geo)
    with pytest.raises(InputError, match="latitude first"):
        KernelRegressor("10km", geo=geo).fit(X, PAIR)
    assert KernelRegressor("10 metres", geo=geo[::-1]).fit(X, PAIR).predict(X) == approx(PAIR)


def test_a_feature_named_geo_beside_geo_is_refused():
    X = pd.DataFrame({"lat": [0.0, 1], "lon": [0.0, 1], "geo": ["a", "b"]})
    with pytest.raises(InputError, match="'geo' clashes"):
        KernelRegressor(geo=["lat", "lon"]).fit(X, PAIR)


def test_m_is_metres_beside_a_place_and_otherwise_minutes():
    X = pd.DataFrame({"t": np.arange(9).astype("M8[s]"), "lat": np.arange(9), "lon": 0})
    assert KernelRegressor("30m").fit(X[["t"]], X.lat).bandwidth_ == {"t": "30min"}
    widths = KernelRegressor("30m", geo=["lat", "lon"]).fit(X, X.lat).bandwidth_
    assert widths["geo"] == "30m" and widths["t"] != "30min"


def test_spellings_of_a_duration():
    same = "1h30m", "90 mins", "1.5 Hours", "1h 30min", "01:30:00", "0 days 01:30:00", "PT1H30M"
    assert {seconds(text) for text in (*same, "5.4e3s", "1 hour, 30 minutes")} == {5400}
    assert seconds("P1DT12H") == seconds("1 day, 12:00:00") == seconds("1D12H") == 129600
    for text in ("1M", "1MS", "P1M", "1mo", "1y", "1h30", "1:30", "-1h", "h", "", "P", "5km"):
        assert math.isnan(seconds(text)), text
