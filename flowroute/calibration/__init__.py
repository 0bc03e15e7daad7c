"""Thresholds at which a cascade keeps an agreement, an accuracy or a budget on new data."""
