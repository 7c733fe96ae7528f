"""Weighted quantiles of the rows in each query's window."""
