"""Thirty nights with a cache, over a rolling window.

`auto` and `pruned` run jobs/nightly.toml, each night beside a run from nothing. `tomorrow` scores
the next day's rides, some with bad GPS fixes, and writes a report. `small` does so with fewer
rides, and `tuned` also leaves its bandwidths to the tuner.
"""

import datetime as dt
import shutil
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import field
import harness
import numpy as np
import pandas as pd
from harness import Row, Size, duration, ratio
from reads import rows_read

import dasknw
from dasknw.demo import lay_out

NIGHTS = 30
LAST_NIGHT = dt.date(2013, 12, 31)
WINDOW = 90  # days of rides
BAD_FIXES = [(0, 0), (-74.0, 40.7), (40.7, 74.0), (41.3, -73.9), (40.5, -74.25)]


def nights(route: str, size: Size) -> Iterator[Row]:
    count = max(2, round(NIGHTS * size(10**6) / 10**6))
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
        "Files read, later nights": f"{min(files[1:])} to {max(files[1:])}",
        "Cache, first night": f"{cache_sizes[0] / 1e3:,.0f} kB",
        "Cache, largest": f"{max(cache_sizes) / 1e3:,.0f} kB",
        "Worst gap to a run from nothing": f"{max(gaps):.0e}",
        "To the formula": f"{max(errors):.0e}",
    }


def rolled(rides: int, asked: int, **extra: Any) -> Iterator[dict[str, float]]:
    """Add a day of rides and score the next, night after night. Yield each night's figures."""
    options = field.tomorrow(1e-4, 0).options | {"target": "y"}
    window = [["day", ">=", f"{{date-{WINDOW}d}}"], ["day", "<", "{date}"]]
    first, days, sizes = field.START.item().date(), list[pd.DataFrame](), list[int]()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        places = {name: str(folder / name) for name in ("train", "query", "output", "cache")}
        for day in range(WINDOW + NIGHTS - 1):
            days.append(field.trips(rides, 0, 2 + day, (day, day + 1)))
            path = folder / f"train/day={first + dt.timedelta(day)}/rides.parquet"
            path.parent.mkdir(parents=True)
            days[-1].to_parquet(path)
            sizes.append(path.stat().st_size)
            if (night := day + 1 - WINDOW) < 0:
                continue
            query = field.trips(asked, 0, 1000 + day, (day + 1, day + 2)).drop(columns="y")
            query.loc[: len(BAD_FIXES) - 1, ["lat", "lon"]] = BAD_FIXES
            query.to_parquet(places["query"])
            dated = {"date": first + dt.timedelta(day + 1), "report": str(folder / "report.html")}
            start = time.perf_counter()
            with rows_read(folder / "train") as read:
                record = dasknw.score(**places, **options | extra, **dated, filters=window)
            seconds, error = time.perf_counter() - start, np.nan
            if night % 10 in (0, 9):  # the reference is slow
                train = pd.concat(days[-WINDOW:], ignore_index=True)
                fitted = options | ({"bandwidth": record["bandwidth"]} if extra else {})
                error = harness.frame_error(dasknw.read(places["output"]), train, query, **fitted)
            cache = sum(entry.stat().st_size for entry in (folder / "cache").rglob("*.dasknw"))
            yield {
                "afresh": not night or bool(record["tuning"] and not record["tuning"]["kept"]),
                "files": len(read),
                "recomputed": record["recomputed_queries"],
                "scoring": record["seconds"]["total"],
                "seconds": seconds,
                "cache": cache / sum(sizes[-WINDOW:]),
                "error": float(error),
            }


def tomorrow(rides: int, asked: int, size: Size, **extra: Any) -> Iterator[Row]:
    """A night starts afresh if it is the first, or if it tunes again."""
    figures = pd.DataFrame(rolled(size(rides), size(asked), **extra))
    for afresh in (True, False):
        own = figures[figures.afresh == afresh]
        yield {
            "Rides a day, queries": f"{size(rides):,}, {size(asked):,}{', tuned' * bool(extra)}",
            "Nights": f"{len(own)} {'afresh' if afresh else 'later'}",
            "Most files read": str(own.files.max()),
            "Most queries recomputed": f"{own.recomputed.max():,}",
            "Median time": duration(own.scoring.median()),
            "With the report": duration(own.seconds.median()),
            "Cache over data, at most": ratio(own.cache.max()),
            "Error": f"{own.error.max():.0e}",
        }


if __name__ == "__main__":
    cases = {route: partial(nights, route) for route in ("auto", "pruned")}
    cases |= {
        "tomorrow": partial(tomorrow, 110_000, 200_000),
        "small": partial(tomorrow, 5_000, 5_000),
        "tuned": partial(tomorrow, 5_000, 5_000, bandwidth="auto"),
    }
    harness.main(cases, __doc__)
