"""Kernel regression for Parquet data of any size, on Dask."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dasknw import errors
from dasknw.errors import DasknwError, InputError

if TYPE_CHECKING:
    from dasknw.batch.backfill import backfill as backfill
    from dasknw.batch.diagnose import diagnose as diagnose
    from dasknw.batch.plan import plan as plan
    from dasknw.batch.read import read as read
    from dasknw.batch.read_grid import read_grid as read_grid
    from dasknw.batch.score import score as score
    from dasknw.batch.tune import tune as tune
    from dasknw.batch.validate import validate as validate
    from dasknw.estimator.classifier import KernelClassifier as KernelClassifier
    from dasknw.estimator.old_pickles import load_pickle as load_pickle
    from dasknw.estimator.regressor import KernelRegressor as KernelRegressor

# Each is imported on first use: the command and the workers need few of them.
_HOMES = {
    "KernelClassifier": "dasknw.estimator.classifier",
    "KernelRegressor": "dasknw.estimator.regressor",
    "backfill": "dasknw.batch.backfill",
    "diagnose": "dasknw.batch.diagnose",
    "load_pickle": "dasknw.estimator.old_pickles",
    "plan": "dasknw.batch.plan",
    "read": "dasknw.batch.read",
    "read_grid": "dasknw.batch.read_grid",
    "score": "dasknw.batch.score",
    "tune": "dasknw.batch.tune",
    "validate": "dasknw.batch.validate",
}
__all__ = ["DasknwError", "InputError", "errors"]
__all__ += _HOMES


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("dasknw")
    if name not in _HOMES:
        raise AttributeError(f"module 'dasknw' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
