"""A summary as text and as HTML."""

import html
import unicodedata
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..errors import count_of, printable
from ..flow.shapes.specs import describe

if TYPE_CHECKING:
    from .summary import Figures, Summary

_TEXT_COLUMNS = 3  # the first ones, which align left
_WIDEST_CELL = 60


def as_text(summary: "Summary") -> str:
    header, *body = _cells(summary, indent="  ")
    widths = [max(map(_width, column)) for column in zip(header, *body, strict=True)]

    def line(cells: list[str]) -> str:
        padded = [
            cell + space if column < _TEXT_COLUMNS else space + cell
            for column, cell in enumerate(cells)
            for space in [" " * (widths[column] - _width(cell))]
        ]
        return "  ".join(padded).rstrip()

    rule = "-" * (sum(widths) + 2 * len(widths) - 2)
    table = [line(header), rule, *map(line, body[:-1]), rule, line(body[-1])]
    return "\n".join([printable(summary._title), *table, *_footer(summary)])


def as_html(summary: "Summary") -> str:
    def line(cells: list[str], tag: str) -> str:
        aligned = ["left" if column < _TEXT_COLUMNS else "right" for column in range(len(cells))]
        pairs = zip(aligned, map(html.escape, cells), strict=True)
        style = "white-space:pre;padding:0.1em 0.6em;text-align"
        return "".join(f'<{tag} style="{style}:{side}">{cell}</{tag}>' for side, cell in pairs)

    header, *body, total = _cells(summary, indent="    ")
    rows = "\n".join(f"<tr>{line(cells, 'td')}</tr>" for cells in body)
    footer = "<br>".join(map(html.escape, _footer(summary)))
    # Notebooks would read the text between two dollar signs as mathematics.
    return (
        '<div class="tex2jax_ignore mathjax_ignore"><table>\n'
        f"<caption>{html.escape(printable(summary._title))}</caption>\n"
        f"<thead><tr>{line(header, 'th')}</tr></thead>\n<tbody>\n{rows}\n</tbody>\n"
        f"<tfoot><tr>{line(total, 'th')}</tr></tfoot>\n</table><p>{footer}</p></div>"
    )


def _cells(summary: "Summary", indent: str) -> list[list[str]]:
    """The header, a line for each row, and the total. It has no column that says nothing."""
    everything: list[Figures] = [*summary.rows.values(), summary]
    columns: dict[str, Callable[[Any], str]] = {"Parameters": _parameters}
    if any(x.active_parameters != x.parameters for x in everything):
        columns["Active"] = lambda x: f"{x.active_parameters:,}"
    columns["FLOPs"] = _flops
    if any(
        x.observed_flops not in (None, x.cheapest_flops) or x.cheapest_flops != x.costliest_flops
        for x in everything
    ):
        columns["Observed"] = lambda x: _scaled(x.observed_flops)
        if summary.observed_flops is None:
            del columns["Observed"]
    columns["Activations"] = lambda x: _bytes(x.activation_bytes)
    if summary.seconds is not None:
        columns["Time"] = lambda x: duration(x.seconds)
    lines = [["Node", "Type", "Output", *columns]]
    for row in summary.rows.values():
        name, kind, output = map(shortened, (row._name, row.type, describe(row.output)))
        lines.append(
            [indent * row._depth + name, kind, output, *(f(row) for f in columns.values())]
        )
    return [*lines, ["Total", "", "", *(show(summary) for show in columns.values())]]


def _footer(summary: "Summary") -> list[str]:
    counts = ", ".join(
        count_of(n, noun.removesuffix("s")) for noun, n in summary.graph_size.items()
    )
    types = ", ".join(f"{n} {shortened(kind)}" for kind, n in summary.types.items())
    lines = [f"{counts}. {types}." if types else f"{counts}."]
    if summary.trainable_parameters != summary.parameters:
        lines.append(f"{summary.trainable_parameters:,} of the parameters are trainable.")
    return lines + summary._notes


def _parameters(figures: Any) -> str:
    shared = getattr(figures, "_repeats_parameters", False)
    return f"{'(shared) ' if shared else ''}{figures.parameters:,}"


def _flops(figures: "Figures") -> str:
    low, high = figures.cheapest_flops, figures.costliest_flops
    return _scaled(high) if low == high else f"{_scaled(low)} to {_scaled(high)}"


def _scaled(count: int | None) -> str:
    return _with_unit(count, 1000, ["", " k", " M", " G", " T", " P"])


def _bytes(count: int | None) -> str:
    return _with_unit(count, 1024, [" B", " KiB", " MiB", " GiB", " TiB"])


def duration(seconds: float) -> str:
    return _with_unit(seconds * 1e6, 1000, [" µs", " ms", " s"])


def _with_unit(number: float | None, step: int, units: list[str]) -> str:
    if number is None:
        return "?"
    while number >= step - 0.5 and len(units) > 1:
        number, units = number / step, units[1:]
    return f"{number:.0f}{units[0]}" if number >= 100 else f"{number:.3g}{units[0]}"


def shortened(text: str, width: int = _WIDEST_CELL) -> str:
    """Printable, and with its middle left out if it is long."""
    text = printable(text)
    return text if len(text) <= width else f"{text[: width // 2]}...{text[-width // 2 + 3 :]}"


def _width(text: str) -> int:
    """In a terminal, where some scripts take two columns for a character and accents none."""
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(letter) in "WF" for letter in text)
    return len(text) + wide - sum(unicodedata.combining(letter) > 0 for letter in text)
