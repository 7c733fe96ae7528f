"""Kernel regression as a scikit-learn estimator."""

from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.base import MultiOutputMixin, RegressorMixin

from dasknw.engine.classes import retyped
from dasknw.errors import InputError
from dasknw.estimator import answers
from dasknw.estimator.base import KernelEstimator
from dasknw.executors.base import Executor
from dasknw.model.columns import numbers, plain, sort_of
from dasknw.model.families import as_rates
from dasknw.model.results import Presentation
from dasknw.model.statistics import predictions_only
from dasknw.options import Regression
from dasknw.sources import frames
from dasknw.sources.base import Source


class KernelRegressor(MultiOutputMixin, RegressorMixin, KernelEstimator):
    """Nadaraya-Watson and local polynomial regression.

    The parameters are the options of a job, with the same names and meanings. `X` holds the
    features and any column that another option names, such as `by` or `regressors`; `features`
    defaults to all its other columns. A frame's columns go by name, and an array's are x0, x1 and
    so on. `fit` copies the columns that it uses, unless they are in Dask collections.

    Attributes
    ----------
    bandwidth_ : dict
        The bandwidth of each feature, given or chosen, as a job file would spell it.
    degree_ : int
        The degree of the local polynomial, given or chosen.
    half_life_ : dict
        The half-life, given or chosen, as a job file would spell it. It is empty without one.
    neighbors_ : int, float or None
        The number or share of neighbours, given or chosen.
    options_ : Regression
        Every option as it is used.
    n_features_in_ : int
        The number of columns in `X`.
    feature_names_in_ : ndarray of str
        Their names, if `X` had names.
    """

    __module__ = "dasknw"  # the name that pickles hold, wherever this file moves

    def predict(self, X: Any) -> Any:
        """Return the predictions, NaN where there is none.

        A Dask array gives a Dask array. A Dask dataframe gives a Series, or for several targets
        a dataframe.
        """
        options = predictions_only(self._fitted_options())
        shown = Presentation.of_predictions(options, self._run.model.variables)
        if len({kind == "f8" for _, kind in shown.columns.values()}) > 1:
            raise InputError("One array cannot hold durations and numbers. Use `predict_frame`.")
        return self._answer(X, options, answers.Predictions(shown, self._flat))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², averaged over the targets.

        Rows without a target are left out, and those without a prediction get the mean. With an
        `exposure`, which `X` must then hold, it compares rates and weighs them by that.
        """
        from sklearn.metrics import r2_score

        options = predictions_only(self._fitted_options())
        X, y, sample_weight = frames.as_samples(X, y, sample_weight)
        names = self._targets.names
        alone = len(names) == frames.width(y) == 1  # then its name does not matter
        picks = {names[0]: 0} if alone else self._targets.locate(names, y, "y")
        shown = Presentation.of_predictions(options, self._run.model.variables)
        tables = [self._answer(X, options, answers.ResultFrame(shown)), y, sample_weight]
        predictions, y, sample_weight = frames.computed(tables)
        weights = np.ones(len(y)) if sample_weight is None else np.asarray(sample_weight, float)
        frames.check_lengths([len(predictions), len(y), len(weights)])
        exposure, scores = np.ones(1), []
        if options.exposure:
            [at] = self._columns.locate([options.exposure], X, "X").values()
            [held] = frames.computed([getattr(X, "iloc", X)[:, [at]]])
            [exposure] = map(numbers, frames.picked([(held, {options.exposure: 0})]).values())
        for at, column in enumerate(frames.picked([(y, picks)]).values()):
            [estimates] = frames.picked([(predictions, {"y": at})]).values()
            [actual], shares = as_rates([numbers(column)], weights, exposure)
            predicted, known = numbers(estimates), np.isfinite(actual) & np.isfinite(shares)
            mean = np.average(actual[known], weights=shares[known])
            filled = np.nan_to_num(predicted[known], nan=mean)
            scores.append(r2_score(actual[known], filled, sample_weight=shares[known]))
        return float(np.mean(scores))

    def _with_target(self, source: Source, options: Regression, executor: Executor) -> Source:
        """A job would classify text and categories. Here a target is always a number."""
        for field in map(source.schema.field, options.target):
            if sort_of(field.type) == "text":
                raise InputError(
                    f"A target needs numbers, but {field.name!r} holds text. "
                    "For labels, use KernelClassifier."
                )
            if pa.types.is_dictionary(field.type):
                source = retyped(source, field.with_type(plain(field.type)))
        return source
