"""What a job can estimate. Each statistic is one declaration, in a file of its own."""

from dasknw.model.statistics.base import Statistic
from dasknw.model.statistics.coefficients import Coefficients
from dasknw.model.statistics.gradient import Gradient
from dasknw.model.statistics.interval import Interval, WeightedInterval
from dasknw.model.statistics.prediction import Prediction
from dasknw.model.statistics.quantiles import Quantiles
from dasknw.options import Regression

# In the order of their result columns.
STATISTICS = (Prediction(), Interval(), Quantiles(), Gradient(), Coefficients())
_WEIGHTED = WeightedInterval()


def wanted_by(options: Regression) -> tuple[Statistic, ...]:
    wanted = (each for each in STATISTICS if not each.option or getattr(options, each.option))
    return tuple(_WEIGHTED if options.weight and type(s) is Interval else s for s in wanted)


def predictions_only(options: Regression) -> Regression:
    """Return the options with every other statistic switched off."""
    names = [each.option for each in wanted_by(options) if each.option]
    update = {name: Regression.model_fields[name].default for name in names}
    return options.model_copy(update=update) if update else options
