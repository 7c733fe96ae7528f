"""What the regressor and the classifier share: parameters, fitting, answering and pickles."""

import inspect
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Self

import cloudpickle
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from dasknw.engine.factors import Factors, held_factors, with_factors
from dasknw.engine.refits import robustly
from dasknw.engine.run import Run
from dasknw.engine.serving import LEAST_ROWS, Server
from dasknw.engine.survey import settled, survey
from dasknw.errors import InputError
from dasknw.estimator import OLD_PICKLE, answers
from dasknw.estimator.copies import owned_columns
from dasknw.executors.base import Executor
from dasknw.executors.connect import open_executor
from dasknw.model.columns import Columns, packed, unpacked
from dasknw.model.results import Presentation
from dasknw.model.variables import Variables
from dasknw.options import Cluster, Job, Regression
from dasknw.options.values import listed
from dasknw.progress.display import in_notebook, show_progress
from dasknw.sources import frames
from dasknw.sources.base import Source
from dasknw.sources.frames import Tables, is_dask
from dasknw.sources.memory import MemorySource
from dasknw.sources.names import Names, locate, unused_names
from dasknw.sources.parquet.schemas import check_distinct

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PICKLE_FORMAT = 1  # of `__getstate__`. Every later release must read it
SMALL_PAIRS = 4_000_000  # below this, starting threads costs more than they save
SMALL_ROWS = 100_000  # the same, for one pass over the training rows
_SHOWN_QUERIES = 100  # fewer are not worth a thread that shows progress
_HERE, _PYTHON = Cluster(), sys.implementation.cache_tag
_REBUILT = "_run", "_server", "_cluster"  # and so left out of pickles
# Whose columns need not be features.
_ROLES = ("regressors", "by", "past_only", "half_life", "exposure", "clustered_by")
_KINDS = "categorical", "ordinal", "periodic", "geo"
_NAMING = ("features", *_KINDS, "bandwidth", *_ROLES)
_PLAIN = str, float, int, bool, type(None)  # parameters that cannot change, and so can be keys
_remembered = lru_cache(64, typed=True)(Regression)  # a loop of small fits checks them only once


class KernelEstimator(BaseEstimator):
    """`KernelRegressor` describes the parameters and the attributes."""

    def __init__(
        self,
        bandwidth: float | str | Mapping[str, Any] | Sequence[Any] = "auto",
        *,
        kernel: str | Callable[..., Any] = "gaussian",
        metric: str | Callable[..., Any] = "euclidean",
        p: float | None = None,
        degree: int | str = 0,
        neighbors: float | str | None = None,
        features: Sequence[str] | None = None,
        regressors: Sequence[str] = (),
        by: Sequence[str] = (),
        categorical: Sequence[str] = (),
        ordinal: Sequence[str] | Mapping[str, Sequence[Any]] = (),
        periodic: Mapping[str, float | str] | None = None,
        geo: Sequence[str] = (),
        past_only: str | None = None,
        gap: float | str | None = None,
        half_life: Mapping[str, float | str] | None = None,
        family: str | None = None,
        robust: int = 0,
        exposure: str | None = None,
        interval: float | None = None,
        clustered_by: str | None = None,
        quantiles: Any = (),
        gradient: bool = False,
        prefix: str | None = None,
        tol: float = 1e-8,
        validation: str | None = None,
        route: str = "auto",
        scheduler: str | None = None,
        workers: int | None = None,
        memory_limit: str | None = None,
    ) -> None:
        self.bandwidth = bandwidth
        self.kernel = kernel
        self.metric = metric
        self.p = p
        self.degree = degree
        self.neighbors = neighbors
        self.features = features
        self.regressors = regressors
        self.by = by
        self.categorical = categorical
        self.ordinal = ordinal
        self.periodic = periodic
        self.geo = geo
        self.past_only = past_only
        self.gap = gap
        self.half_life = half_life
        self.family = family
        self.robust = robust
        self.exposure = exposure
        self.interval = interval
        self.clustered_by = clustered_by
        self.quantiles = quantiles
        self.gradient = gradient
        self.prefix = prefix
        self.tol = tol
        self.validation = validation
        self.route = route
        self.scheduler = scheduler
        self.workers = workers
        self.memory_limit = memory_limit

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Survey the training rows, and choose the bandwidths that are "auto".

        `y` has one column for each target. Rows are matched by position, not by index.
        """
        X, y, sample_weight = frames.as_samples(X, y, sample_weight)
        columns, targets = Names.of(X, "x"), Names.of(y, "y")
        # y and the weights join X in one table, where each needs a name of its own.
        *target, weight = unused_names([*targets.names, "sample_weight"], columns.names)
        options = self._options(columns, target, None if sample_weight is None else weight)
        used = [name for name in options.train_columns if name not in (*target, weight)]
        picks = locate(used, columns.names)
        check_distinct(options.features, picks.get)
        tables = [(X, picks), (y, {name: at for at, name in enumerate(target)})]
        if sample_weight is not None:
            tables.append((sample_weight, {weight: 0}))

        lazy = [(table.copy(), picks) for table, picks in tables if is_dask(table)]
        held = owned_columns([table for table in tables if not is_dask(table[0])])
        run, options, tuning = self._train(lazy, held, options, targets.names)
        if skipped := {name: count for name, count in run.model.training.skipped.items() if count}:
            counts = ", ".join(f"{count:,} in {name!r}" for name, count in skipped.items())
            warnings.warn(f"Skipped rows with a missing or infinite value: {counts}.", stacklevel=2)

        self.options_, self.neighbors_ = options, options.neighbors
        self.n_features_in_ = len(columns.names)
        self.__dict__.pop("feature_names_in_", None)
        if columns.labels == columns.names:
            self.feature_names_in_ = np.array(columns.names, object)
        self._run, self._server, self._lazy, self._held = run, Server(), lazy, held
        self._factors, self._tuning = held_factors(run), tuning
        self._columns, self._targets, self._flat = columns, targets, y.ndim == 1
        self._digest, self._functions = _digest(run.source) if lazy else None, _frozen(options)
        return self

    @cached_property
    def _run(self) -> Run:
        """A pickle holds no model, so the first use after loading surveys the rows again."""
        options, names = self._fitted_options(), self._targets.names
        run, *_ = self._train(self._lazy, self._held, options, names, self._factors)
        if self._digest is not None and _digest(run.source) != self._digest:
            raise InputError("The training rows differ from those that `fit` read. Fit again.")
        return run

    @property
    def bandwidth_(self) -> dict[str, float | str]:
        options = self._fitted_options()
        return self._run.model.variables.spelt(options)

    @property
    def degree_(self) -> int:
        return int(self._fitted_options().degree)

    @property
    def half_life_(self) -> dict[str, float | str]:
        return dict(self._fitted_options().half_life)

    def predict_frame(
        self,
        X: Any,
        interval: float | None = None,
        gradient: bool | None = None,
        quantiles: Any = None,
    ) -> Any:
        """Return the result columns, with the index of `X`. Dask queries give a Dask dataframe.

        `interval`, `gradient` and `quantiles` default to the estimator's own.
        """
        checked = Regression(
            interval=self.interval if interval is None else interval,
            gradient=self.gradient if gradient is None else gradient,
            quantiles=self.quantiles if quantiles is None else quantiles,
            prefix=self.prefix,
        )
        update = {name: getattr(checked, name) for name in checked.model_fields_set}
        options = self._fitted_options().model_copy(update=update)
        if options.quantiles:  # which the fitted options may rule out
            options = Regression(**dict(options))
        shown = Presentation.of_all(options, self._run.model.variables, self._targets.names)
        return self._answer(X, options, answers.ResultFrame(shown))

    def plot(
        self, along: Any = None, *, target: str | None = None, ax: "Axes | None" = None
    ) -> "Axes":
        """Draw the fit with its band along one column, or as a map over two, and return the axes.

        Other columns are held at a typical point. By default it takes the two features that
        matter most, or else one. `target` picks one of several, or `coefficient_<regressor>`.
        """
        from dasknw.report.plot import plot

        options = self._fitted_options()
        names = [str(name) for name in listed(self._columns.spell(along))]
        if target is not None:
            own = dict(zip(self._targets.names, options.target, strict=True))
            target = own.get(target := str(self._targets.spell(target)), target)
        with self._executor(False) as executor:
            return plot(self._run_on(executor), options, names, target, ax)

    def report(self, path: str | os.PathLike[str], storage_options: Any = None) -> None:
        """Write the self-contained HTML page that a job's `report` writes, to a path or URL."""
        from dasknw.batch.record import as_json, describe_fit, describe_options
        from dasknw.report import file
        from dasknw.report.page import render
        from dasknw.report.slices import slices
        from dasknw.storage.filesystems import is_local, local_path

        options, job = (
            self._fitted_options(),
            Job(report=os.fspath(path), storage_options=storage_options),
        )
        job.require("report")
        url = local_path(url, "") if is_local(url := str(job.report)) else url
        file.check_place(url, job.storage_options)
        with self._executor(False) as executor:
            drawn = slices(self._run_on(executor), options)
        facts = describe_fit(self._run.model, options) | {"tuning": self._tuning}
        facts["options"] = describe_options(job.model_copy(update=dict(options)))
        file.write(url, job.storage_options, render(type(self).__name__, as_json(facts), drawn))

    def _options(self, columns: Names, target: list[str], weight: str | None) -> Regression:
        given = self._given(_REGRESSION_DEFAULTS)
        for name in _NAMING if columns.labels not in (None, columns.names) else ():
            if name in given and (name != "bandwidth" or hasattr(self.bandwidth, "keys")):
                given[name] = columns.spell(given[name])
        plain = all(type(value) in _PLAIN for value in given.values())
        given.update(target=tuple(target), weight=weight)
        if "features" not in given:
            given["features"] = tuple(_default_features(columns.names, given))
        return (_remembered if plain else Regression)(**given)

    def _train(
        self,
        lazy: Tables,
        held: Columns,
        options: Regression,
        targets: list[str],
        factors: Factors | None = None,
    ) -> tuple[Run, Regression, dict[str, Any] | None]:
        """Return the run, its resolved options, and how any were chosen.

        `factors` are those of a robust fit, if they are known already.
        """
        widths, tuning = options.bandwidth, None
        given = (
            len(widths) >= len(options.features) if isinstance(widths, dict) else widths != "auto"
        )
        source: Source = MemorySource(held)
        small = not lazy and given and source.rows < SMALL_ROWS
        small &= not options.robust or source.rows**2 < SMALL_PAIRS
        with _progress(small or lazy), self._executor(small) as executor:
            if lazy:
                from dasknw.executors.lazy import Lazy
                from dasknw.sources.collections import CollectionSource

                executor = Lazy(executor)
                source = CollectionSource.of_training(lazy, held, executor, bool(options.robust))
            source = self._with_target(source, options, executor)
            if options.gradient:  # names that clash are refused before any work
                Presentation.of_all(options, Variables(options, source.schema), targets)
            run = survey(source, options, executor)
            if run.model.needs_tuning(options):
                from dasknw.batch.record import as_json
                from dasknw.tuning.search import tune_options

                choice = vars(tune_options(run, options)).copy()
                options, tuning = choice.pop("options"), as_json(choice)
                run = settled(run, options)
            run = robustly(run, options) if factors is None else with_factors(run, factors)
        return Run(run.model, run.source, Executor()), options, tuning

    def _with_target(self, source: Source, options: Regression, executor: Executor) -> Source:
        """Return the training rows, with a schema that says how this estimator reads `y`."""
        raise NotImplementedError

    def _answer(self, X: Any, options: Regression, form: answers.Form) -> Any:
        X = frames.as_table(X, "X")
        picks = self._columns.locate(options.query_columns, X, "X")
        check_distinct(options.features, picks.get)
        if is_dask(X):
            from dasknw.estimator.lazy_results import predict_lazily

            return predict_lazily(self._run.model, self._run.source, options, X, picks, form)
        queries = MemorySource(frames.picked([(X, picks)]))
        rows = self._run.model.rows
        small = rows < LEAST_ROWS and rows * queries.rows < SMALL_PAIRS
        quiet = small or self._lazy or queries.rows < _SHOWN_QUERIES
        with _progress(quiet), self._executor(small) as executor:
            run = self._run_on(executor)
            result = self._server.predict(run, options, queries, form.shown.needed)
        return form.build(result, getattr(X, "index", None))

    def _run_on(self, executor: Executor) -> Run:
        if self._lazy:
            from dasknw.executors.lazy import Lazy

            executor = Lazy(executor)
        return Run(self._run.model, self._run.source, executor)

    def _fitted_options(self) -> Regression:
        if not hasattr(self, "options_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call `fit` first.")
        functions = {
            name: pickle.loads(frozen) for name, frozen in self._functions[_PYTHON].items()
        }
        return self.options_.model_copy(update=functions) if functions else self.options_

    def _executor(self, small: bool) -> Executor:
        given = self._given(_CLUSTER_DEFAULTS)
        settings = Cluster(**given) if given else _HERE
        if not (settings.workers or settings.memory_limit):
            self.__dict__.pop("_cluster", None)
            return open_executor(settings, small=small)
        from dasknw.estimator.clusters import kept_cluster

        self._cluster = kept_cluster(settings)
        return self._cluster.executor()

    def _given(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return these parameters, less those left alone, which need no time spent on checks."""
        own = vars(self)
        return {name: own[name] for name, default in defaults.items() if own[name] is not default}

    def __getstate__(self) -> dict[str, Any]:
        """Return plain data, which names none of our classes."""
        state = {name: value for name, value in vars(self).items() if name not in _REBUILT}
        if "options_" in state:
            state["options_"] = dict(self.options_)
            state["_held"] = {name: packed(column) for name, column in self._held.items()}
            state |= {
                key: (state[key].names, state[key].labels) for key in ("_columns", "_targets")
            }
        return state | {"_format": PICKLE_FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (found := state.get("_format", 0)) != PICKLE_FORMAT:
            newer = (
                f"This pickle has format {found}, from a newer dasknw. Upgrade dasknw to open it."
            )
            raise InputError(newer if found else OLD_PICKLE)
        self.__dict__.update(_REGRESSION_DEFAULTS | _CLUSTER_DEFAULTS | state)
        if "options_" in state:
            self.options_, self._server = Regression(**state["options_"]), Server()
            self._held = {name: unpacked(column) for name, column in state["_held"].items()}
            self._columns, self._targets = Names(*state["_columns"]), Names(*state["_targets"])
            self._factors = state.get("_factors", {})
            self._tuning = state.get("_tuning")
            self._functions = _frozen(self.options_) | state["_functions"]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def _progress(quiet: object) -> AbstractContextManager[None]:
    """An estimator is silent, except in a notebook."""
    return nullcontext() if quiet or not in_notebook() else show_progress()


def _frozen(options: Regression) -> dict[str, dict[str, bytes]]:
    """Pickle the user's functions with the values that they read now. Bytecode suits one Python."""
    functions = {"kernel": options.kernel, "metric": options.metric}
    return {_PYTHON: {name: cloudpickle.dumps(f) for name, f in functions.items() if callable(f)}}


def _digest(collections: Any) -> int:
    partitions = getattr(collections, "inner", collections).partitions  # under any factors
    return sum(partition.digest for partition in partitions) % 2**64


def _defaults(names: Any) -> dict[str, Any]:
    parameters = inspect.signature(KernelEstimator).parameters
    return {name: parameters[name].default for name in names if name in parameters}


_REGRESSION_DEFAULTS = _defaults(Regression.model_fields)
_CLUSTER_DEFAULTS = _defaults(Cluster.model_fields)


def _default_features(columns: list[str], given: dict[str, Any]) -> list[str]:
    """Return the columns that have no other role, or that an option treats as features."""
    roles = {name: given[name] for name in (*_ROLES, "validation", "family") if name in given}
    if not roles:
        return columns
    kinds = {name: given[name] for name in _KINDS if name in given and "regressors" in given}
    options, bandwidth = Regression(**roles, **kinds), given.get("bandwidth")
    others = locate(options.train_columns, columns).values()
    named = [*bandwidth] if isinstance(bandwidth, Mapping) else []
    named += [name for kind in _KINDS for name in getattr(options, kind)]
    kept = {str(name).casefold() for name in named}
    rest = [name for at, name in enumerate(columns) if at not in others or name.casefold() in kept]
    return rest or ([options.past_only] if options.past_only and not options.half_life else [])
