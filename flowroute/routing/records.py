from .recording.record import Record, record

__all__ = ["Record", "record"]
