"""What a picture of a flow holds, whichever language it is then written in."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, cast

from torch import nn

from .._modules import below
from .._traced import name_of
from ..flow.flow import Flow, wiring_of
from ..flow.merge import Merge
from ..flow.names import kind_name
from ..flow.shapes.specs import describe
from ..graph.wiring import Port
from ..routing.loop import step_limit
from ..routing.recording.entries import stats_of
from ..routing.routed import (
    Routed,
    called_parts_of,
    control_flow_of,
    deciding_name_of,
    deciding_part_of,
)
from .outline import Part
from .tables import duration, shortened

Style = Literal["node", "port", "value", "choice", "joint"]
_LONGEST_LINE = 200


@dataclass(slots=True)
class Box:
    id: str
    lines: list[str]
    style: Style
    heat: float = 0.0  # its share of the time


@dataclass(slots=True)
class Cluster:
    id: str
    lines: list[str]
    is_flow: bool
    items: list["Box | Cluster"] = field(default_factory=list)


@dataclass(slots=True)
class Arrow:
    tail: str
    head: str
    lines: list[str]
    share: float | None = None  # of the rows
    is_control: bool = False
    goes_back: bool = False


@dataclass(slots=True)
class _Ends:
    """Where the edges into a part end, by slot or else by default, and where its own begin."""

    entry: str
    exit: str
    entries: dict[Any, str] = field(default_factory=dict)
    exits: list[tuple[str, str]] = field(default_factory=list)  # a flow's outputs, by name


class Scene:
    """Ids are ours alone, so a user's names appear only in `lines`."""

    def __init__(
        self,
        root: Part,
        specs: Mapping[str, Any],
        routes: Mapping[str, Any],
        seconds: Mapping[str, float],
        depth: int | None,
    ) -> None:
        self._specs, self._routes, self._seconds, self._depth = specs, routes, seconds, depth
        self._ids = (f"n{number}" for number in itertools.count())
        self.arrows: list[Arrow] = []
        self.n_boxes = 0
        module = root.module
        title = module.graph.name if isinstance(module, Flow) else kind_name(module)
        self.top = Cluster("top", _lines(title, *self._time(root)), is_flow=True)
        ends = self._fill(root, self.top, 0)
        if not isinstance(module, Flow):  # which names its own
            first, last = (self._box(self.top, "port", name).id for name in ("input", "output"))
            self.arrows.append(Arrow(first, ends.entry, _lines(self._shape("input"))))
            self.arrows.append(Arrow(ends.exit, last, _lines(self._shape("output"))))

    def _place(self, part: Part, around: Cluster, level: int, style: Style = "node") -> _Ends:
        name, kind = part.name.removeprefix("branches."), kind_name(part.module)
        is_deep = self._depth is not None and level >= self._depth
        if is_deep or not (part.parts or isinstance(part.module, Flow)):
            says_its_kind = name.rpartition(".")[2] == kind.lower()
            lines = [name, *([] if says_its_kind else [kind]), *self._time(part)]
            box = self._box(around, style, *lines)
            box.heat = self._seconds.get(part.path, 0) / (self._seconds.get("") or 1)
            return _Ends(box.id, box.id)
        title = ", ".join([f"{name}: {kind}", *self._time(part)])
        cluster = Cluster(next(self._ids), _lines(title), isinstance(part.module, Flow))
        around.items.append(cluster)
        return self._fill(part, cluster, level + 1)

    def _fill(self, part: Part, cluster: Cluster, level: int) -> _Ends:
        module = part.module
        if isinstance(module, Flow):
            return self._flow(part, cluster, level)
        if isinstance(module, Routed):
            layouts = {"loop": self._loop, "cascade": self._cascade}
            return layouts.get(control_flow_of(module), self._switch)(part, cluster, level)
        return self._container(part, cluster, level)

    def _flow(self, part: Part, cluster: Cluster, level: int) -> _Ends:
        wiring = wiring_of(cast(Flow, part.module))
        tails = {Port(name): self._box(cluster, "port", name).id for name in wiring.inputs}
        entries: dict[Any, str] = {port.owner: box for port, box in tails.items()}
        entries |= dict(enumerate(tails.values()))
        tails |= {Port(name): self._box(cluster, "value", name).id for name in wiring.values}
        tags: dict[Port, list[str]] = {}
        for name, port in wiring.tags.items():
            tags.setdefault(port, []).append(name)

        def arrow(port: Port, head: str, slot: object = None) -> None:
            names = [*tags.get(port, [])[:3], *([] if port.name is None else [port.name])]
            target = f"arg {slot}" if isinstance(slot, int) else slot
            label = " ".join([", ".join(names), *([] if slot is None else [f"→ {target}"])]).strip()
            lines = _lines(label, self._shape(below(part.path, port)))
            self.arrows.append(Arrow(tails[port], head, lines))

        placed: dict[str, _Ends] = {}
        for node, inner in zip(wiring.order, part.parts, strict=True):
            ends = placed[node.name] = self._place(inner, cluster, level)
            exits = dict(ends.exits)
            tails |= {port: exits.get(port.name or "", ends.exit) for port in node.writes}
            in_any_order = isinstance(inner.module, Merge) and inner.module.is_commutative
            for slot, port in node.feeds:
                is_only_or_any = isinstance(slot, int) and (len(node.args) == 1 or in_any_order)
                is_plain = slot in ends.entries or is_only_or_any
                arrow(port, ends.entries.get(slot, ends.entry), None if is_plain else slot)
            self.arrows += [
                Arrow(placed[x].exit, ends.entry, [], is_control=True) for x in node.after
            ]

        outputs = wiring.outputs or dict(zip(["output"], wiring.results, strict=False))
        boxes = [(name, self._box(cluster, "port", name).id) for name in outputs]
        for name, box in boxes:
            arrow(outputs[name], box)
        last = boxes[0][1] if len(boxes) == 1 else self._gather(cluster, boxes, level)
        return _Ends(entries.get(0, last), last, entries, boxes)

    def _gather(self, cluster: Cluster, boxes: list[tuple[str, str]], level: int) -> str:
        """Where the dict of a nested flow's outputs comes from."""
        if not level:
            return ""
        joint = self._box(cluster, "joint").id
        self.arrows += [Arrow(box, joint, []) for _, box in boxes]
        return joint

    def _switch(self, part: Part, cluster: Cluster, level: int) -> _Ends:
        module: Any = part.module
        parts = {inner.name: inner for inner in part.parts}
        deciding, branches = deciding_name_of(module), called_parts_of(module)
        if deciding in parts:
            router = self._place(parts.pop(deciding), cluster, level, "choice")
        else:
            box = self._box(cluster, "choice", deciding, name_of(deciding_part_of(module)))
            router = _Ends(box.id, box.id)
        placed = {name: self._place(inner, cluster, level) for name, inner in parts.items()}
        joint = self._box(cluster, "joint").id
        shares = iter(self._shares(part))
        for name, ends in placed.items():
            share, lines = None, []
            if name in branches:
                share = next(shares, None)
                lines = [] if share is None else [_percent(share)]
            elif name == "branches":  # stacked, and too many for an edge each
                lines = [f"{len(module.branches)} experts"]
                if each := list(shares):
                    lines.append(f"{_percent(min(each))} to {_percent(max(each))} each")
            self.arrows.append(Arrow(router.exit, ends.entry, lines, share))
            self.arrows.append(Arrow(ends.exit, joint, [], share))
        return _Ends(router.entry, joint)

    def _loop(self, part: Part, cluster: Cluster, level: int) -> _Ends:
        loop: Any = part.module
        parts = {inner.name: inner for inner in part.parts}
        body = self._place(parts["body"], cluster, level)
        again = [f"{step_limit(loop)} {'at most' if loop.times is None else 'times'}"]
        entry = self._routes.get(part.path)
        if entry is not None and loop.times is None and entry.steps.numel():
            steps, n_rows = stats_of(entry).total("steps").tolist()
            again.append(f"{steps / max(n_rows, 1):.3g} steps per row")
        test = parts.get(deciding_name_of(loop))
        if test is None:
            self.arrows.append(Arrow(body.exit, body.entry, again, goes_back=True))
            return _Ends(body.entry, body.exit)
        condition = self._place(test, cluster, level, "choice")
        first, second = (body, condition) if test.name == "until" else (condition, body)
        self.arrows.append(Arrow(first.exit, second.entry, []))
        self.arrows.append(Arrow(second.exit, first.entry, again, goes_back=True))
        return _Ends(first.entry, condition.exit)

    def _cascade(self, part: Part, cluster: Cluster, level: int) -> _Ends:
        stages, heads = (
            {
                int(x.name.split(".")[1]): self._place(x, cluster, level)
                for x in part.parts
                if x.name.startswith(prefix)
            }
            for prefix in ("stages.", "heads.")
        )
        joint, shares = self._box(cluster, "joint").id, self._shares(part)
        passed = 0  # exits
        for number, stage in stages.items():
            if (head := heads.get(number)) is not None:
                leaving, passed = shares[passed] if shares else None, passed + 1
                self.arrows.append(Arrow(stage.exit, head.entry, []))
                label = _lines("exit", _percent(leaving))
                self.arrows.append(Arrow(head.exit, joint, label, leaving))
            if (later := stages.get(number + 1)) is not None:
                staying = sum(shares[passed:]) if shares else None
                label = _lines(_percent(staying))
                self.arrows.append(Arrow(stage.exit, later.entry, label, staying))
        return _Ends(stages[0].entry, joint)

    def _container(self, part: Part, cluster: Cluster, level: int) -> _Ends:
        """Only a Sequential says how its children are joined. For others, dashes say "inside"."""
        placed = [self._place(inner, cluster, level) for inner in part.parts]
        if isinstance(part.module, nn.Sequential) and placed:
            self.arrows += [Arrow(a.exit, b.entry, []) for a, b in itertools.pairwise(placed)]
            return _Ends(placed[0].entry, placed[-1].exit)
        box = self._box(cluster, "node", "forward").id
        self.arrows += [Arrow(box, ends.entry, [], is_control=True) for ends in placed]
        return _Ends(box, box)

    def _shares(self, part: Part) -> list[float]:
        """Of the rows, by branch. With k slots for a row they sum to k."""
        entry: Any = self._routes.get(part.path)
        n_rows = 0 if entry is None else stats_of(entry).n_rows()
        return [count / n_rows for count in entry.counts.tolist()] if n_rows else []

    def _shape(self, port: str) -> str:
        spec = self._specs.get(port)
        return "" if spec is None else describe(spec)

    def _time(self, part: Part) -> list[str]:
        return [duration(self._seconds[part.path])] if self._seconds.get(part.path) else []

    def _box(self, cluster: Cluster, style: Style, *lines: str) -> Box:
        box = Box(next(self._ids), _lines(*lines), style)
        cluster.items.append(box)
        self.n_boxes += 1
        return box


def _lines(*lines: str) -> list[str]:
    return [shortened(line, _LONGEST_LINE) for line in lines if line]


def _percent(share: float | None) -> str:
    if share is None:
        return ""
    return f"{share:.0%}" if 0.01 <= share <= 0.99 or share in (0, 1) else f"{share:.2%}"
