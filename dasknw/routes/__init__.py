"""Compiled ways to get the same sums from training rows."""
