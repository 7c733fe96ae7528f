"""The forms in which Python callers get a result: an array, or a frame."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dasknw.model.results import Presentation, Result


@dataclass
class Predictions:
    shown: Presentation  # of the prediction of each target
    flat: bool  # whether one target gives one dimension

    def build(self, result: Result, index: Any = None) -> np.ndarray:
        columns = list(self.shown.of(result).values())
        return columns[0] if self.flat else np.column_stack(columns)

    def labelled(self) -> "Form":
        """Return the form that keeps the queries' index, which a Dask dataframe needs."""
        return PredictionSeries(self.shown) if self.flat else ResultFrame(self.shown)


@dataclass
class ResultFrame:
    shown: Presentation

    def build(self, result: Result, index: pd.Index | None) -> pd.DataFrame:
        frame = pa.table(self.shown.to_arrow(result)).to_pandas()
        return frame if index is None else frame.set_axis(index)

    def labelled(self) -> "Form":
        return self


class PredictionSeries(ResultFrame):
    def build(self, result: Result, index: pd.Index | None) -> pd.Series:
        return super().build(result, index).iloc[:, 0].rename("prediction")


Form = Predictions | ResultFrame
