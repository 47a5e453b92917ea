"""Batched tensor routines. Three of them have fused kernels in `cpu` and `cuda`."""
