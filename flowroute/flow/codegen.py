"""From a graph to straight-line Python.

A loop over nodes would cost time on every call, and `torch.compile` gives up on a whole frame that
has a graph break inside a loop. Input names are checked identifiers; every other name of a user's
enters the code through `repr`.
"""

import heapq
import itertools
import linecache
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any, NoReturn

from ..errors import FlowError, kind_of
from ..graph.wiring import Node, Port, Wiring
from ..routing.streams import cloned
from .constants import check_input, is_constrained, require, value_of

_serial = itertools.count(1)
_compiled: weakref.WeakValueDictionary[str, CodeType] = weakref.WeakValueDictionary()
# The globals of all programs. Dynamo keeps compiled code there, for any flow with the same code.
_HELPERS: dict[str, Any] = {}


@dataclass(slots=True)
class Program:
    code: str
    function: Callable[..., Any]  # takes the flow, then its inputs
    node_at: Mapping[int, str]  # by line number
    compiled: CodeType
    signed: Callable[..., Any] | None = None  # `Flow.forward`, with the signature of `function`

    def failed_node(self, error: BaseException) -> str | None:
        """The node that raised `error`, which the caller of `function` has just caught."""
        inner = error.__traceback__ and error.__traceback__.tb_next
        if inner is None or inner.tb_frame.f_code.co_filename != self.compiled.co_filename:
            return None
        return self.node_at.get(inner.tb_lineno)


def generate(wiring: Wiring, copying: Collection[str]) -> Program:
    """The nodes in `copying` get copies of their positional arguments."""
    writer = _Writer(wiring, set(copying))
    code = "\n".join(writer.lines) + "\n"
    compiled = _compile(code)
    scope: dict[str, Any] = {"inputs": wiring.inputs}  # for the defaults
    exec(compiled, _HELPERS, scope)
    return Program(code, scope["forward"], writer.node_at, compiled)


def _compile(code: str) -> CodeType:
    """Flows with the same code share one code object, by which `torch.compile` keeps its cache."""
    compiled = _compiled.get(code)
    if compiled is None:
        filename = f"<flow {next(_serial)}>"
        compiled = _compiled[code] = compile(code, filename, "exec")
        # Tracebacks and debuggers read source from linecache.
        linecache.cache[filename] = (len(code), None, code.splitlines(keepends=True), filename)
        weakref.finalize(compiled, linecache.cache.pop, filename, None)
    return compiled


def unpack(result: Any, names: tuple[str, ...]) -> Any:
    """The named outputs of a node: by key from a dict or named tuple, or else by position."""
    if isinstance(result, Mapping):
        for name in names:
            if name not in result:
                raise FlowError(
                    f"The result has no key {name!r}. Choose `outputs` from {list(result)}."
                )
        return [result[name] for name in names]
    if not isinstance(result, (tuple, list)):
        raise FlowError(
            f"`outputs` is {names}, but the result is {kind_of(result)}. Return a tuple or a "
            "dict, or leave `outputs` out."
        )
    fields = getattr(type(result), "__match_args__", ())
    if all(name in fields for name in names):
        return [getattr(result, name) for name in names]
    if any(name in fields and fields.index(name) != place for place, name in enumerate(names)):
        raise FlowError(
            f"`outputs` is {names}, but the result's fields are {fields}. Use its names, or name "
            "its parts in its order."
        )
    if len(result) != len(names):
        raise FlowError(
            f"`outputs` is {names}, but the result has length {len(result)}. Name every part."
        )
    return result


def refuse_call() -> NoReturn:
    raise FlowError(
        "The flow has nothing to return. In `with flow.edit() as g`, call g.set_result(port) or "
        "g.add_output(name, port)."
    )


def _lookup(path: str) -> str:
    return "._modules".join(f"[{name!r}]" for name in path.split("."))


class _Writer:
    """Writes the lines, reusing each variable once its value has been read for the last time."""

    def __init__(self, wiring: Wiring, copying: set[str]) -> None:
        self.lines: list[str] = []
        self.node_at: dict[int, str] = {}
        self._inputs = wiring.inputs
        self._copying = copying
        self._variables = {Port(name): name for name in self._inputs}
        self._numbers: dict[Port, int] = {}
        self._free: list[int] = []
        self._next_number = itertools.count()

        nodes = wiring.order
        self._last_read = {port: step for step, node in enumerate(nodes) for port in node.reads}
        self._last_read |= dict.fromkeys(wiring.results, len(nodes))

        self._header()
        if nodes:
            self._line(f"{self._own('nodes')} = self._modules")
        for name, path in wiring.values.items():
            if Port(name) in self._last_read:
                self._line(f"{self._assign(Port(name))} = {self._attribute(path)}")
        for step, node in enumerate(nodes):
            self._call(node, step)
        if wiring.outputs:
            items = [f"{name!r}: {self._variables[port]}" for name, port in wiring.outputs.items()]
            self._line(f"return {{{', '.join(items)}}}")
        elif wiring.stream is not None:
            self._line(f"return {self._variables[wiring.stream]}")
        else:
            self._line(f"{self._helper('refuse_call', refuse_call)}()")

    def _header(self) -> None:
        self.lines.append("")  # the signature, once the loop has made it
        parameters, optional = ["self"], False
        for name, declared in self._inputs.items():
            if declared.default is not ...:
                default = "None" if declared.default is None else f"inputs[{name!r}].default"
                parameters.append(f"{name}={default}")
                optional = True
            elif declared.default_buffer is not None:
                parameters.append(f"{name}=...")
                self._line(f"if {name} is ...: {name} = {self._attribute(declared.default_buffer)}")
                optional = True
            elif optional:  # Python has no syntax for this, but a builder adds inputs as it goes
                parameters.append(f"{name}=...")
                self._line(f"{self._helper('require', require)}({name}, {name!r})")
            else:
                parameters.append(name)
        self.lines[0] = f"def forward({', '.join(parameters)}):"
        for name in (name for name, declared in self._inputs.items() if is_constrained(declared)):
            check = self._helper("check_input", check_input)
            self._line(f"{check}({name}, self._graph.inputs[{name!r}])")

    def _call(self, node: Node, step: int) -> None:
        arguments = [self._variables[port] for port in node.args]
        if node.name in self._copying:
            arguments = [f"{self._helper('cloned', cloned)}({x})" for x in arguments]
        for keyword, port in node.kwargs:
            value = self._variables[port]
            known = keyword in self._inputs
            arguments.append(f"{keyword}={value}" if known else f"**{{{keyword!r}: {value}}}")
        # Spelling out __call__ skips a detour through C. That pays for the frame of Flow.forward,
        # and hooks fire all the same.
        call = f"{self._own('nodes')}{_lookup(node.path)}.__call__({', '.join(arguments)})"

        spent = self._release([p for p in dict.fromkeys(node.reads) if self._last_read[p] == step])
        outputs = node.writes
        unread = [port for port in outputs if port not in self._last_read]
        if node.outputs is not None:
            targets = [self._assign(port) for port in outputs]
            call = f"{self._helper('unpack', unpack)}({call}, {node.outputs!r})"
            self._line(f"[{', '.join(targets)}] = {call}")
        else:
            targets = [] if unread else [self._assign(outputs[0])]
            self._line(" = ".join([*targets, call]))
        self.node_at[len(self.lines)] = node.name
        reused = set(targets)
        dead = [variable for variable in spent if variable not in reused] + self._release(unread)
        if dead:
            self._line(f"del {', '.join(dead)}")

    def _assign(self, port: Port) -> str:
        number = heapq.heappop(self._free) if self._free else next(self._next_number)
        self._numbers[port] = number
        self._variables[port] = self._own(f"v{number}")
        return self._variables[port]

    def _release(self, ports: Collection[Port]) -> list[str]:
        """Free the ports' variables. Inputs have none to free: the caller holds them anyway."""
        held = [port for port in ports if port in self._numbers]
        for port in held:
            heapq.heappush(self._free, self._numbers.pop(port))
        return [self._variables.pop(port) for port in held]

    def _attribute(self, path: str) -> str:
        scope, _, name = path.rpartition(".")
        holder = f"self._modules{_lookup(scope)}" if scope else "self"
        return f"{self._helper('value_of', value_of)}({holder}, {name!r})"

    def _helper(self, name: str, value: Any) -> str:
        _HELPERS[self._own(name)] = value
        return self._own(name)

    def _own(self, name: str) -> str:
        """A name for our own use, which no input hides."""
        while name in self._inputs:
            name += "_"
        return name

    def _line(self, line: str) -> None:
        self.lines.append(f"    {line}")
