"""The mathematics, free of I/O: columns, geometry, kernels, sums and their finishing."""
