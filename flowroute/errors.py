"""The library's one error, and the helpers that word it."""

import difflib
from collections.abc import Iterable

__all__ = ["FlowError"]

_MOST_NAMES_LISTED = 8


class FlowError(ValueError):
    """A mistake in the use of flowroute. The message gives the cause, then the remedy."""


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


def count_of(number: int, noun: str, plural: str = "") -> str:
    """`number` with its noun: "1 row", "3 rows"."""
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def kind_of(value: object) -> str:
    """What a message calls a value of the wrong type: "None", "a list", "an int"."""
    if value is None:
        return "None"
    name = type(value).__name__
    return f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"
