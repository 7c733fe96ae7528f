"""The demo: every departure from New York in 2013, as a small data lake, smoothed and forecast.

`flights.parquet` holds five columns of the nycflights13 data set by Hadley Wickham (CC0).
"""

import datetime as dt
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dasknw.batch.read import read
from dasknw.batch.score import score
from dasknw.batch.validate import validate
from dasknw.errors import InputError

SHIPPED = Path(__file__).parent
JOBS, CREDIT = ("flights.toml", "forecast.toml"), "CREDIT.txt"
HOURS = range(6, 22, 3)  # those that the demo prints


def run_demo(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """Run the demo's jobs. Return the surface's record, with samples and the backtest's record."""
    job, forecast = lay_out(Path(folder).expanduser())
    record = score(job)
    return record | {
        "job": str(job),
        "delay_by_hour": _sample(record["options"]["output"]),
        "forecast_job": str(forecast),
        "forecast": _departures(score(forecast)["options"]["output"]),
        "backtest": validate(forecast, query=(), output=None),
    }


def lay_out(folder: Path) -> list[Path]:
    """Write the data, unless an earlier demo has, and the job files, which it returns."""
    data, jobs = folder / "data", [folder / name for name in JOBS]
    if not (data / CREDIT).exists():
        if folder.is_file() or any(path.exists() for path in (data, *jobs)):
            raise InputError(
                f"{folder} is a file, or has its own data/, {' or '.join(JOBS)}. Name a new folder."
            )
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as draft:
            _write_data(Path(draft, "data"))
            Path(draft, "data").rename(data)
    for job in jobs:
        original = (SHIPPED / job.name).read_text()
        if job.exists() and job.read_text() != original:
            raise InputError(
                f"{job} has been edited, and the demo would overwrite it. "
                "Run it with `dasknw score`, delete it, or name a new folder."
            )
        job.write_text(original)
    return jobs


def _write_data(data: Path) -> None:
    flights = pq.ParquetFile(SHIPPED / "flights.parquet").read()
    departures = flights["departure"].to_numpy()
    days = departures.astype("M8[D]")
    hours = (departures - days) / np.timedelta64(1, "h")
    flights = flights.append_column("hour", pa.array(hours)).append_column(
        "day_of_year", pa.array((days - days[0]).astype(np.int16) + 1)
    )
    # The shipped rows are in order of departure.
    for day, start, count in zip(*np.unique(days, True, return_counts=True), strict=True):
        partition = data / "flights" / f"day={day}"
        partition.mkdir(parents=True)
        pq.write_table(flights.slice(start, count), partition / "part-0.parquet")

    day_of_year, hour = np.meshgrid(np.arange(1, 366), np.arange(5, 24, 0.25), indexing="ij")
    grid = pa.table({"day_of_year": day_of_year.ravel(), "hour": hour.ravel()})
    pq.write_table(grid, data / "grid.parquet")
    shutil.copyfile(SHIPPED / CREDIT, data / CREDIT)


def _sample(output: str) -> dict[str, list[float]]:
    """Return the delay on the 15th of each month, for every third hour."""
    surface = read(output).set_index(["hour", "day_of_year"])["prediction"]
    days = [dt.date(2013, month, 15).timetuple().tm_yday for month in range(1, 13)]
    return {f"{hour:02}:00": surface.loc[hour].loc[days].tolist() for hour in HOURS}


def _departures(output: str) -> dict[str, list[float]]:
    """Return the forecast, its range and the outcome for JFK's next flight, every third hour."""
    flights = read(output).query("origin == 'JFK'").dropna(subset="delay")
    chosen = flights.iloc[flights["hour"].searchsorted(HOURS)]
    shown = chosen.set_index("departure")[["prediction", "quantile_0.1", "quantile_0.9", "delay"]]
    return {f"{time:%H:%M}": row.tolist() for time, row in shown.iterrows()}
