"""The result of `dasknw validate`, for people."""

from dasknw.cli.summaries import Facts, counted, fit_rows, table
from dasknw.diagnosis.digits import rounded

_MEASURES = {
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R^2",
    "deviance": "deviance",
    "accuracy": "accuracy",
    "log_loss": "log loss",
}


def summary(record: Facts) -> str:
    options, targets = record["options"], record.get("targets")
    result = options["output"] or "not written. --output gives each row's residual and z-score"
    rows = {"result": result, "status": counted(record["status"]), **fit_rows(record)}
    parts = [table(f"Validated in {record['seconds']['total']:.1f} s.", rows)]
    for name, found in (targets or {options["target"][0]: record}).items():
        heading = f"Held-out errors of {name} ({found['held_out']:,} rows, {record['validation']})"
        parts.append(table(heading, _errors(found, options["interval"])))
    return "\n\n".join(parts)


def _errors(found: Facts, level: float | None) -> dict[str, str]:
    known = (name for name in _MEASURES if found.get(name) is not None)
    rows = {_MEASURES[name]: rounded(float(found[name])) for name in known}
    for name, share in found["coverage"].items():
        if share is not None and name == "outcome":
            rows["range"] = f"holds {share:.1%} of the rows, and should hold {level:.1%}"
        elif share is not None:
            rows[name] = f"{share:.1%} of the rows lie at or below it"
    if "outliers" in found:
        rows["outliers"] = (
            f"{found['outliers']:,} of {sum(found['z_histogram']):,} z-scores exceed 4"
        )
    return rows
