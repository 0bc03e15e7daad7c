"""Saving a `transformers` model with flowroute layers. `flowroute.hf` loads what this writes."""
