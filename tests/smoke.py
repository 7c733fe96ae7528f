"""A few seconds of what the demo leaves out, for `make lowest`. It needs no test library."""

import tempfile

import dask.array as da
import dask.dataframe as dd
import distributed.dashboard.scheduler  # noqa: F401 (the dashboard extra)
import numpy as np
import pandas as pd
import s3fs  # noqa: F401 (the s3 extra)

import dasknw
from dasknw.executors.connect import open_executor
from dasknw.options import Cluster

x, noise = np.random.default_rng(0).random((2, 400))
rows = pd.DataFrame({"x": x, "y": np.sin(6 * x) + noise / 10})
X, y = rows[["x"]], rows["y"]
weights = 1 / (1 + (np.subtract.outer(x, x) / 0.1) ** 4)
expected = weights @ y / weights.sum(axis=1)
options = {"bandwidth": 0.1, "kernel": lambda u: 1 / (1 + u**4) if u > 0 else 1.0}
model = dasknw.KernelRegressor(**options)

np.testing.assert_allclose(model.fit(X, y).predict(X), expected, atol=1e-6)
assert dasknw.KernelRegressor().fit(X, y).score(X, y) > 0.99

frame = dd.from_pandas(rows, npartitions=3)
model.fit(frame[["x"]], frame["y"])
np.testing.assert_allclose(model.predict(frame[["x"]]).compute(), expected, atol=1e-6)
found = model.predict_frame(frame[["x"]]).compute()
np.testing.assert_allclose(found["prediction"], expected, atol=1e-6)

array = da.from_array(x[:, None], chunks=150)
model.fit(array, da.from_array(y.to_numpy(), chunks=150))
np.testing.assert_allclose(model.predict(array).compute(), expected, atol=1e-6)

with tempfile.TemporaryDirectory() as folder:
    data, output = f"{folder}/rows.parquet", f"{folder}/scores"
    rows.to_parquet(data)
    files = {"train": data, "query": data, "output": output, "cache": f"{folder}/cache"}
    dasknw.score(**files, target="y", features=["x"], workers=1, **options)
    np.testing.assert_allclose(dasknw.read(output)["prediction"], expected, atol=1e-6)

# The shuffle is built from parts of Dask that are not public.
with open_executor(Cluster(workers=1)) as executor:
    exchange = executor.shuffle(lambda n: ({n % 2: n}, None), [(n,) for n in range(5)], 2, "")
    assert executor.gather([executor.submit(lambda sent: sent.receive(0), exchange)]) == [[0, 2, 4]]
print("The estimator, Dask collections and a local cluster give the formula's values.")
