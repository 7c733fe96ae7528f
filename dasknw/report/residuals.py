"""The report's picture of held-out residuals, for `validate` and `diagnose`."""

from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dasknw.report.figures import BLUE, GREY, ORANGE, chart
from dasknw.tuning.z_scores import EDGES, FAR

_MOST_TARGETS = 3


def charts(facts: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return, by target, the facts of its residuals and any `image` of them."""
    targets, found = facts.get("targets") or {facts["options"]["target"][0]: facts}, {}
    for name, own in list(targets.items())[:_MOST_TARGETS]:
        counts = (own := own.get("residuals", own)).get("z_histogram", ())
        if any(counts) or "coverage" in own:
            found[name] = {**own, "image": histogram(counts) if any(counts) else None}
    return found


@chart
def histogram(counts: Sequence[int]) -> Figure:
    """On a logarithmic scale, where a few outliers show beside many ordinary rows."""
    figure = Figure((10, 3))
    axes, step = figure.subplots(), EDGES[1] - EDGES[0]
    middles = np.r_[EDGES - step / 2, EDGES[-1] + step / 2]
    axes.bar(middles, counts, 0.9 * step, color=np.where(abs(middles) > FAR, ORANGE, BLUE))
    z = np.linspace(-6, 6, 121)
    expected = sum(counts) * step * np.array([*map(NormalDist().pdf, z)])
    axes.plot(z, expected, color=GREY, lw=2, label="normal noise")
    axes.set(yscale="log", ylim=(0.5, 2 * max(*counts, *expected)), ylabel="rows")
    axes.yaxis.set_major_formatter("{x:,.0f}")  # the default is TeX, which charts do not parse
    axes.minorticks_off()
    axes.set_xlabel("residual, in deviations of the noise (the end bars hold all beyond 8)")
    axes.legend()
    return figure
