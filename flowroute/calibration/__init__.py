"""Thresholds for a cascade, at which its early answers agree with its last one on new data."""
