from .recording.entries import LoopRecord

__all__ = ["LoopRecord"]
