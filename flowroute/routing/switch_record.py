from .recording.entries import SwitchRecord

__all__ = ["SwitchRecord"]
