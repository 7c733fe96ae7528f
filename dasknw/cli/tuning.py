"""What `dasknw tune` prints. It is all TOML, so any part can be pasted into a job file."""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from dasknw.cli.summaries import Facts

_VALIDATIONS = {
    "loo": "leaving one row out",
    "copies": "leaving out one row and its copies",
    "forward": "predicting later rows from earlier ones",
    "aicc": "fitting every row",
}
_CURVE_POINTS = 11
_BAR = 30


def summary(facts: Facts) -> str:
    how = _VALIDATIONS.get(facts["validation"], "leaving out one group")
    lines = [
        f"{name} = {_table(facts[name])}" for name in ("bandwidth", "half_life") if facts[name]
    ]
    if facts["neighbors"]:
        lines.append(f"neighbors = {facts['neighbors']}")
    if facts["options"]["degree"] == "auto":
        lines.append(f"degree = {facts['degree']}")
    lines += [
        "",
        f"# {facts['measure']} {float(facts['score']):.6g}, {how}, "
        f"on {facts['held_out']:,} of {facts['train_rows']:,} rows.",
    ]
    for name, points in groupby(facts["curve"], lambda point: point["feature"]):
        lines += ["#", f"# {_key(name):>14}  score", *_curve(list(points))]
    return "\n".join(lines)


def _curve(points: list[dict[str, Any]]) -> Iterator[str]:
    """Draw some of the points, the best among them, with bars for their excess over it."""
    scores = [point["score"] for point in points]
    least, last = min(scores), len(points) - 1
    evenly = (round(last * step / (_CURVE_POINTS - 1)) for step in range(_CURVE_POINTS))
    for at in sorted({*evenly, scores.index(least)}):
        bar = "=" * round(_BAR * (scores[at] - least) / (max(scores) - least or 1))
        yield f"# {points[at]['bandwidth']:>14}  {scores[at]:<11.6g} {bar}".rstrip()


def _table(widths: dict[str, float | str]) -> str:
    entries = (f"{_key(name)} = {_value(width)}" for name, width in widths.items())
    return f"{{ {', '.join(entries)} }}"


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else json.dumps(name, ensure_ascii=False)


def _value(width: float | str) -> str:
    return "inf" if width == "inf" else json.dumps(width)
