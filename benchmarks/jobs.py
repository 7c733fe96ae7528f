"""Jobs as users bring them, fit and predict, beside the fastest peer and at a tenth of the size."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import field
import harness
from harness import Row, Size, Timing, duration, megabytes, ratio

from dasknw import KernelRegressor

KEOPS_QUERIES = 400  # its time for the rest is scaled from these
NAMED = "city", "globe", "rides", "tomorrow", "fleet", "loess", "nearest", "tail", "sales"
RACES: dict[str, tuple[str, dict[str, Any]]] = {  # the job, and further options
    **{name: (name, {}) for name in NAMED},
    "loess-robust": ("loess", {"robust": 3}),
    "tail-inverse": ("tail", {"kernel": "inverse"}),
    "tail-inverse-square": ("tail", {"kernel": "inverse_square"}),
}


def timed(job: field.Job, least: int = 3) -> Timing:
    rows, queries = (table.drop(columns="y") for table in (job.train, job.query))

    def run() -> Any:
        return KernelRegressor(**job.options).fit(rows, job.train.y).predict(queries)

    return harness.measure(run, least=least)


def race(case: str, size: Size) -> Iterator[Row]:
    name, options = RACES[case]
    scale = size(10**7) / 10**7
    jobs = (field.JOBS[name](share * scale, harness.SEED) for share in (0.02, 0.1, 1))
    least, small, job = (each._replace(options=each.options | options) for each in jobs)
    tenth, ours = timed(small), timed(job)
    # Refits weigh every pair of rows on the direct route, so their errors come from a smaller job.
    checked = least if options.get("robust") else job
    spots = slice(len(checked.query) // 32, None, len(checked.query) // 16)
    pairs = checked._replace(
        query=checked.query[spots], options=checked.options | {"route": "direct", "tol": 0}
    )
    error = partial(harness.error, exact=timed(pairs, least=1).value, deviation=job.train.y.std())
    row = {
        "Job": f"{case}: {len(job.train):,} rows, {len(job.query):,} queries",
        "Time": duration(ours.seconds),
        "Over a tenth": ratio(ours.seconds / tenth.seconds),
        "Error": error((ours if checked is job else timed(checked, least=1)).value[spots]),
        "Added memory": megabytes(ours.memory),
    }
    if name not in field.PEERS:
        yield row | dict.fromkeys(("Peer", "Its time", "Its error", "Faster by"), "")
        return
    peer, most = field.PEERS[name], KEOPS_QUERIES if name == "tail" else None
    asked = job._replace(query=job.query[:most])
    theirs = harness.measure(lambda: peer(asked), budget=0)
    seconds = theirs.seconds * len(job.query) / len(asked.query)
    yield row | {
        "Peer": harness.peer_name(peer.__name__.strip("_"), len(job.query), most),
        "Its time": duration(seconds),
        "Its error": ""
        if most
        else error((theirs.value if checked is job else peer(checked))[spots]),
        "Faster by": ratio(seconds / ours.seconds),
    }


def tuned(rows: int, size: Size) -> Iterator[Row]:
    job = field.sales(size(rows) / 2e6, harness.SEED)
    given = timed(job, least=2)
    auto = timed(job._replace(options=job.options | {"bandwidth": "auto"}), least=2)
    given_error, auto_error = (
        (each.value - job.query.y).pow(2).mean() ** 0.5 for each in (given, auto)
    )
    yield {
        "Tuned job": f"sales: {len(job.train):,} rows, {len(job.query):,} queries",
        "Time": duration(auto.seconds),
        "RMSE": f"{auto_error:.4f}",
        "Added memory": megabytes(auto.memory),
        "With given bandwidths": duration(given.seconds),
        "Their RMSE": f"{given_error:.4f}",
        "Over that time": ratio(auto.seconds / given.seconds),
    }


if __name__ == "__main__":
    cases = {case: partial(race, case) for case in RACES}
    cases |= {"tuned-30k": partial(tuned, 30_000), "tuned-2M": partial(tuned, 2_000_000)}
    harness.main(cases, __doc__)
