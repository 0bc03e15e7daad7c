"""`draw`."""

import functools
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from torch import nn

from ..errors import FlowError, kind_of, require_size
from ..flow.shapes.inference import ShapeInference
from ..routing.recording.record import Record, paired
from .languages import as_dot, as_mermaid
from .outline import outline
from .scene import Scene
from .summary import Summary

MAX_BOXES = 2_000  # for Graphviz, whose layout takes far more than linear time
_LAYOUT_SECONDS = 120
_TEXT_FORMATS = {".dot": "dot", ".gv": "dot", ".mmd": "mermaid"}
_IMAGE_FORMATS = (".svg", ".png", ".pdf")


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
