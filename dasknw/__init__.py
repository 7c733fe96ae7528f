"""Kernel regression for Parquet data of any size, on Dask."""
