"""Numba kernels. Each runs on one thread and releases the GIL."""
