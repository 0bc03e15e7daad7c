"""Weights in 8 or 4 bits: their format, their products, and the tensor that a module holds."""
