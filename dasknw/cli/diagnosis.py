"""The result of `dasknw diagnose`, for people."""

import textwrap

from dasknw.cli.summaries import Facts, counted, fit_rows, table
from dasknw.diagnosis.digits import rounded

_METHODS = {
    "kernel": "kernel regression",
    "nearest_neighbor": "nearest row",
    "linear": "least squares",
    "mean": "mean",
}
_MOST_SPANS = 8
_POINT = "  x {multiple:<8g} {squared_bias:>10.3g} {variance:>10.3g}"


def summary(facts: Facts) -> str:
    rejected = counted(facts.get("rejected_rows", {}), "{count:,} rows of {name}")
    parts = [table("Data", fit_rows(facts) | {"rejected": rejected}), _sparsity(facts)]
    for name, found in (facts.get("targets") or {facts["options"]["target"][0]: facts}).items():
        heading = f"Held-out RMSE of {name} ({facts['held_out']:,} rows, {facts['validation']})"
        errors = (
            f"  {_METHODS[m]:<18} {rounded(float(e))}" for m, e in found["holdout_rmse"].items()
        )
        parts += ["\n".join([heading, *errors]), _tradeoff(found["bias_variance"], facts)]
    words = [f"Verdict: {facts['verdict']}", *(f"Warning: {w}" for w in facts["warnings"])]
    return "\n\n".join([*parts, "\n".join(map(_wrapped, words))])


def _sparsity(facts: Facts) -> str:
    window, spacing, support = facts["window"], facts["spacing"], facts["support"]
    rows = {"window": f"holds r = {100 * window['share_of_rows']:.3g}% of the rows"}
    if window["dimensions"]:
        spans = [f"{span:.1%} of {name}" for name, span in window["span"].items()]
        rows["spans"] = ", ".join(spans[:_MOST_SPANS]) + ", ..." * (len(spans) > _MOST_SPANS)
        rows["if uniform"] = "r^(1/p) = {uniform_span:.1%}, with p = {dimensions}".format(**window)
        rows["to halve"] = f"{window['rows_to_halve']:,} rows"
    if spacing["nearest_row"] is not None:
        rows |= {
            "nearest": f"row lies {spacing['nearest_row']:.3g} away (median); at the centre of a "
            f"uniform ball, {spacing['uniform_nearest_row']:.3g}",
            "density": f"N^(1/p) = {spacing['density']:,.1f} rows along each axis, "
            f"with p = {spacing['dimensions']}",
        }
    if support["near_edge"] is not None:
        rows["near edge"] = f"{support['near_edge']:.1%} of the {support['of']}"
    rows["no support"] = f"{support['unsupported']:.1%} of the {support['of']}"
    return table("Sparsity", rows)


def _tradeoff(split: Facts, facts: Facts) -> str:
    setting = "neighbors" if facts["neighbors"] else "bandwidth"
    lines = [f"Mean squared error beyond the noise of {split['noise']:.4g}"]
    lines.append(f"  {setting:<10} {'bias^2':>10} {'variance':>10}")
    lines += map(_POINT.format_map, split["curve"])
    return "\n".join([*lines, _wrapped(f"  {split['method']}")])


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 96, subsequent_indent="  ")
