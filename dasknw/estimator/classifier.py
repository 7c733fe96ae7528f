"""Kernel classification as a scikit-learn estimator."""

import warnings
from dataclasses import replace
from typing import Any, Self, get_args

import numpy as np
import pyarrow as pa
from sklearn.base import ClassifierMixin
from sklearn.exceptions import DataConversionWarning

from dasknw.engine.classes import retyped, with_classes
from dasknw.errors import InputError
from dasknw.estimator import answers
from dasknw.estimator.base import KernelEstimator
from dasknw.executors.base import Executor
from dasknw.model.classes import Classes
from dasknw.model.columns import Sort, arrow, numbers, plain, require, sort_of
from dasknw.model.results import Classification
from dasknw.model.statistics import predictions_only
from dasknw.options import Regression
from dasknw.sources import frames
from dasknw.sources.base import Source


class KernelClassifier(ClassifierMixin, KernelEstimator):
    """Classification by the kernel regression of each class's indicator.

    It takes the parameters and the data of `KernelRegressor`, and has its attributes. `y` is one
    column of labels: text, whole numbers, booleans or a categorical.

    Attributes
    ----------
    classes_ : ndarray
        The labels in sorted order, which is that of the columns of `predict_proba`.
    """

    __module__ = "dasknw"  # the name that pickles hold, wherever this file moves

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Find the classes, survey the training rows, and choose the bandwidths that are "auto"."""
        X, y, sample_weight = frames.as_samples(X, y, sample_weight)
        if isinstance(y, np.ndarray) and y.shape[1:] == (1,):
            message = "A column-vector y was passed when a 1d array was expected. Use y.ravel()."
            warnings.warn(message, DataConversionWarning, stacklevel=2)
        super().fit(X, y, sample_weight)
        self.classes_ = self._classes.values()
        return self

    def predict(self, X: Any) -> Any:
        """Return the likeliest labels. Where there is none, a number is NaN and text is None."""
        X = frames.as_table(X, "X")
        options = predictions_only(self._fitted_options())
        # A Dask array's type is fixed before any gap could show.
        shown = replace(Classification.of_labels(self._classes), gaps=frames.is_dask(X))
        return self._answer(X, options, answers.Predictions(shown, flat=True))

    def predict_proba(self, X: Any) -> Any:
        """Return (queries, classes): rows that add up to 1, or NaN where there is no prediction."""
        options = predictions_only(self._fitted_options())
        shown = Classification.of_probabilities(self._classes)
        return self._answer(X, options, answers.Predictions(shown, flat=False))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy. Rows without a label are left out, and no prediction is a miss."""
        options, classes = predictions_only(self._fitted_options()), self._classes
        X, y, sample_weight = frames.as_samples(X, y, sample_weight)
        picks = (
            {classes.column: 0}
            if frames.width(y) == 1
            else self._targets.locate(self._targets.names, y, "y")
        )
        form = answers.ResultFrame(Classification.of_labels(classes))
        predictions, y, weights = frames.computed(
            [self._answer(X, options, form), y, sample_weight]
        )
        weights = np.ones(len(y)) if weights is None else np.asarray(weights, float)
        columns = frames.picked([(y, picks), (predictions, {"": 0}), (weights, {})])
        ours, theirs = sort_of(classes.labels.type), sort_of(arrow(columns[classes.column]).type)
        if ours != theirs:
            raise InputError(f"The model's classes are {ours}, but y holds {theirs}.")
        actual, predicted = map(classes.codes, columns.values())
        known = np.isfinite(actual + weights)
        return float(np.average((actual == predicted)[known], weights=weights[known]))

    @property
    def _classes(self) -> Classes:
        classes = self._run.model.variables.classes
        assert classes
        return classes

    def _with_target(self, source: Source, options: Regression, executor: Executor) -> Source:
        """A job would regress numbers. Here a target is always categorical."""
        field = source.schema.field(options.target[0])
        require(field, get_args(Sort), "A target")
        declared = field.with_type(pa.dictionary(pa.int32(), plain(field.type)))
        source = with_classes(retyped(source, declared), options, executor)
        labels = Classes.of(source.schema, field.name).labels
        if pa.types.is_floating(field.type) and (numbers(labels) % 1).any():
            raise InputError(
                "Unknown label type: continuous. To predict numbers, use KernelRegressor."
            )
        return source
