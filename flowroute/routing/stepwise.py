from .early_exit import Stepwise

__all__ = ["Stepwise"]
