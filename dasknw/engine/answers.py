"""The forms in which Python callers get a result: an array, or a frame."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dasknw.model.results import Result, quantities, result_names, to_arrow
from dasknw.model.variables import Variables
from dasknw.options import Regression


@dataclass
class Predictions:
    names: Sequence[str]  # the result column of each target
    flat: bool  # whether one target gives one dimension

    def build(self, result: Result, index: Any = None) -> np.ndarray:
        columns = [result[name] for name in self.names]
        return columns[0] if self.flat else np.column_stack(columns)


class Columns:
    """Every result column, under the names that these options give."""

    def __init__(self, options: Regression, variables: Variables) -> None:
        self._names = result_names(options, variables)
        self._quantities = quantities(options, variables) * len(options.target)

    def build(self, result: Result, index: pd.Index | None) -> pd.DataFrame:
        frame = pa.table(list(to_arrow(result).values()), self._names).to_pandas()
        return frame if index is None else frame.set_axis(index)

    def empty(self, index: pd.Index | None) -> pd.DataFrame:
        kinds = (np.uint8 if quantity == "status" else float for quantity in self._quantities)
        return self.build(
            dict(zip(self._names, (np.empty(0, k) for k in kinds), strict=True)), index
        )


Form = Predictions | Columns
