"""`rewrite`."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._callables import as_module
from .._torch import apply_to_tensors
from ..errors import FlowError, kind_of, locate, require_number
from ..flow import names, nesting
from ..flow.flow import Flow
from ..flow.in_place import may_overwrite_input
from ..flow.shapes.real import RealPass, why_not_real
from ..flow.transaction import check_shapes, edit_lock, landing
from .comparing import require_same
from .kinds import Pattern
from .language import require_pattern
from .matches import Match, by_site
from .sites import Model, Site
from .splicing import Contraction, replacement_of, splice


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
        tolerance: How far they may move, as a share of their size.
        nested, trace: As for `find`. A traced submodule that changes becomes a flow.

    >>> import torch
    >>> from flowroute import patterns as P
    >>> model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.ReLU())
    >>> P.rewrite(model, P.repeat(P.op(nn.ReLU)), lambda match: nn.ReLU(), example=torch.ones(4))
    1
    >>> model[1:]
    Sequential(
      (1): ReLU()
      (2): Identity()
    )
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
            turns.enter_context(edit_lock(site.flow))
            if site.flow._graph is not site.wiring:
                raise FlowError("Another thread has just edited the flow. Call rewrite again.")
        before = None if model.example is None else _outputs(model)
        maker = _Maker(model, make_module)
        plan = [(site, found) for site, found in by_site(model, pattern, maker.choose) if found]
        if plan:
            _carry_out(
                model, plan, maker.made, name, functools.partial(_check, model, before, tolerance)
            )
    if maker.out_of_reach:
        said = (
            f"{maker.out_of_reach[0]} is in the forward of {type(model.root).__name__} itself, "
            "which can't be changed in place. Rewrite from_module(model), and use that."
        )
        if not maker.made:
            raise FlowError(said)
        warnings.warn(said, stacklevel=2)
    return len(maker.made)


class _Maker:
    def __init__(self, model: Model, make_module: Callable[[Match], Any]) -> None:
        self._make, self._root, self._is_checked = (
            make_module,
            model.root,
            model.example is not None,
        )
        self.out_of_reach: list[Match] = []
        self.made: dict[Match, nn.Module] = {}
        tensors = [*model.root.parameters(), *model.root.buffers()]
        grads = [x.grad for x in tensors if x.is_leaf and x.grad is not None]
        self._old = {id(x) for x in (*tensors, *grads, *model.root.modules())}

    def choose(self, matches: list[Match]) -> list[Match]:
        if matches and matches[0]._site.form == "trace" and matches[0]._site.module is self._root:
            self.out_of_reach = matches
            return []
        contraction = Contraction(matches)
        for match in matches:
            if contraction.makes_cycle(match) or contraction.straddles_effect(match):
                continue
            try:
                made = self._make(match)
                if made is not None:
                    self.made[match] = self._fitted(as_module(made, "The replacement"), match)
                    contraction.add(match)
            except Exception as error:
                locate(error, replacement_of(match))
                raise
        return [match for match in matches if match in self.made]

    def _fitted(self, module: nn.Module, match: Match) -> nn.Module:
        """What is new in it takes the mode, device and type that the matched modules agree on."""
        nesting.check(module, inside=match._site.module)
        writers = [name for name in match._names if match._site.wiring.nodes[name].has_effect]
        if writers and not self._is_checked and not may_overwrite_input(module):
            raise FlowError(
                f"Node {writers[0]!r} works in place on a value that others read. Replace it with "
                "a module that has inplace=True, or pass `example=` to check the result."
            )
        modes = {part.training for old in match.modules for part in old.modules()}
        for part in module.modules() if len(modes) == 1 else ():
            part.training = part.training if id(part) in self._old else match.modules[0].training
        own = [x for old in match.modules for x in old.parameters() if x.is_floating_point()]
        around = itertools.chain(
            match._site.module.parameters(), self._root.parameters(), self._root.buffers()
        )
        like = own or list(itertools.islice((x for x in around if x.is_floating_point()), 1))
        device, dtype = (_the_one({getattr(x, name) for x in like}) for name in ("device", "dtype"))

        def fitted(x: Tensor) -> Tensor:
            is_old, is_float = id(x) in self._old, x.is_floating_point()
            return x if is_old else x.to(device=device, dtype=dtype if is_float else None)

        apply_to_tensors(module, fitted)
        return module


def _the_one(values: set[Any]) -> Any:
    return next(iter(values)) if len(values) == 1 else None


def _carry_out(
    model: Model,
    plan: list[tuple[Site, list[Match]]],
    made: dict[Match, nn.Module],
    name: str | None,
    check: Callable[[], None],
) -> None:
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
            check()
        except Exception as error:
            locate(error, replacement_of(*made))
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
        require_same(before, _outputs(model), tolerance)


def _outputs(model: Model) -> Any:
    if obstacle := why_not_real(model.root, model.example):
        raise FlowError(f"The outputs can't be compared: {obstacle}.")
    assert model.example is not None
    with nesting.room_to_watch(nesting.require_inspectable(model.root)):
        return RealPass(model.root, model.example, ()).call()
