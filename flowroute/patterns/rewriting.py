"""`rewrite`: putting one node in the place of each match, and keeping or undoing all changes."""

import contextlib
import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import Any, Self

from torch import Tensor, nn

from .._callables import as_module
from .._modules import below, retiring
from ..errors import FlowError, count_of, kind_of, locate, require_number
from ..flow import names, nesting, signatures
from ..flow.builder import FlowBuilder
from ..flow.editor import (
    Editor,
    check_shapes,
    commit,
    edit_lock,
    feeds_of,
    is_name_taken,
    replace_nodes,
    restore,
)
from ..flow.flow import Flow, plan_copies_again, wiring_of
from ..flow.in_place import may_overwrite_input, returns_new_tensor
from ..flow.members import Scope, freeze_attributes
from ..graph.wiring import Node, Port
from ..interop.pytorch import HOOKS, apply_to_tensors, children_of, unwrap
from ..trials.comparing import Outputs
from .language import Pattern, require_pattern
from .matches import Match, by_site
from .sites import ModelGraphs, Site

_RETURN_TUPLES = (nn.RNNBase, nn.LSTMCell, nn.MultiheadAttention, nn.AdaptiveLogSoftmaxWithLoss)


class Contraction:
    """One graph, in which some matches have each become a node."""

    def __init__(self, matches: list[Match]) -> None:
        self._groups: dict[str, list[str]] = {}
        # A path back into a match stays within the run of matches that interleave with it.
        self._horizons: dict[Match, list[int]] = {}
        horizon = [-1]
        for match in matches:
            first, last = (match._site.positions[match._names[end]] for end in (0, -1))
            horizon = horizon if first <= horizon[0] else [last]
            horizon[0] = max(horizon[0], last)
            self._horizons[match] = horizon

    def add(self, match: Match) -> None:
        self._groups |= dict.fromkeys(match._names, match._names)

    def makes_cycle(self, match: Match) -> bool:
        """Whether a path would leave the match and come back through an added match."""
        horizon = self._horizons[match][0]
        return match._site.way_back(set(match._names), horizon, self._groups) is not None


def splice(site: Site, replacements: Mapping[Match, nn.Module], name: str | None) -> None:
    """Edit the site's flow. The caller holds its edit lock."""
    splicer = _Splicer(site, None if site.has_slots else name)
    for match, module in replacements.items():
        try:
            splicer.replace(match, module)
        except FlowError as error:
            locate(error, replacement_of(match))
            raise
    try:
        commit(splicer.editor, check=False)
    except FlowError as error:
        locate(error, replacement_of(*replacements))
        raise


def replacement_of(first: Match, *others: Match) -> str:
    return f"the replacement of {first}" + f" and {len(others)} more" * bool(others)


class _Splicer:
    def __init__(self, site: Site, name: str | None) -> None:
        self._site, self._name = site, name
        self.editor = Editor(site.flow)
        self._suffixes: dict[str, int] = {}

    def replace(self, match: Match, module: nn.Module) -> None:
        old = [self._site.wiring.nodes[x] for x in match._names]
        # A match next to this one may have been replaced, and its ports with it.
        now = {port: feeds_of(self.editor, x.name)[slot] for x in old for slot, port in x.feeds}
        args = tuple(self._none if x is None else now.get(x, x) for x in match._args)
        kwargs = tuple((keyword, now[port]) for keyword, port in match._kwargs)
        if len(dict(kwargs)) < len(kwargs):
            raise FlowError("Two ports come in under one keyword. Make them inputs of the pattern.")
        name, outputs = self._name_for(old[0].name), _output_names(match, module)
        is_wire = _is_wire(module) and not self._site.has_slots
        if outputs is not None and self._site.has_slots:
            # These have no ports, so something else must take the value out of the dict.
            module, outputs = FlowBuilder().through(module, outputs=outputs).build(), None
        node = Node(name, args, kwargs, outputs, has_effect=any(x.has_effect for x in old))
        signatures.check(node, module, ())
        new = _wired_through(module, node) if is_wire else module
        replace_nodes(self.editor, match._names, node, new, match._results)

    @functools.cached_property
    def _none(self) -> Port:
        """For an input of the pattern that a match has no use for."""
        name = names.free("none", self._is_taken, {})
        self.editor.add_constant(name, None)
        return Port(name)

    def _name_for(self, first: str) -> str:
        if self._name is None:
            return first
        scope, _, _ = first.rpartition(".")
        wanted = below(scope, self._name)
        return names.free(
            wanted, lambda path: path != first and self._is_taken(path), self._suffixes
        )

    def _is_taken(self, path: str) -> bool:
        return is_name_taken(self.editor, path)


def _is_wire(module: nn.Module) -> bool:
    return type(module) is Flow and not wiring_of(module).nodes and not wiring_of(module).values


def _wired_through(flow: Any, node: Node) -> list[Port]:
    wiring = wiring_of(flow)
    given = dict(zip(wiring.inputs, node.args, strict=False)) | dict(node.kwargs)
    for port in wiring.results:
        if port.owner not in given:
            raise FlowError(f"It returns its input {port.owner!r}, which the match does not feed.")
    return [given[port.owner] for port in wiring.results]


def _output_names(match: Match, module: nn.Module) -> tuple[str, ...] | None:
    needed, module = match._results, unwrap(module)
    remedy = f"Return {count_of(len(needed), 'value')}, for {', '.join(map(repr, match.outputs))}."
    if isinstance(module, Flow) and type(module).forward is Flow.forward:
        wiring = wiring_of(module)
        if wiring.outputs or not wiring.results or _is_wire(module):
            if len(wiring.results) != len(needed):
                raise FlowError(f"It has {count_of(len(wiring.results), 'output')}. {remedy}")
            keys = [names.port_name(key, "a replacement's output") for key in wiring.outputs]
            declared = [name for name in match._output_names if isinstance(name, str)]
            by_name = sorted(declared) == sorted(keys) and not _is_wire(module)
            return tuple(declared if by_name else keys) or None
        (result,) = wiring.results
        if result.name is None and result.owner in wiring.nodes:
            module = module.graph.nodes[result.owner].module
    module = _last_layer(module)
    is_single = (
        returns_new_tensor(module) or isinstance(module, nn.Identity)
    ) and not _gives_tuple(module)
    if len(needed) > 1 and is_single:
        raise FlowError(f"It returns one value. {remedy}")
    old = _last_layer(match._site.module_of(needed[0].owner)) if needed else module
    if (
        len(needed) == 1
        and _gives_tuple(module)
        and returns_new_tensor(old)
        and not _gives_tuple(old)
    ):
        raise FlowError(f"It returns a tuple. {remedy}")
    node = match._site.wiring.nodes[needed[0].owner] if needed else None
    if node is None or node.writes == needed:
        return None if node is None or is_single else node.outputs
    return tuple(map(str, range(len(needed)))) if len(needed) > 1 else None


def _last_layer(module: nn.Module) -> nn.Module:
    while type(module) is nn.Sequential and len(module):
        module = unwrap(module[-1])
    return module


def _gives_tuple(module: nn.Module) -> bool:
    return isinstance(module, _RETURN_TUPLES) or getattr(module, "return_indices", False)


def rewrite(
    flow: nn.Module,
    pattern: Pattern,
    make_module: Callable[[Match], Any],
    *,
    name: str | None = None,
    example: Any = None,
    tolerance: float | None = None,
    eval_only: bool = False,
    nested: bool = True,
    trace: bool = False,
) -> int:
    """Replace each match by one node, and return how many. If one fails, the model stays as it is.

    Args:
        make_module: Takes a match, and gives a module, a function or a flow, or None to leave the
            match. The replacement is called with `match.inputs`, and returns `match.outputs`:
            several as a tuple, or as a flow's outputs. A flow with no nodes passes its inputs on.
        name: For the new nodes. By default each takes the name of its match's first node.
        example: As for `find`. The model's outputs for it must stay the same, in both modes and
            with gradients on and off.
        tolerance: How far the outputs may move, as a share of their size.
        eval_only: Do not switch the model to training mode for that check.
        nested, trace: As for `find`. A traced submodule is replaced by a flow when it changes.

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

    def make(match: Match) -> nn.Module | None:
        made = make_module(match)
        if made is not None:
            _require_hooks_kept(match, made := as_module(made, "The replacement"))
        return made  # type: ignore[no-any-return]

    options: dict[str, Any] = {"tolerance": tolerance, "nested": nested, "trace": trace}
    with Rewrite(flow, example, training=not eval_only, **options) as change:
        change.remedy = (
            "Correct the replacement, or raise `tolerance`. If it is meant for inference only, "
            "call .eval() and pass eval_only=True."
        )
        change.replace_matches(pattern, make, name)
    return change.count


def _require_hooks_kept(match: Match, replacement: nn.Module) -> None:
    def hooks(module: nn.Module) -> set[Any]:
        """In a form that a deep copy keeps."""
        tables = (vars(part).get(name) or {} for part in module.modules() for name in HOOKS)
        found = (getattr(x, "__func__", x) for table in tables for x in table.values())
        return {x if inspect.isfunction(x) else type(x) for x in found if callable(x)}

    kept = hooks(replacement)
    for path, module in zip(match.nodes, match.modules, strict=True):
        if not hooks(module) <= kept:
            raise FlowError(
                f"{path!r} has hooks, which would no longer run. Remove them first, register them "
                "on the replacement, or return None to leave this match."
            )


class Rewrite:
    """A block that changes a model. At its end the changes are checked, and kept or all undone."""

    def __init__(
        self,
        root: nn.Module,
        example: Any,
        *,
        tolerance: float | None = None,
        training: bool = True,
        dropout: bool = True,
        **search: Any,
    ) -> None:
        """`training` and `dropout` are for `Outputs`, and `search` is for `ModelGraphs`."""
        self.model, self._search = ModelGraphs(root, example, **search), search
        self.count = 0
        self.remedy = "Leave out the part of the model that uses these layers in another way."
        self.out_of_reach: list[Match] = []  # in the root's own forward
        self._example, self._tolerance = example, tolerance
        self._comparison = {"training": training, "dropout": dropout}
        self._made: dict[Match, nn.Module] = {}
        self._undo = contextlib.ExitStack()
        tensors = [*root.parameters(), *root.buffers()]
        grads = [x.grad for x in tensors if x.is_leaf and x.grad is not None]
        self._old = {id(x): x for x in (*tensors, *grads, *root.modules())}

    def __enter__(self) -> Self:
        model = self.model
        with contextlib.ExitStack() as locks:
            # Every rewrite takes its locks in one order, so that none blocks another.
            for site in sorted(model.sites, key=lambda site: id(site.flow)):
                locks.enter_context(edit_lock(site.flow))
                if wiring_of(site.flow) is not site.wiring:
                    raise FlowError("Another thread has just edited the flow. Call rewrite again.")
            self._before = model.example and Outputs(model.root, model.example, **self._comparison)
            # A flow for inference may be a view of a model that trains on, as `from_module` makes.
            if self._comparison["training"] or not isinstance(model.root, Flow):
                locks.enter_context(retiring(model.root))  # it ends after any undo
            self._locks = locks.pop_all()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._locks, self._undo:
            if error is None:
                self._check()
                self._report_out_of_reach()
                self._undo.pop_all()

    def replace_matches(
        self, pattern: Pattern, make: Callable[[Match], nn.Module | None], name: str | None = None
    ) -> None:
        def choose(matches: list[Match]) -> list[Match]:
            return self._choose(matches, make, name)

        plan = [(site, found) for site, found in by_site(self.model, pattern, choose) if found]
        for site, _ in plan:  # a flow that stands for a module holds its children too
            for holder in () if site.form == "flow" else _with_scopes(site.flow):
                for key, child in children_of(holder).items():
                    self.model.owners.holders.setdefault(id(child), []).append((holder, key))
        for site, matches in reversed(plan):  # inner ones first, as a trace replaces its module
            self._keep_state(site.flow)
            splice(site, {match: self._made[match] for match in matches}, name)
            self._write_back(site)
            self.count += len(matches)

    def look_again(self) -> ModelGraphs:
        """The model as it is now, without the traces."""
        self._search["trace"] = False
        self.model = ModelGraphs(self.model.root, self._example, **self._search)
        return self.model

    def assign(self, module: nn.Module, name: str, value: Any) -> None:
        self._keep_state(module)
        setattr(module, name, value)

    def replace_by_flow(self, module: nn.Module, flow: Flow) -> None:
        """Wherever the module stands. Its owner may still read `mlp.hidden_size`."""
        vars(flow).update({k: x for k, x in vars(module).items() if not hasattr(flow, k)})
        flow.training = module.training
        freeze_attributes(flow, module)
        for holder, name in self.model.owners.holders[id(module)]:
            self._undo.callback(children_of(holder).update, {name: children_of(holder)[name]})
            children_of(holder)[name] = flow

    def _write_back(self, site: Site) -> None:
        """Make the module what its flow has been edited into."""
        if site.form == "trace":
            self.replace_by_flow(site.module, site.flow)
        elif site.form != "flow":
            # Every layer keeps its key and its position, which others may count on.
            blank = {name: nn.Identity().train(site.module.training) for name in site.wiring.nodes}
            self._keep_state(site.module)
            children_of(site.module).update(blank | children_of(site.flow))

    def _keep_state(self, module: nn.Module) -> None:
        for table in (vars(module), children_of(module)):
            self._undo.callback(restore, table, dict(table))

    def _check(self) -> None:
        if not self.count:
            return
        root = self.model.root
        if any(map(may_overwrite_input, self._made.values())):  # the flows around have to know
            for flow in (module for module in root.modules() if isinstance(module, Flow)):
                self._keep_state(flow)
                plan_copies_again(flow)
        try:
            extent = nesting.check(root)
            for site in self.model.sites:
                if site.form == "flow":
                    check_shapes(site.flow, extent)
            self._require_same_outputs()
        except Exception as error:
            if self._made:
                locate(error, replacement_of(*self._made))
            raise

    def _require_same_outputs(self) -> None:
        try:
            if self._before:
                self._before.require_same(self.model.root, self._tolerance)
        except FlowError as error:
            raise FlowError(
                f"The outputs changed, so nothing was rewritten: {error}. {self.remedy}"
            ) from error

    def _report_out_of_reach(self) -> None:
        root = self.model.root
        gone = self._old.keys() - set(map(id, root.modules()))
        for match in (x for x in self.out_of_reach if id(x.modules[0]) not in gone):
            said = (
                f"{match} is in the forward of {type(root).__name__} itself, which can't be "
                "changed in place. Rewrite from_module(model, example=x), and use that."
            )
            if not self.count:
                raise FlowError(said)
            return warnings.warn(said, stacklevel=4)

    def _choose(
        self, matches: list[Match], make: Callable[[Match], nn.Module | None], name: str | None
    ) -> list[Match]:
        site = matches[0]._site if matches else None
        if site is None or (site.form == "trace" and site.module is self.model.root):
            self.out_of_reach += matches
            return []
        contraction = Contraction(matches)
        for match in matches:
            try:
                made = None if contraction.makes_cycle(match) else make(match)
                if made is None:
                    continue
                # Where the old names are gone, an owner that reaches in fails, and is not misled.
                keeps_names = site.has_slots or name is None
                if len(match._names) > 1 and keeps_names and self.model.example is None:
                    self._require_known_around(site)
                self._made[match] = self._fitted(made, match)
                contraction.add(match)
            except Exception as error:
                locate(error, replacement_of(match))
                raise
        return [match for match in matches if match in self._made]

    def _require_known_around(self, site: Site) -> None:
        if (owner := self.model.owners.unknown_around(site.module)) is not None:
            name = type(owner).__name__
            raise FlowError(
                f"{name} has a forward of its own. It might use the layers of {site.path!r} "
                "one by one, which the rewrite would change. Pass `example=`, so that a run can "
                f"tell. Or, if {name} only calls {site.path!r} as a whole, pass that module."
            )

    def _fitted(self, module: nn.Module, match: Match) -> nn.Module:
        """What is new in it takes the mode, device and type that the matched modules agree on."""
        root = self.model.root
        nesting.check(module, inside=match._site.module)
        writers = list(filter(match._site.writes, match._names))
        if writers and self.model.example is None and not may_overwrite_input(module):
            raise FlowError(
                f"Node {writers[0]!r} works in place on a value that others read. Replace it with "
                "a module that has inplace=True, or pass `example=` to check the result."
            )
        modes = {part.training for old in match.modules for part in old.modules()}
        for part in module.modules() if len(modes) == 1 else ():
            part.training = part.training if id(part) in self._old else match.modules[0].training
        own = [x for old in match.modules for x in old.parameters() if x.is_floating_point()]
        around = itertools.chain(match._site.module.parameters(), root.parameters(), root.buffers())
        like = own or list(itertools.islice((x for x in around if x.is_floating_point()), 1))
        device, dtype = (_the_one({getattr(x, name) for x in like}) for name in ("device", "dtype"))

        def fitted(x: Tensor) -> Tensor:
            is_old, is_float = id(x) in self._old, x.is_floating_point()
            return x if is_old else x.to(device=device, dtype=dtype if is_float else None)

        apply_to_tensors(module, fitted)
        return module


def _the_one(values: set[Any]) -> Any:
    return next(iter(values)) if len(values) == 1 else None


def _with_scopes(holder: nn.Module) -> Iterator[nn.Module]:
    yield holder
    for child in children_of(holder).values():
        yield from _with_scopes(child) if isinstance(child, Scope) else ()
