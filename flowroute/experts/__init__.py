"""Stacked experts, the ways to run them, and the layers that are made of them."""
