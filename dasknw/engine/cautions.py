"""Warnings about options that are valid, but can hardly be what was meant."""

import logging
import re

import numpy as np

from dasknw.model.fitted import Model
from dasknw.options import Regression
from dasknw.options.durations import AMOUNT

log = logging.getLogger("dasknw")

_HOUR = 3600


def warn_of_minutes(options: Regression, model: Model) -> None:
    """Warn of "3m" for times that are days apart. As a `gap`, it lets a backtest see too much."""
    variables, widths = model.variables, options.bandwidth
    lengths = [(variables.clock, options.gap)]
    lengths += [(variables.recency, each) for each in options.half_life.values()]
    if isinstance(widths, dict):
        lengths += [(feature, widths.get(feature.name)) for feature in variables.continuous]
    elif not options.geo:  # for which it would be metres
        lengths += [(feature, widths) for feature in variables.continuous]
    for feature, text in lengths:
        if feature and feature.ticks_per_second and re.fullmatch(rf"{AMOUNT} ?m", str(text)):
            times = feature.values(model.training.sample)[feature.name] / feature.ticks_per_second
            hours = np.diff(np.unique(times[np.isfinite(times)].round())) / _HOUR
            if len(hours) and hours.min() >= 23 and not (hours % 1).any():  # clocks may change
                log.warning(
                    f"{text!r} means minutes, but the times in {feature.name!r} are whole days "
                    'apart. Write a month as "30.44d".'
                )
