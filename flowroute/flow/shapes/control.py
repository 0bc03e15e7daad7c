"""Switches, loops and cascades in a fake pass. With no data to choose by, they try every way."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..._paths import below
from ..._torch import unwrap
from ...errors import FlowError
from ...experts.depths import MixtureOfDepths
from ...routers import FixedRouter
from ...routing import keywords, streams
from ...routing.cascade import Cascade
from ...routing.choice import Routing, read_slots, whole_batch_choice
from ...routing.exits import read_decision
from ...routing.loop import Loop
from ...routing.outputs import check_rows, difference
from ...routing.ponder import Ponders
from ...routing.switch import Switch
from ..flow import Flow
from .passes import Cost, wrap
from .specs import UNKNOWN, UnknowableError, has_unknown, spec_of

if TYPE_CHECKING:
    from .fakes import FakePass

_MOST_STEPS_FOLLOWED = 256  # of a loop whose shapes keep changing


def instrument(run: "FakePass", twin: nn.Module, path: str | None) -> None:
    probe = _Probe(run, twin, path)
    if isinstance(twin, Switch):
        wrap(twin, "route", probe.route)
        if type(twin)._run is Switch._run:  # a subclass with its own runs as it is
            wrap(twin, "_run", probe.switch)
        elif isinstance(twin, MixtureOfDepths):
            wrap(twin, "_run", probe.depths)
    elif isinstance(twin, (Loop, Cascade)):
        wrap(twin, "_run", probe.loop if isinstance(twin, Loop) else probe.cascade)


class _Probe:
    def __init__(self, run: "FakePass", module: Any, path: str | None) -> None:
        self._run, self._module, self._path = run, module, path
        self._said_no = False  # the condition, when it was last asked, and with no need of data

    def route(self, route: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A choice that we can't follow counts as one for the whole batch, which asks the least."""
        routing = self._run.attempt(self._below("router"), lambda: route(*args, **kwargs))
        is_one_value = isinstance(routing, Tensor) and not self._run.is_by_row(routing)
        if is_one_value or (not isinstance(routing, Routing) and has_unknown(routing)):
            return 0
        if isinstance(routing, Tensor) and routing.numel() == 1:
            return Routing(routing)
        if isinstance(routing, Routing) and isinstance(routing.index, Tensor):
            rows = streams.row_shape(args[0], self._module.row_dims, {})
            k = read_slots(routing, rows, len(unwrap(self._module.branches))).k
            self._run.slots[self._path or ""] = k
        return routing

    def switch(self, as_usual: Any, stream: Any, routing: Any, per_row: Any, whole: Any) -> Any:
        switch = self._module
        keys, branches = switch._keys_and_branches()
        if not branches:
            return as_usual(stream, routing, per_row, whole)
        choice = whole_batch_choice(routing, keys)
        by_row, known = choice is None, {k: x for k, x in per_row.items() if not has_unknown(x)}
        if by_row or switch.row_dims != 1 or known:
            shape = streams.row_shape(stream, switch.row_dims, known)
        else:
            shape = streams.apparent_rows(stream)
        slots = read_slots(routing, shape, len(keys)) if by_row else None
        stream, known = streams.merge_row_dims((stream, known), shape)

        outputs, costs = {}, []
        for key, branch in zip(keys, branches, strict=True):
            with self._run.apart(fewest=0) as cost:
                outputs[key] = self._call(
                    f"branches.{key}", branch, stream, per_row | known | whole
                )
            costs.append(cost)
            if (by_row or len(shape) != 1) and not has_unknown(outputs[key]):
                check_rows(outputs[key], torch.Size(shape).numel(), key)
        self._run.cost.add(_of_any(costs, 1 if slots is None else slots.k, slots and slots.keep))

        if not switch.combine:
            raise UnknowableError("which branches it returns depends on the data")
        if by_row:
            output = _joined(outputs, "Branches")
        elif isinstance(unwrap(switch.router), FixedRouter) and type(switch).route is Switch.route:
            output = outputs[keys[choice]]
        else:
            output = _if_alike(list(outputs.values()))
        return output if has_unknown(output) else streams.restore_row_dims(output, shape)

    def depths(self, as_usual: Any, *args: Any) -> Any:
        """Under the causal rule any number of tokens may run. On fake tensors all of them do."""
        compares = getattr(unwrap(self._module.router), "_compares", lambda: False)()
        with self._run.apart(fewest=int(compares)) as cost:
            output = as_usual(*args)
        self._run.cost.add(cost, fewest=int(compares))
        return output

    def loop(self, _: Any, stream: Any, kwargs: dict[str, Any]) -> Any:
        loop, run = self._module, self._run
        exits, x, given, asked = self._begin(stream, kwargs)
        limit, is_conditional = loop._limit(), loop.times is None
        surely = limit if not is_conditional else int(loop.while_ is None)  # steps that all take
        results, by_row = {}, False
        if loop.while_ is not None:
            results[0], by_row = x, self._is_by_row("while_", x, asked, exits.count)
            if self._said_no:
                raise UnknowableError("its condition is false at once, for these shapes")
        step, is_steady = 0, False
        while step < limit:
            # Once a step keeps the shapes, one more stands for all that are left.
            count = limit - step if is_steady else 1
            fewest, before = min(max(surely - step, 0), count), spec_of(x)
            with run.apart(fewest, count) as cost:
                x = self._call("body", loop.body, x, given)
            run.cost.add(cost, fewest, count)
            if has_unknown(x):
                run.cost.is_whole = False
                return UNKNOWN
            tests = count - (step + count == limit)  # none follows the last step
            if is_conditional and tests:
                with run.apart(fewest, tests) as cost:
                    name = "until" if loop.while_ is None else "while_"
                    by_row |= self._is_by_row(name, x, asked, exits.count)
                run.cost.add(cost, fewest, tests)
            step += count
            results[step], is_steady = x, spec_of(x) == before
            goes_on = not is_steady and step < limit
            if is_conditional and by_row:
                check_rows(x, exits.count, "body")
                _joined(results, "Steps")
            elif goes_on and (is_conditional or step >= _MOST_STEPS_FOLLOWED):
                raise UnknowableError("its shapes change with each step")
        if is_conditional:
            x = _joined(results, "Steps") if by_row else _if_alike(list(results.values()))
        return streams.restore_row_dims(x, exits.row_shape)

    def cascade(self, _: Any, stream: Any, all_exits: bool, kwargs: dict[str, Any]) -> Any:
        cascade, run = self._module, self._run
        exits, x, given, asked = self._begin(stream, kwargs)
        outputs, by_row = {}, False
        for number, (stage, head) in enumerate(zip(cascade.stages, cascade.heads, strict=True)):
            fewest = int(all_exits or number == 0)
            with run.apart(fewest) as cost:
                x = self._call(f"stages.{number}", stage, x, given)
                outputs[number] = self._call(f"heads.{number}", head, x, given)
                if not all_exits and number < len(cascade.stages) - 1:
                    by_row |= self._is_by_row("until", outputs[number], asked, exits.count)
            run.cost.add(cost, fewest)
        results = list(outputs.values())
        if not all_exits:
            results = [_joined(outputs, "Heads") if by_row else _if_alike(results)]
        results = [streams.restore_row_dims(result, exits.row_shape) for result in results]
        return results if all_exits else results[0]

    def _begin(self, stream: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, Any, Any]:
        """The exits, the stream, and the keywords for the parts and for the condition."""
        module = self._module
        unknown = {name: x for name, x in kwargs.items() if has_unknown(x)}
        known = {name: x for name, x in kwargs.items() if name not in unknown}
        exits, x, per_row, arguments = module._begin(stream, known)
        listed = {k: x for k, x in unknown.items() if k in module.per_row or k in module.whole}
        given = per_row | arguments.whole | listed
        return exits, x, given, given | arguments.unlisted | unknown

    def _is_by_row(self, name: str, x: Any, kwargs: dict[str, Any], n_rows: int) -> bool:
        condition = getattr(self._module, name)
        value = self._call(name, condition, x, kwargs)
        self._said_no = value is False
        if isinstance(condition, Ponders) or has_unknown(value):
            return isinstance(condition, Ponders)
        decision = read_decision(value, n_rows)
        return isinstance(decision, Tensor) and self._run.is_by_row(decision)

    def _call(self, name: str, part: Any, stream: Any, kwargs: dict[str, Any]) -> Any:
        kwargs = {keyword: x for keyword, x in kwargs.items() if keywords.takes(part, keyword)}
        if has_unknown(stream if isinstance(part, (Flow, Switch)) else (stream, kwargs)):
            self._run.cost.is_whole = False
            return UNKNOWN
        stream = streams.cloned(stream)
        return self._run.attempt(self._below(name), lambda: keywords.call(part, stream, kwargs))

    def _below(self, name: str) -> str | None:
        return None if self._path is None else below(self._path, name)


def _of_any(costs: list[Cost], k: int, keep: object) -> Cost:
    """The cost when each row takes k of these branches. With `keep`, it may take none."""
    return Cost(
        sum(sorted(cost.cheapest for cost in costs)[:k]) if keep is None else 0,
        sum(sorted(cost.costliest for cost in costs)[-k:]),
        sum(sorted(cost.memory for cost in costs)[-k:]),
        all(cost.is_whole for cost in costs),
    )


def _joined(outputs: dict[Any, Any], nouns: str) -> Any:
    """What comes of rows that took different ways. Those that are unknown must fit the others."""
    known = {key: output for key, output in outputs.items() if not has_unknown(output)}
    if not known:
        return UNKNOWN
    (first_key, first), *others = known.items()
    leaves, structure = streams.flatten(first)
    for key, output in others:
        if found := difference(first, output):
            raise FlowError(
                f"{nouns} {first_key!r} and {key!r} give rows that differ in shape or structure: "
                f"{found}."
            )
        pairs = zip(leaves, streams.leaves_like(structure, output) or [], strict=True)
        leaves = [a if a is None else a.to(torch.promote_types(a.dtype, b.dtype)) for a, b in pairs]
    return streams.cloned(streams.unflatten(leaves, structure))


def _if_alike(outputs: list[Any]) -> Any:
    """What comes of a choice for the whole batch, where the ways need not agree."""
    specs = list(map(spec_of, outputs))
    if any(map(has_unknown, outputs)):
        return UNKNOWN
    if any(spec != specs[0] for spec in specs):
        raise UnknowableError("its shape depends on the way that the batch takes")
    return outputs[0]
