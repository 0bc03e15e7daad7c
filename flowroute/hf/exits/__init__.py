"""Early exit for the classifiers of `transformers`."""
