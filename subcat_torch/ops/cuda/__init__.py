"""Triton kernels. None uses atomics, so results repeat exactly."""
