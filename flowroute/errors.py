"""The library's one error, and the helpers that word it and check plain arguments."""

import difflib
import math
import operator
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

__all__ = ["FlowError"]

_MOST_NAMES_LISTED = 8
_LARGEST = sys.float_info.max


class FlowError(ValueError):
    """A mistake in the use of flowroute. The message gives the cause, then the remedy."""


class MissingKeyError(FlowError, KeyError):
    """A `KeyError` too, as a mapping's `get` and `in` expect."""

    __str__ = FlowError.__str__


class UnfinishedError(FlowError, AttributeError):
    """An `AttributeError` too, as `hasattr` expects."""


class Unfinished:
    """Something that is easily mistaken for its own result, such as a builder for its flow."""

    _description: str  # for messages, with the step that is missing


def locate(error: Exception, place: str, detail: str = "") -> None:
    """Say where `error` happened: in the message of our own errors, in a note on any other."""
    if type(error) is FlowError:
        error.args = (f"In {place}: {error}",)
    else:
        error.add_note(f"Raised in {place}{detail}.")


def suggest(name: object, known: Iterable[str]) -> str:
    """The remedy for an unknown name: the closest known one, or else the first few."""
    names = list(known)
    if not names:
        return "There are none yet."
    closest = difflib.get_close_matches(str(name), names, n=1)
    # A port's own name is a likely slip for "node:port", however long the node's name is.
    closest = [other for other in names if other.endswith(f":{name}")] or closest
    if closest:
        return f"Did you mean {closest[0]!r}?"
    more = ", ..." if len(names) > _MOST_NAMES_LISTED else ""
    return f"Use one of {', '.join(map(repr, names[:_MOST_NAMES_LISTED]))}{more}."


def printable(text: str) -> str:
    """`text` on one line, with an escape for each character that does not show as itself."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    )


def first_line(error: BaseException | str) -> str:
    """The start of another error's message, to quote within a sentence of ours."""
    return printable(str(error).strip().partition("\n")[0].rstrip("."))


def count_of(number: int, noun: str, plural: str = "") -> str:
    """`number` with its noun: "1 row", "3 rows"."""
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def kind_of(value: object) -> str:
    """What a message calls a value of the wrong type: "None", "a list", "an int"."""
    if value is None:
        return "None"
    if isinstance(value, Unfinished):
        return value._description
    name = type(value).__name__.replace("FakeTensor", "Tensor")  # what it is in a real call
    return f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"


def shape_or_kind(value: Any) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else kind_of(value)


def require_size(value: Any, name: str, *, at_least: int = 1) -> int:
    is_many = isinstance(value, Tensor) and value.numel() != 1
    if is_many or not hasattr(value, "__index__") or isinstance(value, bool) or value < at_least:
        raise FlowError(f"{name} is {value!r}. Pass an int of {at_least} or more.")
    return operator.index(value)


def require_number(
    value: Any, name: str, *, above: float | None = None, at_most: float = math.inf
) -> float:
    """A finite number that is at least 0, or with `above`, more than that."""
    # Written so that Dynamo can trace it for a float that changes between calls.
    number = float(value) if isinstance(value, float) or hasattr(value, "__float__") else math.nan
    if not (number >= 0 if above is None else number > above) or number > min(at_most, _LARGEST):
        low = "0 or more" if above is None else f"above {above}"
        high = "" if math.isinf(at_most) else f" and at most {at_most}"
        raise FlowError(f"{name} is {value!r}. Pass a finite number, {low}{high}.")
    return number


def require_one_of(value: Any, name: str, allowed: Sequence[str]) -> str:
    if value not in allowed:
        raise FlowError(f"{name} is {value!r}. Use one of {', '.join(map(repr, allowed))}.")
    return str(value)


def require_options(options: Iterable[str], cls: type, via: type | None = None) -> None:
    """Refuse an option that is passed on to `cls`, perhaps `via` a class with its own."""
    known = vars(cls)["__init__"].__kwdefaults__ or {}
    for option in options:
        if option not in known:
            own = {} if via is None else vars(via)["__init__"].__kwdefaults__
            owner = cls.__name__ if via is None else f"{via.__name__}, with its {cls.__name__},"
            raise FlowError(f"{owner} has no option {option!r}. {suggest(option, own | known)}")
