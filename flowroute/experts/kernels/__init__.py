"""Stacked experts in Triton kernels. Importing any module in here needs Triton."""
