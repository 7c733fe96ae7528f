"""Tables that can be read in chunks: Parquet, arrays in memory and Dask collections."""
