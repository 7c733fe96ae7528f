"""Puts the findings into words. A warning needs a gap that chance would not explain."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dasknw.diagnosis.digits import rounded
from dasknw.diagnosis.trial import Scorer
from dasknw.options import Regression

_CLEARLY = 0.05  # of the squared error
_MANY_DIMENSIONS = 5
_WIDE_SPAN = 0.5
_LOCAL_SPAN = 0.25
_FEW_SUPPORTED = 0.05  # a greater share without support is worth a warning


def compare(
    scorer: Scorer,
    squares: Mapping[str, np.ndarray],
    ladder: Mapping[float, np.ndarray],
    options: Regression,
    dimensions: int,
) -> tuple[str, list[str]]:
    """Return a verdict and warnings for one target, from each method's squared errors."""
    kernel, linear, mean = squares["kernel"], squares["linear"], squares["mean"]
    rmse = {name: scorer.average(values) ** 0.5 for name, values in squares.items()}
    if not rmse["mean"]:
        return "There is nothing to predict.", ["The target is constant. Check `target`."]

    def against(rival: str) -> str:
        return f"held-out RMSE {rounded(rmse[rival])} against {rounded(rmse['kernel'])}"

    useful, sloped = scorer.beats(kernel, mean), scorer.beats(linear, mean)
    curved = scorer.beats(kernel, linear)
    # Tuning many bandwidths on these very rows can win a sliver over a true plane.
    sliver = scorer.average(linear - kernel) < _CLEARLY * min(
        scorer.average(linear), scorer.average(mean - linear)
    )
    gain = f"Its held-out error is {1 - rmse['kernel'] / rmse['mean']:.1%} below the mean's"
    verdict = f"Local regression suits this data. {gain}"
    if curved:
        verdict += f", and {1 - rmse['kernel'] / rmse['linear']:.1%} below that of least squares."
    else:
        verdict = f"Local regression works here. {gain}, but least squares does about as well."

    warnings = []
    best = min(ladder, key=lambda multiple: scorer.average(ladder[multiple]))
    remedy = "Use least squares (degree = 1 with bandwidth = inf), or tune any bandwidth you gave."
    if (
        not curved
        and scorer.beats(ladder[best], linear)
        and scorer.beats(ladder[best], kernel, _CLEARLY)
    ):
        verdict = "Local regression would suit this data, with another window."
    elif sloped and scorer.beats(linear, kernel, _CLEARLY):
        verdict = "Least squares suits this data better than local regression."
        warnings.append(f"Global least squares predicts better: {against('linear')}. {remedy}")
    elif sloped and (sliver or not curved) and dimensions >= _MANY_DIMENSIONS:
        verdict = "Local regression adds nothing to least squares on this data."
        warnings.append(f"Global least squares predicts as well: {against('linear')}. {remedy}")
    elif not useful:
        verdict = "With these features and bandwidths, local regression has no skill to show."
        warnings.append(
            f"The plain mean predicts as well or better: {against('mean')}. "
            "Look for other features, or more rows."
        )

    setting = "neighbors" if options.neighbors else "bandwidth"
    if scorer.beats(ladder[best], kernel, _CLEARLY) and scorer.beats(ladder[best], mean):
        warnings.append(
            f"The window is too {'wide' if best < 1 else 'narrow'}: {best:g} times `{setting}` "
            f"gives a held-out RMSE of {rounded(scorer.average(ladder[best]) ** 0.5)} against "
            f'{rounded(rmse["kernel"])}. Run `dasknw tune` with {setting} = "auto".'
        )
    elif scorer.beats(squares["nearest_neighbor"], kernel, _CLEARLY):
        warnings.append(
            f"The single nearest row predicts better: {against('nearest_neighbor')}. "
            'Try narrower bandwidths, or neighbors = "auto".'
        )
    return verdict, warnings


def on_degree(
    scorer: Scorer, squares: Mapping[str, np.ndarray], tuned: Mapping[int, np.ndarray], given: bool
) -> list[str]:
    """Advise degree 1 if it beats the job, and not just because the `given` bandwidths are poor."""
    kernel, sloped = squares["kernel"], tuned[1]
    if not all(scorer.beats(sloped, flat, _CLEARLY) for flat in (kernel, tuned.get(0, kernel))):
        return []
    return [
        f"Degree 1 predicts clearly better: held-out RMSE {rounded(scorer.average(sloped) ** 0.5)} "
        f"against {rounded(scorer.average(kernel) ** 0.5)}. Add degree = 1 to the job"
        + (', with bandwidth = "auto".' if given else ".")
    ]


def on_sparsity(window: Mapping[str, Any], support: Mapping[str, Any]) -> list[str]:
    warnings = []
    p, span = window["dimensions"], window["uniform_span"]
    # A window may be wide only because most features hardly matter.
    local = any(share < _LOCAL_SPAN for share in window["span"].values())
    if p >= _MANY_DIMENSIONS and span >= _WIDE_SPAN and not local:
        warnings.append(
            f"The windows are not local (the curse of dimensionality): in {p} dimensions, one that "
            f"holds {100 * window['share_of_rows']:.2g}% of the rows spans about {span:.0%} of "
            f"each feature, and halving it would take 2^{p} times the rows. Use fewer features, "
            "or a model with more structure."
        )
    if support["unsupported"] > _FEW_SUPPORTED:
        warnings.append(
            f"{support['unsupported']:.0%} of the {support['of']} have no training row nearby, or "
            "a label that none has. Check `status` before you use a prediction, and consider wider "
            'bandwidths or neighbors = "auto".'
        )
    if support["missing_feature"] > _FEW_SUPPORTED:
        warnings.append(
            f"{support['missing_feature']:.0%} of the queries lack a feature, and will get nulls."
        )
    return warnings
