"""Every option, declared once: a key in a job file, a keyword in Python and a flag."""

import datetime as dt
from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

KernelName = Literal[
    "gaussian", "exponential", "epanechnikov", "biweight", "tricube", "triangular", "uniform"
]
MetricName = Literal["euclidean", "manhattan", "chebyshev", "minkowski", "cosine", "mahalanobis"]
RouteName = Literal["direct", "pruned", "products", "moments", "cells"]
Width = float | str


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class Regression(Options):
    """What to estimate."""

    target: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    weight: str | None = None
    by: tuple[str, ...] = ()
    bandwidth: Width | dict[str, Width] = "auto"
    kernel: KernelName | Callable[..., Any] = "gaussian"
    metric: MetricName | Callable[..., Any] = "euclidean"
    p: float | None = None
    degree: int = 0
    neighbors: int | Literal["auto"] | None = None
    categorical: tuple[str, ...] = ()
    ordinal: dict[str, tuple[str, ...]] = {}
    periodic: dict[str, Width] = {}
    geo: tuple[str, ...] = ()
    past_only: str | None = None
    interval: float | None = None
    gradient: bool = False
    tol: float = 1e-8
    validation: str | None = None
    route: RouteName | Literal["auto"] = "auto"


class Cluster(Options):
    """Where to compute."""

    scheduler: str | None = None
    workers: int | None = None
    memory_limit: str | None = None


class Job(Regression, Cluster):
    """A regression from files to files."""

    train: tuple[str, ...] = ()
    query: tuple[str, ...] = ()
    output: str | None = None
    filters: list[Any] = []
    storage_options: dict[str, Any] = {}
    cache: str | None = None
    date: dt.date | None = None
    schedule: str | None = None
    timezone: str | None = None
    report: str | None = None
