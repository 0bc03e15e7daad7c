"""Stacked experts on CUDA: torch's grouped product, and our own Triton kernels."""
