"""Saving a model for other libraries: as a `transformers` folder, or in ONNX."""
