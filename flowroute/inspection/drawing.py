"""`draw`."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from ..errors import FlowError, kind_of, require_size
from ..flow.shapes.inference import ShapeInference
from ..routing.recording.record import Record, paired
from .outline import outline
from .scene import Arrow, Box, Cluster, Scene
from .summary import Summary

MAX_BOXES = 2_000  # for Graphviz, whose layout takes far more than linear time
_LAYOUT_SECONDS = 120
_TEXT_FORMATS = {".dot": "dot", ".gv": "dot", ".mmd": "mermaid"}
_IMAGE_FORMATS = (".svg", ".png", ".pdf")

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


class Drawing:
    """A picture of a flow. It shows in a notebook."""

    def __init__(self, scene: Scene) -> None:
        self._scene = scene

    @property
    def dot(self) -> str:
        """Its source for Graphviz."""
        return as_dot(self._scene)

    @property
    def mermaid(self) -> str:
        """Its source for Mermaid, which Markdown pages can show."""
        return as_mermaid(self._scene)

    @functools.cached_property
    def svg(self) -> str:
        """The picture as SVG. This needs Graphviz."""
        return self._render("svg").decode()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the format that the suffix names: .svg, .png, .pdf, .dot, .gv or .mmd."""
        suffix = Path(path).suffix.lower() if isinstance(path, (str, os.PathLike)) else None
        if suffix in _TEXT_FORMATS:
            content = getattr(self, _TEXT_FORMATS[suffix]).encode()
        elif suffix in _IMAGE_FORMATS:
            content = self._render(suffix[1:])
        else:
            known = ", ".join([*_IMAGE_FORMATS, *_TEXT_FORMATS])
            raise FlowError(f"The path {path!r} names no format. End it in one of {known}.")
        Path(path).write_bytes(content)

    def _render(self, kind: str) -> bytes:
        smaller = "Draw less, with `depth` or graph.cut, or use .dot or .mermaid."
        if self._scene.n_boxes > MAX_BOXES:
            raise FlowError(
                f"The picture has {self._scene.n_boxes:,} boxes, and the limit for a layout is "
                f"{MAX_BOXES:,}. {smaller}"
            )
        program = shutil.which("dot")
        if program is None:
            raise FlowError(
                "Layout needs Graphviz, whose program `dot` is not on the PATH. Install it with "
                "`apt install graphviz`, `brew install graphviz` or `conda install graphviz`. "
                ".dot and .mermaid work without it."
            )
        try:
            done = subprocess.run(
                [program, f"-T{kind}"],
                input=self.dot.encode(),
                capture_output=True,
                timeout=_LAYOUT_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise FlowError(f"Graphviz took over {_LAYOUT_SECONDS} s. {smaller}") from None
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip()[:300]
            raise FlowError(f"Graphviz failed: {said}. {smaller}")
        return done.stdout

    def _repr_svg_(self) -> str | None:
        try:
            return self.svg
        except FlowError:
            return None

    def _repr_markdown_(self) -> str | None:
        """Where Graphviz can't, a notebook may draw the Mermaid."""
        try:
            return None if self.svg else ""
        except FlowError as error:
            fits = self._scene.n_boxes <= MAX_BOXES
            return f"{error}\n\n```mermaid\n{self.mermaid}```" if fits else str(error)

    def __repr__(self) -> str:
        return f"<drawing of {self._scene.n_boxes} boxes: use .svg, .dot, .mermaid or .save(path)>"


def draw(
    flow: nn.Module,
    /,
    *example: Any,
    record: Record | None = None,
    profile: Summary | None = None,
    depth: int | None = None,
    **keywords: Any,
) -> Drawing:
    """A picture of a flow, or of any module that holds flows or switches.

    Args:
        example, keywords: The arguments of one call, which give the shapes on the edges. Without
            them, the shapes come from `profile` or from the declared inputs. If an input is named
            `record`, `profile` or `depth`, pass it by position.
        record: From `flowroute.record`. The edges then show their share of the rows.
        profile: From `flowroute.profile`. The nodes then show their time, and the edges show their
            share of the rows in the profiled call.
        depth: How many levels of nested flows and switches to open. By default, all.

    >>> from flowroute import FlowBuilder
    >>> print(draw(FlowBuilder(nn.ReLU()).build()).mermaid)  # doctest: +ELLIPSIS
    flowchart TD
      n0(["x"]):::port_
      n1("relu"):::node_
    ...
    """
    if any(isinstance(x, (Record, Summary)) for x in example):
        raise FlowError("A record or a profile is no input. Pass it as `record=` or `profile=`.")
    if profile is not None and not isinstance(profile, Summary):
        raise FlowError(f"The profile is {kind_of(profile)}. Pass what flowroute.profile returns.")
    depth = None if depth is None else require_size(depth, "depth", at_least=0)
    inference = ShapeInference(flow, example, keywords)
    root, seconds = outline(inference.model), {}
    if profile is not None:
        if [part.path for part, _ in root.walk()][1:] != list(profile.rows):
            raise FlowError("The profile is of another flow. Profile this one, as it is now.")
        seconds = {path: x.seconds or 0.0 for path, x in {"": profile, **profile.rows}.items()}

    routes: Any = {} if profile is None else profile._routes or {}
    if record is not None:  # a shared switch has one entry, for all of its places
        entries: dict[nn.Module, Any] = {
            x: record[s.path] for x, s in paired(inference.model, record)
        }
        routes = {
            part.path: entries[part.module] for part, _ in root.walk() if part.module in entries
        }

    specs: Any = {}
    if profile is not None and inference.example is None:
        specs = profile._ports
    elif inference.example is not None or any(
        x.shape is not None for x in inference.declared.values()
    ):
        specs = inference.specs()  # a flow that does not fit is drawn too
    return Drawing(Scene(root, specs, routes, seconds, depth))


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
