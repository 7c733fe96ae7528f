"""Thirty nights of jobs/nightly.toml with its cache, each beside a run from nothing."""

import datetime as dt
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import harness
import pandas as pd
from harness import Row, Size, verdict

import dasknw
from dasknw.demo import lay_out

TOL = 1e-8
LAST_NIGHT = dt.date(2013, 12, 31)


def nights(route: str, size: Size) -> Iterator[Row]:
    count = max(2, round(30 * size(10**6) / 10**6))
    dates = [LAST_NIGHT - dt.timedelta(days) for days in reversed(range(count))]
    files, gaps, errors, cache_sizes = [], [], [], []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        lay_out(folder / "demo")
        job = shutil.copytree(harness.ROOT / "jobs", folder / "jobs") / "nightly.toml"
        flights = pd.read_parquet(folder / "demo/data/flights").astype({"day": str})
        for date in dates:
            record = dasknw.score(job, date=date, route=route)
            dasknw.score(job, date=date, route=route, cache=None, output=folder / "afresh")
            cached, afresh = map(dasknw.read, [record["options"]["output"], folder / "afresh"])
            assert cached.status.equals(afresh.status)

            window = flights[flights.day.between(str(date - dt.timedelta(90)), str(date), "left")]
            model = {key: record["options"][key] for key in ("features", "by", "bandwidth")}
            spread = window.groupby("origin").delay.std().min()
            gaps.append(float(harness.error(cached.prediction, afresh.prediction, spread)))
            errors.append(
                float(harness.frame_error(cached, window, cached, target="delay", **model))
            )
            files.append(record["train_files_read"])
            entries = (folder / "demo/cache").rglob("*.dasknw")
            cache_sizes.append(sum(entry.stat().st_size for entry in entries))
    yield {
        "Nights": str(count),
        "Route": f"{route} ({record['route']})" if route == "auto" else route,
        "Files read, first night": str(files[0]),
        "Later nights": f"{min(files[1:])} to {max(files[1:])}",
        "Cache, first night": f"{cache_sizes[0] / 1e3:,.0f} kB",
        "Largest": f"{max(cache_sizes) / 1e3:,.0f} kB",
        "Worst gap to a run from nothing": f"{max(gaps):.0e}",
        "To the formula": f"{max(errors):.0e}",
        "Goal": verdict("within `tol`", max(gaps + errors) <= TOL),
    }


if __name__ == "__main__":
    harness.main({route: partial(nights, route) for route in ("auto", "pruned")}, __doc__)
