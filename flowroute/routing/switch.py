"""`Switch`: route, dispatch, run, combine."""

from collections.abc import Callable, Iterable
from typing import Any, get_args

import torch
from torch import nn

from .._callables import keywords_of, may_work_in_place, require_callable
from .._frames import (
    compiled_by_structure,
    compiles_parts,
    refuse_jit_trace,
    whole_or_eager,
)
from .._torch import children_of, is_fsdp_managed, is_fsdp_unit
from ..errors import FlowError, count_of, locate, require_one_of
from . import calls, keywords, options, own_run, parts, replays, untrained
from .branch_order import HasBranches
from .choice import Key, Routing, whole_batch_choice
from .groups import Groups, Inputs, apart, combined, group
from .idle import (
    Idle,
    owed_to_router,
    parameters_of,
    runs_when_idle,
    skips_idle_branches,
    stand_in,
    tie,
)
from .outputs import check_rows
from .stacked import StackedBranches, run_stacked, slots_for
from .streams import cloned, cloned_among, tensors_in, without_rows


class Switch(HasBranches):
    """Sends a batch, or each of its rows, to the branches that a router picks, and runs only those.

    Args:
        router: A module or function of the stream. It returns an int, a branch's name or a tensor
            of one element for the whole batch; a tensor with one index per row; or a `Routing`.
        branches: Two or more modules or functions, in a list or a dict by name; or a `GroupedMLP`.
        row_dims: How many leading dimensions count rows: 1 for samples, 2 for the tokens of
            `[B, T, D]`, -1 for all but the last. A branch sees them as one dimension.
        per_row: Keyword arguments that go to the branches, split with the rows.
        whole: Keyword arguments that go to the branches as they are.
        idle: What becomes of a branch with no rows. "skip": its gradients stay None. "zero": they
            are zeros. "run": it is called on zero rows. "auto": "skip" in one process, and
            whichever keeps the ranks in step under `torch.distributed`.
        combine: If false, return `{branch: (rows, output)}` for the branches that got rows.

    >>> switch = Switch(lambda x: x > 0, [torch.neg, torch.sqrt])
    >>> switch(torch.tensor([-1.0, 4.0, -3.0, 9.0]))
    tensor([1., 2., 3., 3.])
    """

    def __init__(
        self,
        router: Callable[..., Any],
        branches: options.Branches,
        *,
        row_dims: int = 1,
        per_row: Iterable[str] = (),
        whole: Iterable[str] = (),
        idle: Idle = "auto",
        combine: bool = True,
    ) -> None:
        super().__init__()
        require_callable(router, "The router")
        options.check_row_dims(row_dims)
        require_one_of(idle, "idle", get_args(Idle))
        if isinstance(branches, StackedBranches) and not combine:
            raise FlowError(
                "Stacked experts combine their outputs themselves. For combine=False, pass "
                "experts.to_modules()."
            )
        self.router = router
        self.branches = options.branch_container(branches)
        self.row_dims = row_dims
        self.per_row, self.whole = options.keyword_lists(per_row, whole)
        self.idle = idle
        self.combine = combine

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.run is not Switch.run and not hasattr(cls.run, "is_recorded"):
            cls.run = own_run.recorded(cls.run)  # type: ignore[method-assign]

    @compiled_by_structure
    def forward(self, stream: Any, **kwargs: Any) -> Any:
        """`route`, and then `run`."""
        if "routing" in kwargs:
            raise FlowError(
                "The keyword 'routing' is taken by Switch.run. Give yours another name, or call "
                "switch.run(stream, routing) to bypass the router."
            )
        return self.run(stream, self.route(stream, **kwargs), **kwargs)

    def route(self, stream: Any, **kwargs: Any) -> Any:
        """Ask the router, which sees the stream as it came and the keywords that it accepts."""
        router = self._child("router")
        taken = {name: value for name, value in kwargs.items() if keywords.takes(router, name)}
        # An overriding `run` may take keywords out, so leave the check to ours if that makes one.
        if len(taken) < len(kwargs) and (self._is_open("route") or not self._is_open("run")):
            keywords.check(self, kwargs)
        if may_work_in_place(router):
            stream, taken = cloned(stream), cloned_among(taken, self.per_row + self.whole)
        try:
            return keywords.call(router, stream, taken)
        except Exception as error:
            locate(error, "the router")
            raise

    @whole_or_eager
    def run(self, stream: Any, routing: Any, **kwargs: Any) -> Any:
        """Run the branches that `routing` picks. It is anything that a router may return."""
        refuse_jit_trace("a switch")
        per_row, whole = {}, {}
        if kwargs:
            if not self._is_open("route"):
                keywords.check(self, kwargs)
            per_row = {name: kwargs[name] for name in self.per_row if name in kwargs}
            whole = {name: kwargs[name] for name in self.whole if name in kwargs}
            if len(per_row) + len(whole) < len(kwargs):
                self._refuse_withheld(kwargs, routing)
        replays.refuse_late_recomputation(self)
        untrained.watch(self, self.idle)
        if replays.OPEN:
            routing = replays.replayed(self, stream, routing)
        return self._run(stream, routing, per_row, whole)

    def _refuse_withheld(self, kwargs: dict[str, Any], routing: Any) -> None:
        settled = self.per_row + self.whole
        if isinstance(routing, Routing) and routing.valid is not None:
            settled += ("valid",)  # no padding reaches a branch
        unlisted = {name: x for name, x in kwargs.items() if name not in settled}
        if unlisted and (branches := self._keys_and_branches()[1]):
            keywords.refuse_withheld(self, unlisted, branches, "the router", "a branch")

    def _run(
        self, stream: Any, routing: Any, per_row: dict[str, Any], whole: dict[str, Any]
    ) -> Any:
        keys, branches = self._keys_and_branches()
        if not branches:
            return self._run_stacked(stream, routing, keys)
        groups = group(stream, per_row, routing, keys, self.row_dims)
        calls.report(self, routing, groups.row_shape, groups.choice)

        nothing_owed = len(groups.inputs) == len(keys) and not torch.is_grad_enabled()
        skips = nothing_owed or skips_idle_branches(self.idle)
        compiled = torch.compiler.is_compiling() or compiles_parts()
        outputs: dict[Key, Any] = {}
        idle_outputs: list[Any] = []
        owed: list[Any] = []  # zeros
        left_out: list[Any] = []  # the parameters of idle branches, since the last collective
        # In the order of the branches, so that every rank meets their collectives in step.
        for number, (key, branch) in enumerate(zip(keys, branches, strict=True)):
            is_busy = number in groups.inputs
            if not is_busy and skips and not compiled:
                continue
            if not is_busy and not runs_when_idle(branch, self.idle):
                left_out += parameters_of(branch) if torch.is_grad_enabled() else ()
                continue
            if left_out and runs_when_idle(branch, "auto"):
                owed, left_out = owed + stand_in(left_out), []
            if is_busy:
                count, is_split = groups.counts[number], groups.choice is None
                outputs[key] = _call(key, branch, groups.inputs.pop(number), whole, count, is_split)
                if groups.keeps_rows:
                    check_rows(outputs[key], count, key)
            else:
                no_rows = without_rows(groups.source)
                idle_outputs.append(_call(key, branch, no_rows, whole, None, is_split=True))

        output = combined(outputs, groups) if self.combine else apart(outputs, groups, keys)
        if (owed or left_out or not skips) and torch.is_grad_enabled():
            if not skips:
                owed += owed_to_router(self.router, routing, groups.weight)
                owed += self._also_owed_zeros(groups, whole, len(outputs) < len(keys))
            output = tie(output, idle_outputs, owed + left_out)
        return output

    def _run_stacked(self, stream: Any, routing: Any, keys: list[Key]) -> Any:
        choice = whole_batch_choice(routing, keys)
        slots = slots_for(stream, routing, choice, self.row_dims, len(keys))
        output = run_stacked(self._child("branches"), stream, slots)
        calls.report(self, routing, slots.row_shape, choice)
        if not skips_idle_branches(self.idle) and torch.is_grad_enabled():
            # FSDP hooks a unit's output, and a change in place would lose a hook on a view.
            output = output.clone() if is_fsdp_unit(self) else output
            return tie(output, [], owed_to_router(self.router, routing, slots.weight))
        return output

    def _also_owed_zeros(self, groups: Groups, whole: dict[str, Any], any_idle: bool) -> list[Any]:
        """Besides idle branches, what may get a gradient on another rank and none on this one."""
        owed: list[Any] = []
        if is_fsdp_managed(self):
            # A parameter that its branch never uses gets zeros where the branch is idle, and
            # FSDP needs the same of the ranks where it is not.
            for branch in self._keys_and_branches()[1]:
                owed += [] if runs_when_idle(branch, self.idle) else parameters_of(branch)
        if any_idle or is_fsdp_managed(self):  # only an idle branch may be using an input
            owed += [*(groups.source if groups.no_rows is None else groups.no_rows), whole]
        return owed

    def _chooser(self) -> Any:
        return self._child("router")

    def _child(self, name: str) -> Any:
        """`self.<name>`, without the failed lookup that nn.Module's attributes each begin with."""
        child = self._modules.get(name)
        return getattr(self, name) if child is None else child

    def _keys_and_branches(self) -> tuple[list[Key], list[nn.Module]]:
        """The keys, and the branches one by one, of which stacked branches have none."""
        container = self._child("branches")
        if not isinstance(container, (nn.ModuleList, nn.ModuleDict)):
            return options.keys_of(container), []
        children = children_of(container)
        keys = children if isinstance(container, nn.ModuleDict) else range(len(children))
        return list(keys), list(children.values())

    def _is_open(self, method: str) -> bool:
        """Whether a subclass overrides `method`, with `**kwargs` that it may read anything from."""
        if getattr(type(self), method) is getattr(Switch, method):
            return False
        signature = keywords_of(getattr(self, method))
        return signature is None or signature.variadic

    def _accepts(self, keyword: str) -> bool:
        return keywords.is_used(self, keyword) or self._is_open("route") or self._is_open("run")

    def extra_repr(self) -> str:
        defaults = {"row_dims": 1, "per_row": (), "whole": (), "idle": "auto", "combine": True}
        shown = [f"{k}={getattr(self, k)!r}" for k, v in defaults.items() if getattr(self, k) != v]
        if not isinstance(self.router, nn.Module):
            shown.insert(0, f"router={getattr(self.router, '__name__', self.router)}")
        return ", ".join(shown)


def _call(
    key: Key,
    branch: nn.Module,
    inputs: Inputs,
    whole: dict[str, Any],
    n_rows: int | None,
    is_split: bool,
) -> Any:
    """Call one branch with the keywords that it accepts. `n_rows` is None if it is idle."""
    stream, kwargs = inputs
    count, split = 0 if n_rows is None else n_rows, None
    if compiles_parts() and (not is_split or count > 1):  # for one row, Dynamo would compile again
        split = tensors_in(inputs) if is_split else []
    try:
        return parts.run(branch, stream, kwargs | whole if whole else kwargs, count, split)
    except Exception as error:
        detail = f", which got {count_of(n_rows or 0, 'row')}"
        if n_rows is None:
            detail += ": it is idle, and the switch's `idle` setting runs it all the same"
        elif n_rows == 0:
            detail += (
                ": the stream has no rows or no slot was kept, so it runs on zero rows to give "
                "the output its shape"
            )
        locate(error, f"branch {key!r}", detail)
        raise
