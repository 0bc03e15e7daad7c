"""A graph in the middle of an edit, where each change costs as much as the edges that it moves."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ..errors import FlowError, suggest
from .wiring import Input, Names, Node, Port, Slot, Wiring

# Tags, outputs and the stream read ports just as nodes do. No node's name has a colon.
TAGS, OUTPUTS, STREAM = ":tags", ":outputs", ":stream"
_HELD = ":held"

Use = tuple[str, Slot]  # who reads a port, and at which of its inputs


class Rewiring(Names):
    """Until `finish`, it may have cycles and unconnected inputs.

    The edges of a node in `nodes` are out of date. `feeds` and `after` hold the present ones.
    """

    inputs: dict[str, Input]
    values: dict[str, str]
    nodes: dict[str, Node]

    def __init__(self, wiring: Wiring) -> None:
        self.inputs, self.values, self.nodes = dict(wiring.inputs), dict(wiring.values), {}
        self.feeds: dict[str, dict[Any, Port]] = {TAGS: {}, OUTPUTS: {}, STREAM: {}}
        self.tags, self.outputs = self.feeds[TAGS], self.feeds[OUTPUTS]
        # Dicts stand for sets, which would have no order. `_uses` goes by the port's owner.
        self._uses: defaultdict[str, dict[Use, None]] = defaultdict(dict)
        self.after: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._before: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self.vacated: defaultdict[str, set[int]] = defaultdict(set)  # positions left unconnected
        self._ranks: dict[str, int] = {}  # where edges leave the order open, it goes by these
        self.touched: dict[str, None] = {}  # the nodes whose inputs have changed
        self._next_rank = itertools.count()
        for node in wiring.order:
            self.add(node)
        for holder, ports in ((TAGS, wiring.tags), (OUTPUTS, wiring.outputs)):
            for name, port in ports.items():
                self.feed(holder, name, port)
        if wiring.stream is not None:
            self.feed(STREAM, 0, wiring.stream)
        self.touched.clear()

    def add(self, node: Node) -> None:
        self.require_free(node.name)
        self.nodes[node.name], self.feeds[node.name], self.touched[node.name] = node, {}, None
        self._ranks[node.name] = next(self._next_rank)
        for slot, port in node.feeds:
            self.feed(node.name, slot, port)
        for first in node.after:
            self.order(first, node.name)

    def feed(self, holder: str, slot: Slot, port: Port) -> None:
        """Have `holder` read `port` at `slot`, in place of whatever it reads there."""
        if port.owner == holder:
            raise FlowError(
                f"Node {holder!r} can't be connected to itself. To repeat it, use a Loop."
            )
        if slot in self.feeds[holder]:
            del self._uses[self.feeds[holder][slot].owner][holder, slot]
        self.feeds[holder][slot] = port
        self._uses[port.owner][holder, slot] = self.touched[holder] = None
        self.vacated[holder].discard(slot)

    def disconnect_slot(self, holder: str, slot: Slot) -> None:
        del self._uses[self.feeds[holder].pop(slot).owner][holder, slot]
        self.touched[holder] = None
        if isinstance(slot, int):
            self.vacated[holder].add(slot)

    def uses(self, owner: str) -> list[tuple[Use, Port]]:
        return [(use, self.feeds[use[0]][use[1]]) for use in self._uses[owner]]

    def redirect(self, old: Port, new: Port) -> None:
        """Whatever reads `old` reads `new`, but for the node that makes `new`."""
        for (holder, slot), port in self.uses(old.owner):
            if port == old and holder != new.owner:
                self.feed(holder, slot, new)

    def target(self, address: object) -> tuple[str, Slot | None]:
        """The node in "node" or "node:input", and the input if there is one."""
        name, colon, slot = (
            address.partition(":") if isinstance(address, str) else (address, "", "")
        )
        name = self.node(name).name
        if colon and (not slot or slot.startswith("-")):
            raise FlowError(
                f"{address!r} names no input. Use a number from 0 or a keyword, as in '{name}:0'."
            )
        is_number = slot.isascii() and slot.isdigit() and len(slot) < 10
        return name, None if not colon else int(slot) if is_number else slot

    def connect(self, port: Port, name: str, slot: Slot | None) -> None:
        feeds = self.feeds[name]
        if slot is None:
            if any(isinstance(at, int) for at in self._slots([port], name)):
                return
            slot = min(self.vacated[name], default=0)
        if feeds.get(slot, port) != port:
            free = next(position for position in range(len(feeds) + 1) if position not in feeds)
            raise FlowError(
                f"Input '{name}:{slot}' already has a producer, {str(feeds[slot])!r}, so "
                f"{str(port)!r} can't be another. Disconnect that one first, or name another "
                f"input, such as '{name}:{free}'."
            )
        self.feed(name, slot, port)

    def disconnect(self, source: str, name: str, slot: Slot | None) -> None:
        """A node as `source` stands for all of its outputs."""
        port, feeds = self.port(source), self.feeds[name]
        ports = self.nodes[source].writes if source in self.nodes else [port]
        slots = self._slots(ports, name) if slot is None else [slot] * (feeds.get(slot) in ports)
        ordered = slot is None and source in self.after[name]
        if not slots and not ordered:
            edges = ", ".join(f"{str(read)!r} -> '{name}:{at}'" for at, read in feeds.items())
            target = name if slot is None else f"{name}:{slot}"
            remedy = f"Choose from {edges}." if edges else "Nothing feeds that node."
            raise FlowError(f"There is no edge from {source!r} to {target!r}. {remedy}")
        for at in slots:
            self.disconnect_slot(name, at)
        if ordered:
            del self.after[name][source], self._before[source][name]

    def _slots(self, ports: list[Port], name: str) -> list[Slot]:
        """Where a node reads these ports of one owner, by the shorter of the two ways to tell."""
        feeds, uses = self.feeds[name], self._uses[ports[0].owner]
        slots = feeds if len(feeds) < len(uses) else [at for holder, at in uses if holder == name]
        return [at for at in slots if feeds[at] in ports]

    def order(self, first: str, then: str) -> None:
        if first == then:
            raise FlowError(f"Node {first!r} can't run after itself. Name two nodes.")
        self.after[then][first] = self._before[first][then] = None

    def remove(self, names: Collection[str], *, bypass: bool = False) -> None:
        """Remove nodes, inputs and values, with their edges and tags, if nothing else uses them."""
        going = set(names)
        for name in names:
            if bypass and 0 not in self.feeds[name]:
                raise FlowError(
                    f"Node {name!r} has no input 0 to pass on. Connect one, or leave out `bypass`."
                )
            passed_on = self.nodes[name].writes[0] if bypass else None
            for (holder, slot), port in self.uses(name):
                stays = holder not in going or (bypass and slot == 0)
                if stays and port != passed_on and not self._is_idle(holder):
                    raise _still_used(name, holder, slot, is_node=name in self.nodes)
        # Upstream first, or a chain's readers would move once for each node.
        for name in sorted(names, key=lambda name: self._ranks.get(name, 0)):
            if bypass and 0 in self.feeds[name]:  # it may be gone, in a cycle of nodes that all go
                self.dissolve(name, [self.feeds[name][0]])
            else:
                self._delete(name)

    def substitute(self, names: list[str], node: Node, successors: Mapping[Port, Port]) -> None:
        """Put a node in the place of some. What read one of their ports reads its successor."""
        going = set(names)
        firsts = [x for name in names for x in self.after[name] if x not in going]
        thens = [x for name in names for x in self._before[name] if x not in going]
        uses = [
            x
            for name in names
            for x in self.uses(name)
            if x[0][0] not in going and x[1] in successors
        ]
        for (holder, slot), _ in uses:  # held, and so kept in their order, while the name is free
            self.feed(holder, slot, Port(_HELD))
        rank = max(self._ranks[x] for x in (names[0], *node.waits_for) if x in self.nodes)
        for name in names:
            self._delete(name)
        self.add(dataclasses.replace(node, after=tuple(firsts)))
        self._ranks[node.name] = rank
        for then in thens:
            self.order(node.name, then)
        for (holder, slot), port in uses:
            self.feed(holder, slot, successors[port])

    def dissolve(self, name: str, sources: list[Port]) -> None:
        """Remove a node whose outputs are just these ports. Its readers keep their place."""
        firsts, thens = list(self.after[name]), list(self._before[name])
        readers = [holder for (holder, _), _ in self.uses(name) if holder in self.nodes]
        for old, source in zip(self.nodes[name].writes, sources, strict=False):
            self.redirect(old, source)
        pairs = [(first, then) for first in firsts for then in thens + readers]
        pairs += [(x.owner, then) for x in sources for then in thens if x.owner in self.nodes]
        for first, then in pairs:
            if first != then:
                self.order(first, then)
        self._delete(name)

    def _delete(self, name: str) -> None:
        for (holder, slot), _ in self.uses(name):
            self.disconnect_slot(holder, slot)
        for slot in list(self.feeds.get(name, ())):
            self.disconnect_slot(name, slot)
        for first in self.after.pop(name, ()):
            del self._before[first][name]
        for then in self._before.pop(name, ()):
            del self.after[then][name]
        tables: list[dict[str, Any]] = [self.nodes, self.inputs, self.values, self.feeds]
        for table in (*tables, self.vacated, self.touched):
            table.pop(name, None)

    def _is_idle(self, holder: str) -> bool:
        return holder == TAGS or (holder == STREAM and bool(self.outputs))

    def remove_output(self, name: object) -> None:
        if not isinstance(name, str) or name not in self.outputs:
            raise FlowError(f"There is no output {name!r}. {suggest(name, self.outputs)}")
        self.disconnect_slot(OUTPUTS, name)

    def unneeded(self) -> list[str]:
        """The nodes and values that no result depends on."""
        results = self.outputs or self.feeds[STREAM]
        if not results:
            raise FlowError(
                "The flow returns nothing, so all would be pruned. Add an output first."
            )
        stack = [port.owner for port in results.values()]
        stack += [name for name, node in self.nodes.items() if node.has_effect]
        needed = set()
        while stack:
            if (name := stack.pop()) not in needed:
                needed.add(name)
                stack += [port.owner for port in self.feeds.get(name, {}).values()]
        return [name for name in (*self.nodes, *self.values) if name not in needed]

    def finish(self, name: str | None, metadata: dict[str, Any]) -> Wiring:
        ranked = sorted(self.nodes, key=self._ranks.__getitem__)
        nodes = {name: self._finished(self.nodes[name]) for name in ranked}
        stream = self.feeds[STREAM].get(0)
        wiring = Wiring(
            self.inputs, self.values, nodes, self.tags, self.outputs, stream, name, metadata
        )
        return dataclasses.replace(wiring, nodes={node.name: node for node in wiring.order})

    def _finished(self, node: Node) -> Node:
        feeds, after = self.feeds[node.name], tuple(self.after[node.name])
        if node.name not in self.touched and after == node.after:
            return node
        kwargs = tuple((slot, port) for slot, port in feeds.items() if isinstance(slot, str))
        positions = range(len(feeds) - len(kwargs))
        refuse_unconnected(node.name, (position for position in positions if position not in feeds))
        args = tuple(feeds[position] for position in positions)
        return dataclasses.replace(node, args=args, kwargs=kwargs, after=after)


def refuse_unconnected(name: str, slots: Iterable[Slot]) -> None:
    for slot in slots:
        address = f"{name}:{slot}"
        raise FlowError(
            f"Input {address!r} is unconnected. Feed it with connect(port, {address!r}), or "
            "remove the node."
        )


def _still_used(name: str, holder: str, slot: Slot, *, is_node: bool) -> FlowError:
    user, remedy = repr(f"{holder}:{slot}"), "Disconnect that first"
    if holder == OUTPUTS:
        user, remedy = f"the output {slot!r}", "Remove that output first"
    elif holder == STREAM:
        user, remedy = "the flow's result", "Choose another with set_result first"
    bypass = ", or pass bypass=True to put its input in the place of its first output" * is_node
    return FlowError(f"{name!r} can't be removed: it is still used by {user}. {remedy}{bypass}.")
