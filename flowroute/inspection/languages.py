"""A scene in DOT and in Mermaid."""

import re
from collections.abc import Iterator

from .scene import Arrow, Box, Cluster, Scene

_FILLS = {"node": "#ffffff", "port": "#e3f0e6", "value": "#eeeeee", "choice": "#fdf0cf"}
_HOT = (0xF2, 0x8B, 0x6B)  # the fill of a node that takes all of the time
_LINE, _FLOW_FILL, _CONTROL_FILL = "#55606e", "#f7f8fa", "#edf2fb"
_FONT = 'fontname="Helvetica,Arial,sans-serif"'

_DOT_SHAPES = {
    "node": 'shape=box, style="rounded,filled"',
    "port": "shape=ellipse, style=filled",
    "value": "shape=box, style=filled",
    "choice": "shape=hexagon, style=filled, margin=0.02",
    "joint": "shape=point, width=0.09",
}
_MERMAID_SHAPES = {
    "node": ("(", ")"),
    "port": ("([", "])"),
    "value": ("[", "]"),
    "choice": ("{{", "}}"),
    "joint": ("((", "))"),
}


def as_dot(scene: Scene) -> str:
    lines = [
        "digraph flow {",
        f"  graph [label={_dot_text(scene.top.lines)}, labelloc=t, ranksep=0.3, {_FONT}];",
        f'  node [color="{_LINE}", fontsize=11, height=0.3, {_FONT}];',
        f'  edge [color="{_LINE}", fontcolor="{_LINE}", fontsize=9, arrowsize=0.7, {_FONT}];',
        *_dot_items(scene.top, "  "),
        *map(_dot_arrow, scene.arrows),
    ]
    return "\n".join(lines) + "\n}\n"


def _dot_items(cluster: Cluster, indent: str) -> Iterator[str]:
    for item in cluster.items:
        label = f"label={_dot_text(item.lines)}"
        if isinstance(item, Box):
            look = f'{_DOT_SHAPES[item.style]}, fillcolor="{_fill(item)}"'
            yield f"{indent}{item.id} [{label}, {look}];"
            continue
        look = f'style="rounded,filled", color="#b8c0cc", fillcolor="{_cluster_fill(item)}"'
        yield f"{indent}subgraph cluster_{item.id} {{"
        yield f"{indent}  graph [{label}, labeljust=l, fontsize=11, {look}];"
        yield from _dot_items(item, indent + "  ")
        yield f"{indent}}}"


def _dot_arrow(arrow: Arrow) -> str:
    # The space keeps a label off its line.
    looks = [f"label={_dot_text([f' {line}' for line in arrow.lines])}"] if arrow.lines else []
    looks += ["style=dashed"] if arrow.is_control else ["style=dotted"] if arrow.share == 0 else []
    looks += [f"penwidth={_thickness(arrow.share)}"] if arrow.share else []
    ends = f"{arrow.tail} -> {arrow.head}"
    if arrow.goes_back:  # laid out as a forward edge, which keeps the loop's parts in their order
        ends, looks = f"{arrow.head} -> {arrow.tail}", [*looks, "dir=back"]
    return f"  {ends} [{', '.join(looks)}];" if looks else f"  {ends};"


def _dot_text(lines: list[str]) -> str:
    """Graphviz reads backslash escapes, and HTML's entities too, in a plain label."""
    escaped = (x.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for x in lines)
    return '"' + "\\n".join(escaped) + '"'


def as_mermaid(scene: Scene) -> str:
    lines = ["flowchart TD", *_mermaid_items(scene.top, "  ")]
    for arrow in scene.arrows:
        line = "-.->" if arrow.is_control or arrow.share == 0 else "-->"
        label = f"|{_mermaid_text(arrow.lines)}|" if arrow.lines else ""
        lines.append(f"  {arrow.tail} {line}{label} {arrow.head}")
    for number, arrow in enumerate(scene.arrows):
        if arrow.share:
            lines.append(f"  linkStyle {number} stroke-width:{_thickness(arrow.share)}px")
    lines += [
        f"  classDef {k}_ fill:{fill},stroke:{_LINE},color:#000" for k, fill in _FILLS.items()
    ]
    return "\n".join([*lines, f"  classDef joint_ fill:{_LINE},stroke:{_LINE}"]) + "\n"


def _mermaid_items(cluster: Cluster, indent: str) -> Iterator[str]:
    for item in cluster.items:
        if isinstance(item, Box):
            left, right = _MERMAID_SHAPES[item.style]
            yield f"{indent}{item.id}{left}{_mermaid_text(item.lines)}{right}:::{item.style}_"
            if item.heat:
                yield f"{indent}style {item.id} fill:{_fill(item)}"
            continue
        yield f"{indent}subgraph {item.id}[{_mermaid_text(item.lines)}]"
        yield from _mermaid_items(item, indent + "  ")
        yield f"{indent}end"
        yield f"{indent}style {item.id} fill:{_cluster_fill(item)},stroke:#b8c0cc,color:#000"


def _mermaid_text(lines: list[str]) -> str:
    """Mermaid reads HTML, Markdown, icons and mathematics in a label, but not in an entity.

    It also marks entities with ligatures and signs of its own, so only letters of ASCII are safe.
    """
    unsafe = re.compile(r"[^A-Za-z0-9 ,]|^ | $|(?<= ) ")
    return '"' + ("<br>".join(unsafe.sub(_entity, line) for line in lines) or " ") + '"'


def _entity(match: re.Match[str]) -> str:
    letter, before, after = match[0], match.string[: match.start()], match.string[match.end() :]
    is_inside_word = letter in "_." and before[-1:].isalnum() and after[:1].isalnum()
    is_plain = letter.isalpha() and letter != "\N{LATIN SMALL LIGATURE FL}"
    return letter if is_inside_word or is_plain else f"#{ord(letter)};"


def _fill(box: Box) -> str:
    if not box.heat or box.style != "node":
        return _FILLS.get(box.style, _LINE)
    return "#" + "".join(
        f"{round(255 + (hot - 255) * min(box.heat, 1) ** 0.5):02x}" for hot in _HOT
    )


def _cluster_fill(cluster: Cluster) -> str:
    return _FLOW_FILL if cluster.is_flow else _CONTROL_FILL


def _thickness(share: float) -> str:
    return f"{0.7 + 3.3 * min(share, 1):.1f}"
