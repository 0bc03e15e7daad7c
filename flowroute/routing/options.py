from .branches import keys_of

__all__ = ["keys_of"]
