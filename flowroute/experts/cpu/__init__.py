"""Stacked experts on the CPU. `methods.py` picks one of the other files for each call."""
