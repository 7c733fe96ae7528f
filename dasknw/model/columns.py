"""Columns as sources give them, and their conversion to numbers and labels."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

Column = np.ndarray | pa.Array | pa.ChunkedArray  # a NumPy column is numeric, with NaN for null
Columns = Mapping[str, Column]
