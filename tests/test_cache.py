import dataclasses
import os
import pickle
import time

import numpy as np
import pyarrow as pa
import pytest

from dasknw.cache import entries
from dasknw.cache.packing import packed, unpacked
from dasknw.cache.store import MOST_IDLE_NAMESPACES, Cache
from dasknw.model.sums import Sums
from dasknw.model.terms import Channel


@dataclasses.dataclass(frozen=True, slots=True)
class Totals:
    values: np.ndarray
    rows: int


@pytest.fixture(params=["folder", "s3"])
def cache(request, tmp_path):
    if request.param == "folder":
        return Cache(str(tmp_path / "cache"))
    url, storage_options = request.getfixturevalue("s3")
    return Cache(f"{url}/cache", storage_options)


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def present(cache, keys):
    return {key for key in keys if cache.load(key) is not None}


def round_trip(value, folder):
    Cache(str(folder)).store("aa/01", value)
    return Cache(str(folder)).load("aa/01")


def test_entries_are_stored_replaced_and_swept(cache):
    assert cache.load("aa/01") is None
    for key in ("aa/01", "aa/02", "bb/01"):
        cache.store(key, np.zeros(3))
    cache = pickle.loads(pickle.dumps(cache))
    cache.store("aa/01", np.arange(5.0))
    assert cache.load("aa/01").tolist() == [0, 1, 2, 3, 4]
    assert present(cache, ["aa/01", "aa/03", "bb/01"]) == {"aa/01", "bb/01"}

    cache.sweep({"aa/01"})
    assert present(cache, ["aa/01", "aa/02", "bb/01"]) == {"aa/01", "bb/01"}


@pytest.mark.parametrize(
    "array",
    [
        np.arange(12.0).reshape(3, 4),
        np.arange(12.0).reshape(3, 4).T,
        np.arange(12)[::5],
        np.zeros((0, 3), np.float32),
        np.array(True),
        np.array(["2013-01-01", "NaT"], "datetime64[ns]"),
        np.array(["a", "bc"]),
        np.array([["a", None]], object),
    ],
)
def test_arrays_come_back_ready_for_compiled_code(array, tmp_path):
    loaded = round_trip((b"odd", array), tmp_path)[1]
    np.testing.assert_array_equal(loaded, array, strict=True)
    assert loaded.flags.aligned
    assert loaded.flags.writeable


@pytest.mark.parametrize(
    "value",
    [
        {("a", 1): [2**70, -np.inf, 0.1, None, True, "é"], 2: {frozenset({b"x"})}},
        ["array", ["list", []]],
        np.float32(0.1),
        pa.array(["a", None, "c"])[1:],
        pa.array([], pa.timestamp("us", "UTC")),
        pa.chunked_array([[1], [2, None]]),
        pa.table({"label": pa.array(["a", "b", "a"]).dictionary_encode()}),
    ],
)
def test_values_come_back_equal(value, tmp_path):
    loaded = round_trip(value, tmp_path)
    assert type(loaded) is type(value)
    assert loaded == value


def test_only_records_of_dasknw_are_written_or_read(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match="cannot be cached"):
        round_trip(Totals(np.ones(2), 2), tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(entries, "RECORDS", (Totals,))
        Cache(str(tmp_path)).store("aa/01", Totals(np.ones(2), 2))
    assert Cache(str(tmp_path)).load("aa/01") is None

    sums, channel = round_trip((Sums(np.ones(2), [2]), Channel(2)), tmp_path)
    assert (type(sums), sums.values.tolist(), sums.powers) == (Sums, [1, 1], [2])
    assert (type(channel), channel) == (Channel, Channel(2))


def test_an_entry_of_other_code_is_absent(tmp_path, monkeypatch):
    assert round_trip(Channel(2), tmp_path) == Channel(2)
    monkeypatch.setattr("dasknw.cache.store.code_digest", lambda: "another release")
    assert Cache(str(tmp_path)).load("aa/01") is None


def test_any_damage_reads_as_absence(tmp_path):
    cache = Cache(str(tmp_path))
    cache.store("aa/01", np.arange(4.0))
    path = tmp_path / "aa/01.dasknw"
    whole = path.read_bytes()
    for place in range(len(whole)):
        for damaged in (
            whole[:place],
            whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :],
        ):
            path.write_bytes(damaged)
            assert cache.load("aa/01") is None
    (tmp_path / "aa/02.dasknw").write_bytes(whole)
    assert cache.load("aa/02") is None


def test_a_full_disk_leaves_the_old_entry_and_a_warning(tmp_path, caplog):
    resource = pytest.importorskip("resource")
    cache = Cache(str(tmp_path))
    cache.store("aa/01", "old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 24, limits[1]))
    try:
        cache.store("aa/01", np.zeros(1 << 22))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert cache.load("aa/01") == "old"
    assert files(tmp_path) == ["aa/01.dasknw"]
    assert "Could not write the cache" in caplog.text


def test_idle_namespaces_expire_and_other_files_stay(tmp_path):
    cache = Cache(str(tmp_path))
    for key in ("aa/01", "bb/01", "cc/01", "dd/01"):
        cache.store(key, 1)
    foreign = ["aa/notes.txt", "bb/02", "bb/deep/03.dasknw", "readme", "zz/01.dasknw"]
    for name in [*foreign, "aa/0-ff.dasknw", "aa/.ff.dasknw"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    cache.sweep({"aa/01"})
    for namespace in ("aa", "bb", "cc"):
        os.utime(tmp_path / namespace / "used.dasknw", (0, time.time() - 11 * 86400))

    cache.sweep({"aa/01"})
    kept = [f"{namespace}/{name}.dasknw" for namespace in ("aa", "dd") for name in ("01", "used")]
    assert files(tmp_path) == sorted(foreign + kept)
    assert not (tmp_path / "cc").exists()


def test_ever_new_options_do_not_fill_the_disk(tmp_path):
    cache = Cache(str(tmp_path))
    for namespace in range(2 * MOST_IDLE_NAMESPACES):
        cache.store(key := f"{namespace:04x}/01", namespace)
        cache.sweep({key})
    assert len(list(tmp_path.iterdir())) == MOST_IDLE_NAMESPACES + 1
    assert cache.load(key) == namespace


def test_a_broken_cache_warns_once(tmp_path, caplog):
    (tmp_path / "file").touch()
    cache = Cache(str(tmp_path / "file"))
    for key in ("aa/01", "aa/02"):
        cache.store(key, "value")
    assert caplog.text.count("Could not write the cache") == 1


def test_packed_rows_come_back_to_the_bit():
    rng, count = np.random.default_rng(0), 5000
    gaps, digits = rng.random(count) < 0.1, rng.integers(9, size=count, dtype=np.int32)
    columns = [
        *(pa.array(rng.normal(size=count).astype(kind)) for kind in ("f8", "f4", "f2")),
        pa.array(rng.integers(-(2**63), 2**63, count)),
        pa.array(rng.integers(2**64, size=count, dtype=np.uint64)),
        pa.array(rng.integers(10**6, size=count) * 1000, pa.timestamp("ms", "UTC")),
        pa.array(rng.choice([-np.inf, -0.1, 0.0, 5e-324], count)),
        pa.array(rng.choice(["a", "b"], count), mask=gaps),
        pa.array(digits.astype(np.int8) - 4),
        pa.array(digits, mask=gaps),
        pa.array(digits, pa.date32()),
        pa.array(digits).cast(pa.decimal128(12, 2)),
        *map(pa.array, (gaps, np.ones(count), [None] * count)),
    ]
    named = {str(at): column for at, column in enumerate(columns)}
    codings, words, ends = packed(named, np.array([1, 65, 2000, count]))
    middle = unpacked(codings, words[ends[0] : ends[2]], np.array([64, 1935]))
    assert middle == {name: column[1:2000] for name, column in named.items()}
    assert words.nbytes < 0.6 * sum(column.nbytes for column in columns)


def test_ranges_of_bytes_are_read_alone(cache):
    cache.store_bytes("aa/01-0", [b"0123", b"456789"])
    assert bytes(cache.load_bytes("aa/01-0", [(1, 3), (7, 10)])) == b"12789"
    assert not len(cache.load_bytes("aa/02-0", [(1, 3)]))
    assert (cache.sizes("aa"), cache.sizes("bb")) == ({"aa/01-0": 10}, {})
