"""Switches, loops and cascades in a fake pass. With no data to choose by, they try every way."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..._modules import below
from ...errors import FlowError
from ...experts.depths import MixtureOfDepths
from ...interop.wrappers import active_module
from ...routers import FixedRouter
from ...routers.depth import DepthRouter
from ...routing import keywords, lists, streams
from ...routing.choice import Routing, as_routing, read_slots, whole_batch_choice
from ...routing.early_exit import SoftHalting, at_exit, read_decision
from ...routing.loop import step_limit
from ...routing.routed import (
    Keywords,
    Routed,
    branch_keys_of,
    called_parts_of,
    control_flow_of,
    deciding_name_of,
    deciding_part_of,
)
from ...routing.split_merge import check_rows, difference
from ...routing.switch import Switch, has_standard_run, runs_only_branches
from ..base import FlowBase
from .passes import Cost, wrap
from .specs import UNKNOWN, UnknowableError, are_same, has_unknown, spec_of

# Of a loop whose shapes keep changing: in one call, and in all the calls that outer loops make
_MOST_STEPS_PER_CALL, _MOST_STEPS = 256, 4096


class FakeRun(Protocol):
    """What this file needs of a pass on fake tensors."""

    cost: Cost
    slots: dict[str, int]

    def separate_cost(self, fewest: int = 1, most: int = 1) -> AbstractContextManager[Cost]: ...
    def noting_failure(self, path: str | None) -> AbstractContextManager[None]: ...
    def if_settled(self, result: Any) -> Any: ...
    def is_by_row(self, choice: Tensor) -> bool: ...


def instrument(run: FakeRun, module: nn.Module, path: str | None) -> None:
    """Have a routed module in the pass's copy of the model try every way. Leave any other alone."""
    if not isinstance(module, Routed) or control_flow_of(module) == "gate":  # which runs every part
        return
    every = _EveryWay(run, module, path)
    if not isinstance(module, Switch):
        ways: dict[str, Any] = {
            "switch": every.any_part,
            "loop": every.loop,
            "cascade": every.cascade,
        }
        wrap(module, "_run_parts", ways[control_flow_of(module)])
        return
    wrap(module, "route", every.route)
    if runs_only_branches(module):  # any other subclass runs as it is
        wrap(module, "_run_branches", every.switch)
    elif isinstance(module, MixtureOfDepths):
        wrap(module, "_run_branches", every.depths)


class _EveryWay:
    """Stands in for the methods of one routed module. Each gets the real method first."""

    def __init__(self, run: FakeRun, module: Any, path: str | None) -> None:
        self._run, self._module, self._path = run, module, path
        self._was_plainly_false = False  # the condition, when last asked, with no need of data
        self._steady: list[Any] = []  # the inputs whose shapes a loop's body is known to keep
        self._n_changing_steps = 0

    def route(self, route: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A choice that we can't follow counts as one for the whole batch, which asks the least."""
        routing = UNKNOWN
        with self._run.noting_failure(self._below("router")):
            answer = self._run.if_settled(route(*args, **kwargs))
            is_read = has_standard_run(self._module) and not has_unknown(answer)
            routing = as_routing(answer, branch_keys_of(self._module), None) if is_read else answer
        is_one_value = isinstance(routing, Tensor) and not self._run.is_by_row(routing)
        if is_one_value or (not isinstance(routing, Routing) and has_unknown(routing)):
            return 0
        if isinstance(routing, Tensor) and routing.numel() == 1:
            return Routing(routing)
        if isinstance(routing, Routing) and isinstance(routing.index, Tensor):
            rows = streams.row_shape(args[0], self._module.row_dims, {})
            k = read_slots(routing, rows, len(active_module(self._module.branches))).k
            self._run.slots[self._path or ""] = k
        return routing

    def switch(
        self, as_usual: Any, stream: Any, routing: Any, given: Keywords, is_plain: bool
    ) -> Any:
        switch = self._module
        keys, branches = branch_keys_of(switch), called_parts_of(switch)
        if not branches:  # stacked experts, whose shapes don't depend on the routing
            return as_usual(stream, routing, given, is_plain)
        choice = whole_batch_choice(routing, keys)
        shape, stream, kwargs = self._flattened(stream, given, by_row=choice is None)
        slots = read_slots(routing, shape, len(keys)) if choice is None else None
        outputs, costs = self._call_each(dict(zip(keys, branches, strict=True)), stream, kwargs)
        self._run.cost.add(_of_any(costs, 1 if slots is None else slots.k, slots and slots.keep))
        if not switch.combine:
            raise UnknowableError("which branches it returns depends on the data")
        if choice is None or len(shape) != 1:
            known = {key: output for key, output in outputs.items() if not has_unknown(output)}
            counts = dict.fromkeys(known, math.prod(shape))
            outputs |= lists.for_outputs(switch, known, counts, (stream, kwargs), is_strict=False)
            for key, n_rows in counts.items():
                check_rows(outputs[key], n_rows, key)

        if choice is None:
            output = _joined(outputs, "Branches")
        elif (
            isinstance(active_module(switch.router), FixedRouter)
            and type(switch).route is Switch.route
        ):
            output = outputs[keys[choice]]
        else:
            output = _if_alike(list(outputs.values()))
        return output if has_unknown(output) else streams.restore_row_dims(output, shape)

    def any_part(self, _: Any, stream: Any, given: Keywords) -> Any:
        """For a routed module that says no more than that each row takes one of its parts."""
        module = self._module
        if deciding_part_of(module) is not None:
            self._call(deciding_name_of(module), deciding_part_of(module), stream, given.deciding)
        shape, stream, kwargs = self._flattened(stream, given)
        outputs, costs = self._call_each({x: x for x in called_parts_of(module)}, stream, kwargs)
        self._run.cost.add(_of_any(costs, 1, None))
        output = _if_alike(list(outputs.values()))
        return output if has_unknown(output) else streams.restore_row_dims(output, shape)

    def depths(self, as_usual: Any, *args: Any) -> Any:
        """Under the causal rule any number of tokens may run. On fake tensors all of them do."""
        router = active_module(self._module.router)
        fewest = int(isinstance(router, DepthRouter) and router.most_tokens(1) is not None)
        with self._run.separate_cost(fewest=fewest) as cost:
            output = as_usual(*args)
        self._run.cost.add(cost, fewest=fewest)
        return output

    def loop(self, _: Any, stream: Any, given: Keywords) -> Any:
        loop, run = self._module, self._run
        shape, x, kwargs = self._flattened(stream, given)
        asked, n_rows = kwargs | given.unlisted, math.prod(shape)
        limit, is_conditional = step_limit(loop), loop.times is None
        surely = limit if not is_conditional else int(loop.while_ is None)  # steps that all take
        results, by_row = {}, False
        if loop.while_ is not None:
            results[0], by_row = x, self._is_by_row(x, asked, n_rows)
            if self._was_plainly_false:
                raise UnknowableError("its condition is false at once, for these shapes")
        # Remembered between calls, or each loop would double the steps of the loops inside it.
        inputs = spec_of((x, asked))
        step, is_steady = 0, any(are_same(inputs, x) for x in self._steady)
        while step < limit:
            # Once a step keeps the shapes, one more stands for all that are left.
            count = limit - step if is_steady else 1
            fewest, before = min(max(surely - step, 0), count), spec_of(x)
            with run.separate_cost(fewest, count) as cost:
                x = self._call("body", loop.body, x, kwargs)
            run.cost.add(cost, fewest, count)
            if has_unknown(x):
                run.cost.is_whole = False
                return UNKNOWN
            tests = count - (step + count == limit)  # none follows the last step
            if is_conditional and tests:
                with run.separate_cost(fewest, tests) as cost:
                    by_row |= self._is_by_row(x, asked, n_rows)
                run.cost.add(cost, fewest, tests)
            step += count
            was_steady, is_steady, results[step] = is_steady, are_same(spec_of(x), before), x
            self._steady += [inputs] if step == 1 and is_steady and not was_steady else []
            self._n_changing_steps += not is_steady
            is_too_long = step >= _MOST_STEPS_PER_CALL or self._n_changing_steps >= _MOST_STEPS
            if is_conditional and by_row:
                check_rows(x, n_rows, "body")
                _joined(results, "Steps")
            elif not is_steady and step < limit and (is_conditional or is_too_long):
                raise UnknowableError("its shapes change with each step")
        if is_conditional:
            x = _joined(results, "Steps") if by_row else _if_alike(list(results.values()))
        return streams.restore_row_dims(x, shape)

    def cascade(self, _: Any, stream: Any, given: Keywords, all_exits: bool) -> Any:
        cascade, run = self._module, self._run
        shape, x, kwargs = self._flattened(stream, given)
        asked, outputs, by_row = kwargs | given.unlisted, dict[int, Any](), False
        for number, (stage, head) in enumerate(zip(cascade.stages, cascade.heads, strict=True)):
            fewest = int(all_exits or not outputs)
            with run.separate_cost(fewest) as cost:
                x = self._call(f"stages.{number}", stage, x, kwargs)
                if head is not None:
                    out = outputs[number] = self._call(f"heads.{number}", head, x, kwargs)
                    if not all_exits and number < len(cascade.stages) - 1:
                        by_row |= self._is_by_row(out, asked, math.prod(shape), len(outputs) - 1)
            run.cost.add(cost, fewest)
        results = list(outputs.values())
        if not all_exits:
            results = [_joined(outputs, "Heads") if by_row else _if_alike(results)]
        results = [streams.restore_row_dims(result, shape) for result in results]
        return results if all_exits else results[0]

    def _flattened(
        self, stream: Any, given: Keywords, by_row: bool = False
    ) -> tuple[streams.Shape, Any, dict[str, Any]]:
        """The rows, and the stream and the called parts' keywords with one row dimension."""
        known = {name: x for name, x in given.per_row.items() if not has_unknown(x)}
        rows_of = streams.row_shape if by_row else streams.rows_of_batch
        shape = rows_of(stream, self._module.row_dims, known)
        stream, known = streams.merge_row_dims((stream, known), shape)
        return shape, stream, given.per_row | known | given.whole

    def _call_each(
        self, paths: dict[Any, str], stream: Any, kwargs: dict[str, Any]
    ) -> tuple[dict[Any, Any], list[Cost]]:
        """The output and the cost of each of these called parts, which may all go unused."""
        parts, outputs, costs = called_parts_of(self._module), {}, []
        for key, path in paths.items():
            with self._run.separate_cost(fewest=0) as cost:
                outputs[key] = self._call(path, parts[path], stream, kwargs)
            costs.append(cost)
        return outputs, costs

    def _is_by_row(
        self, x: Any, kwargs: dict[str, Any], n_rows: int, exit_number: int | None = None
    ) -> bool:
        """Ask the condition, and say whether it decides for each row."""
        condition = deciding_part_of(self._module)
        value = self._call(deciding_name_of(self._module), condition, x, kwargs)
        self._was_plainly_false = value is False
        if isinstance(condition, SoftHalting) or has_unknown(value):
            return isinstance(condition, SoftHalting)
        decision = read_decision(at_exit(value, condition, exit_number), n_rows)
        return isinstance(decision, Tensor) and self._run.is_by_row(decision)

    def _call(self, name: str, part: Any, stream: Any, kwargs: dict[str, Any]) -> Any:
        kwargs = {keyword: x for keyword, x in kwargs.items() if keywords.takes(part, keyword)}
        if has_unknown(stream if isinstance(part, (FlowBase, Routed)) else (stream, kwargs)):
            self._run.cost.is_whole = False
            return UNKNOWN
        stream = streams.cloned(stream)
        with self._run.noting_failure(self._below(name)):
            # Each frame here is paid at every level of nested switches.
            result = keywords.call_with(part, stream, kwargs) if kwargs else part.__call__(stream)
            return result if result is False else self._run.if_settled(result)
        return UNKNOWN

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
        leaves = [
            a.to(torch.promote_types(a.dtype, b.dtype)) if isinstance(a, Tensor) else a
            for a, b in pairs
        ]
    return streams.cloned(streams.unflatten(leaves, structure))


def _if_alike(outputs: list[Any]) -> Any:
    """What comes of a choice for the whole batch, where the ways need not agree."""
    specs = list(map(spec_of, outputs))
    if any(map(has_unknown, outputs)):
        return UNKNOWN
    if not all(are_same(spec, specs[0]) for spec in specs):
        raise UnknowableError("its shape depends on the way that the batch takes")
    return outputs[0]
