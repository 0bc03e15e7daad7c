"""`rewrite`."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._callables import as_module
from .._torch import apply_to_tensors
from ..errors import FlowError, kind_of, locate, require_number
from ..flow import names, nesting
from ..flow.flow import Flow
from ..flow.in_place import may_overwrite_input
from ..flow.transaction import check_shapes, landing, turn
from ..inspection.real import RealPass, why_not_real
from ..routing.streams import flatten, leaves_like, path_to
from .kinds import Pattern
from .language import require_pattern
from .matches import Match, by_site
from .sites import Model, Site
from .splicing import Contraction, splice

# Of the largest value in an output. Rewrites reorder sums, so equal does not mean identical.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def rewrite(
    flow: nn.Module,
    pattern: Pattern,
    make_module: Callable[[Match], Any],
    *,
    name: str | None = None,
    example: Any = None,
    tolerance: float | None = None,
    nested: bool = True,
    trace: bool = False,
) -> int:
    """Put one node in the place of each match, all of them or none, and return how many.

    Args:
        make_module: Gives a module, function or flow for a match, or None to pass. That gets
            `match.inputs`, and returns `match.outputs`: several as a tuple, or as a flow's outputs.
            A flow with no nodes only wires its inputs through.
        name: For the new nodes. By default each takes the name of its match's first node.
        example: As for `find`. The flow's outputs for it must then stay the same.
        tolerance: How far they may move, as a share of their largest value.
        nested, trace: As for `find`. A traced submodule that changes becomes a flow.

    >>> from flowroute import patterns as P
    >>> model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.ReLU())
    >>> P.rewrite(model, P.repeat(P.op(nn.ReLU)), lambda match: nn.ReLU(), example=torch.ones(4))
    1
    >>> len(model)
    2
    """
    require_pattern(pattern)
    if not callable(make_module) or isinstance(make_module, (nn.Module, type)):
        raise FlowError(
            f"make_module is {kind_of(make_module)}. Pass a function from a match to a module."
        )
    name = None if name is None else names.port_name(name, "a node")
    tolerance = None if tolerance is None else require_number(tolerance, "tolerance")
    with contextlib.ExitStack() as turns:
        model = Model(flow, example, nested=nested, trace=trace)
        # Others' edits wait. Every rewrite takes its turns in one order, so none blocks another.
        for site in sorted(model.sites, key=lambda site: id(site.flow)):
            turns.enter_context(turn(site.flow))
            if site.flow._graph is not site.wiring:
                raise FlowError("Another thread has just edited the flow. Call rewrite again.")
        maker = _Maker(model, make_module)
        plan = [
            (site, matches) for site, matches in by_site(model, pattern, maker.choose) if matches
        ]
        if plan:
            _carry_out(model, plan, maker.made, name, tolerance)
    return len(maker.made)


class _Maker:
    def __init__(self, model: Model, make_module: Callable[[Match], Any]) -> None:
        self._make, self._root = make_module, model.root
        self.made: dict[Match, nn.Module] = {}
        tensors = [*model.root.parameters(), *model.root.buffers()]
        grads = [x.grad for x in tensors if x.is_leaf and x.grad is not None]
        self._old = {id(x) for x in (*tensors, *grads, *model.root.modules())}

    def choose(self, matches: list[Match]) -> list[Match]:
        contraction = Contraction(matches)
        for match in matches:
            if contraction.makes_cycle(match):
                continue
            try:
                made = self._make(match)
                if made is not None:
                    self.made[match] = self._fitted(as_module(made, "The replacement"), match)
                    contraction.add(match)
            except Exception as error:
                locate(error, f"the replacement of {match}")
                raise
        return [match for match in matches if match in self.made]

    def _fitted(self, module: nn.Module, match: Match) -> nn.Module:
        """What is new in it takes the mode, device and type of what it replaces."""
        nesting.check(module, inside=match._site.module)
        for part in module.modules():
            if id(part) not in self._old:
                part.training = match.modules[0].training
        holders = [*match.modules, match._site.module, self._root]
        tensors = (x for m in holders for x in itertools.chain(m.parameters(), m.buffers()))
        like = next((x for x in tensors if x.is_floating_point()), None)

        def fitted(x: Tensor) -> Tensor:
            if like is None or id(x) in self._old:
                return x
            return x.to(like.device, like.dtype if x.is_floating_point() else None)

        apply_to_tensors(module, fitted)
        return module


def _carry_out(
    model: Model,
    plan: list[tuple[Site, list[Match]]],
    made: dict[Match, nn.Module],
    name: str | None,
    tolerance: float | None,
) -> None:
    before = None if model.example is None else _outputs(model)
    with landing, contextlib.ExitStack() as undo:
        for site, matches in reversed(plan):  # inner ones first, as a trace may replace its module
            undo.callback(_restore, site.flow, dict(vars(site.flow)))
            splice(site, {match: made[match] for match in matches}, name)
            site.write_back(undo)
        if any(map(may_overwrite_input, made.values())):  # the flows around it have to know
            for flow in (module for module in model.root.modules() if isinstance(module, Flow)):
                undo.callback(_restore, flow, dict(vars(flow)))
                flow._plan_copies(spare_inputs=True)
        try:
            _check(model, before, tolerance)
        except Exception as error:
            first, *others = made
            locate(error, f"the replacement of {first}" + f" and {len(others)} more" * bool(others))
            raise
        undo.pop_all()


def _restore(flow: Flow, state: dict[str, Any]) -> None:
    vars(flow).update(state)
    for name in vars(flow).keys() - state.keys():
        del vars(flow)[name]


def _check(model: Model, before: Any, tolerance: float | None) -> None:
    extent = nesting.check(model.root)
    for site in model.sites:
        if site.form == "flow":
            check_shapes(site.flow, extent)
    if model.example is not None:
        _require_same(before, _outputs(model), tolerance)


def _outputs(model: Model) -> Any:
    if obstacle := why_not_real(model.root, model.example):
        raise FlowError(f"The outputs can't be compared: {obstacle}.")
    assert model.example is not None
    with nesting.room_to_watch(nesting.require_inspectable(model.root)):
        return RealPass(model.root, model.example, ()).call()


def _require_same(before: Any, after: Any, tolerance: float | None) -> None:
    leaves, structure = flatten(before)
    others = leaves_like(structure, after)
    faults = ["they differ in structure"] if others is None else []
    for position, (old, new) in enumerate(zip(leaves, others or [], strict=False)):
        if fault := _difference(old, new, tolerance):
            faults.append(f"output{path_to(before, position)} {fault}")
    if faults:
        raise FlowError(
            f"The outputs changed, so nothing was rewritten: {faults[0]}. Correct the replacement, "
            "or raise `tolerance`. If the flow draws random numbers, call .eval() first."
        )


def _difference(old: Any, new: Any, tolerance: float | None) -> str | None:
    if not isinstance(old, Tensor) or not isinstance(new, Tensor):
        is_plain = isinstance(old, (Tensor, int, float, str, type(None)))
        is_same = type(old) is type(new) and (not is_plain or old == new)
        return None if is_same else f"was {kind_of(old)}, and is another"
    if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
        return f"was {old.dtype} {list(old.shape)}, and is {new.dtype} {list(new.shape)}"
    if not (old.is_floating_point() or old.is_complex()):
        return None if torch.equal(old, new) else "has other values"
    share = _TOLERANCES.get(old.real.dtype, 0) if tolerance is None else tolerance
    largest = float(old.abs().nan_to_num(0, 0, 0).max()) if old.numel() else 0
    if torch.allclose(new, old, rtol=0, atol=share * largest, equal_nan=True):
        return None
    return f"moved by {float((new - old).abs().max()):.3g}, and its largest value is {largest:.3g}"
