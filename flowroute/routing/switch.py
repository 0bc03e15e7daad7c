"""`Switch`: route, dispatch, run, combine.

Read `forward` and then `_run_branches`. `split_merge.py` has the two steps that move the rows.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._callables import keywords_of, may_work_in_place, require_callable
from ..errors import FlowError, count_of, kind_of
from ..interop.dynamo import (
    compiled_by_structure,
    compiles_parts,
    is_eager,
    refuse_jit_trace,
    whole_or_eager,
)
from ..interop.pytorch import is_distributed, is_exporting, is_fsdp_unit
from ..interop.transformers import refuse_cache
from . import lists, streams
from .branches import Branches, HasBranches, StackedBranches, branch_container, keys_and_parts
from .choice import Key, Routing, as_routing, checked_fields, whole_batch_choice
from .idle import IdleBranches, attach_zero_grads, owed_to_router, skips_idle_branches, watch_router
from .keywords import call_with
from .recording import log, replay
from .routed import NO_KEYWORDS, Idle, Keywords, locate_in_part, refuse_token_mixer, run_part
from .split_merge import Groups, by_branch, check_rows, merge_rows, split_rows

_READ_AS_THEY_ARE = (int, Tensor, Routing, str)


class Switch(HasBranches):
    """Sends a batch, or each of its rows, to the branches that a router picks, and runs only those.

    The stream is the first argument of a call: a tensor, or a container such as a tuple, a mapping
    or a dataclass. Beside tensors, it may hold jagged tensors, NumPy arrays, and lists with any one
    object for each row.

    Args:
        router: A module or function that gets the stream. To choose one branch for the whole batch,
            it returns an int, a branch's name or a tensor of one element. To choose for each row,
            it returns a `Routing`, or a tensor, list or NumPy array with one entry per row.
        branches: Two or more modules or functions, in a list or a dict by name; or a `GroupedMLP`
            or a `GroupedLinear`.
        row_dims: How many leading dimensions count rows: 1 for samples, 2 for the tokens of
            `[B, T, D]`, -1 for all but the last. A branch gets them flattened into one dimension.
        per_row: The names of keyword arguments that go to the branches, split with the rows.
        whole: The names of keyword arguments that go to the branches as they are.
        idle: What happens to a branch that gets no rows. "skip": it is not called, and its
            gradients stay None. "zero": it is not called, and its gradients are zeros. "run": it is
            called on zero rows. "auto": "skip" in one process, and under `torch.distributed`
            whichever of the other two keeps the ranks in step.
        combine: If false, return `{branch: (rows, output)}` for the branches that got rows. An
            output may then be anything, such as a loss, unless the router's weights multiply it.

    Attributes:
        names: The branches' names in order, or their numbers if they were given in a list.

    >>> switch = Switch(lambda x: x > 0, [torch.neg, torch.sqrt])
    >>> switch(torch.tensor([-1.0, 4.0, -3.0, 9.0]))
    tensor([1., 2., 3., 3.])
    """

    def __init__(
        self,
        router: Callable[..., Any],
        branches: Branches,
        *,
        row_dims: int = 1,
        per_row: Iterable[str] = (),
        whole: Iterable[str] = (),
        idle: Idle = "auto",
        combine: bool = True,
    ) -> None:
        super().__init__()
        require_callable(router, "The router")
        self.router = router
        self.branches = branch_container(branches)
        self.combine = combine
        self._set_row_options(row_dims, per_row, whole, idle)
        self._check_nesting()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "combine" and not value and isinstance(self.branches, StackedBranches):
            raise FlowError(
                "Stacked experts combine their outputs themselves. For combine=False, pass "
                "experts.to_modules()."
            )
        super().__setattr__(name, value)

    @compiled_by_structure
    def forward(self, stream: Any, **kwargs: Any) -> Any:
        """Call `route`, and then `run` with the routing that it returns."""
        if "routing" in kwargs:
            raise FlowError(
                "The keyword 'routing' is taken by Switch.run. Give yours another name, or call "
                "switch.run(stream, routing) to bypass the router."
            )
        if self._overrides():
            return self._run_as_overridden(stream, self.route(stream, **kwargs), kwargs)
        keywords = self._sort_keywords(kwargs) if kwargs else NO_KEYWORDS  # once for both steps
        routing, eager = self._ask_router(stream, keywords), is_eager()
        run = Switch._run_routing if eager else _run_routing_under_compile
        return run(self, stream, routing, keywords, eager)

    def route(self, stream: Any, **kwargs: Any) -> Any:
        """Call the router with the stream and the keywords that it accepts. Return its choice."""
        # A subclass's `run` with **kwargs may use a keyword itself, so `Switch.run` checks instead.
        check = self._takes_any_keyword("route") or not self._takes_any_keyword("run")
        routing = self._ask_router(stream, self._sort_keywords(kwargs, check=check))
        if type(self).run is not _RUN:
            log.report_step(self, "route")
        return routing

    @whole_or_eager
    def run(self, stream: Any, routing: Any, **kwargs: Any) -> Any:
        """Run the branches that `routing` picks. `routing` is anything that a router may return."""
        keywords = self._sort_keywords(kwargs, check=not self._takes_any_keyword("route"))
        return self._run_routing(stream, routing, keywords, is_eager())

    def _ask_router(self, stream: Any, keywords: Keywords) -> Any:
        router = self._modules.get("router")
        router, kwargs = self.router if router is None else router, keywords.deciding
        is_unknown = may_work_in_place(router)  # our own routers only read, and have no layers
        if is_unknown:
            stream = streams.cloned(stream)
            kwargs = streams.cloned_among(kwargs, self.whole, self.per_row) if kwargs else kwargs
        try:
            if kwargs and is_unknown:
                return call_with(router, stream, kwargs)
            return router(stream, **kwargs)
        except Exception as error:
            locate_in_part(error, "the router", "")
            raise

    def _run_routing(self, stream: Any, routing: Any, keywords: Keywords, eager: bool) -> Any:
        if not isinstance(routing, _READ_AS_THEY_ARE):
            routing = as_routing(routing, self._branch_keys(), stream)
        if (type(stream) is not Tensor or keywords.per_row) and self.row_dims == 1:
            stream, per_row = lists.for_switch(self, stream, keywords.per_row, routing)
            keywords = Keywords(keywords.deciding, per_row, keywords.whole, keywords.unlisted)
        if self._fault_if_scored and isinstance(routing, Routing) and routing.scores is not None:
            raise FlowError(self._fault_if_scored)
        if unlisted := keywords.unlisted:
            if "valid" in unlisted and isinstance(routing, Routing) and routing.valid is not None:
                unlisted = unlisted | {"valid": None}  # no padding reaches a branch
            self._refuse_withheld(unlisted, keys_and_parts(self._modules["branches"])[1])
        # Most calls are not compiled, recorded or replayed, and have no other ranks to wait for.
        is_plain = eager and not (
            log.OPEN_RECORDS.logs or replay.OPEN_REPLAYS or replay.ENDED or is_distributed()
        )
        if not is_plain:
            refuse_jit_trace("a switch")
            if is_distributed():
                watch_router(self)
            routing = replay.replayed(self, stream, routing)
        return self._run_branches(stream, routing, keywords, is_plain)

    def _run_branches(self, stream: Any, routing: Any, keywords: Keywords, is_plain: bool) -> Any:
        # `MoE` and `MixtureOfDepths` override this.
        keys, branches = keys_and_parts(self._modules["branches"])
        if not branches:
            return self._run_stacked(stream, routing, keys, is_plain)
        whole = keywords.whole

        # Dispatch
        groups = split_rows(stream, keywords.per_row, routing, keys, self.row_dims)
        if whole and groups.choice is None:
            refuse_cache(whole)
        if not is_plain:
            log.report(self, routing, groups.row_shape, groups.choice)

        # Run, in the order of the branches, so that every rank meets their collectives in step
        outputs: dict[Key, Any] = {}
        idle = None
        if not is_plain or self.idle != "auto":
            idle = self._idle_branches(all_are_busy=len(groups.inputs) == len(keys))
        for number in groups.inputs if idle is None else range(len(keys)):
            key, branch = keys[number], branches[number]
            if number in groups.inputs:
                if idle is not None:
                    idle.before_running(branch)
                outputs[key] = _call(self, key, branch, groups, number, whole, is_plain)
            elif idle is not None and idle.must_run(branch):
                idle.outputs.append(_call(self, key, branch, groups, None, whole, is_plain))
        groups.inputs.clear()  # so that the gathered rows are freed
        if groups.has_lists:
            outputs = _with_lists_read(self, outputs, groups, keys)

        # Combine
        output = merge_rows(outputs, groups) if self.combine else by_branch(outputs, groups, keys)
        if idle is None:
            return output
        return idle.attach(output, routing, groups, whole, len(outputs) < len(keys))

    def _idle_branches(self, all_are_busy: bool) -> IdleBranches | None:
        """None if a branch with no rows is simply left out."""
        if all_are_busy and not torch.is_grad_enabled():
            return None
        skips = skips_idle_branches(self.idle)
        if skips and not is_compiling() and not compiles_parts():
            return None
        return IdleBranches(self, skips)

    def _run_stacked(self, stream: Any, routing: Any, keys: Sequence[Key], is_plain: bool) -> Any:
        """Stacked experts dispatch, run and combine by themselves, on [vectors, dim]."""
        choice = whole_batch_choice(routing, keys)
        if not isinstance(stream, Tensor):
            raise FlowError(
                f"Stacked experts take one tensor, but the stream is {kind_of(stream)}."
            )
        rows = tuple(stream.shape[: self.row_dims])
        if stream.ndim < abs(self.row_dims) or len(rows) == stream.ndim:
            streams.row_shape(stream, self.row_dims, {})  # which refuses too few dimensions
            raise FlowError(
                f"row_dims={self.row_dims} leaves a stream of shape {tuple(stream.shape)} no "
                "dimension for the experts' features. Use row_dims=-1."
            )
        per_row = routing if choice is None else torch.full((), choice, device=stream.device)
        *fields, k = checked_fields(per_row, rows, len(keys))
        n_rows, inner = math.prod(rows), math.prod(stream.shape[len(rows) : -1])
        fields = [x if x is None else _per_vector(x, n_rows, inner, k) for x in fields]
        # Through `__call__`, so that hooks fire, FSDP's too.
        experts = self._modules["branches"]
        output = experts(stream.reshape(n_rows * inner, stream.shape[-1]), *fields)  # type: ignore[misc]
        output = output if stream.ndim == 2 else output.reshape(*stream.shape[:-1], output.shape[1])
        if not is_plain:
            log.report(self, routing, rows, choice)
        if not torch.is_grad_enabled() or skips_idle_branches(self.idle):
            return output
        # FSDP hooks a unit's output, and a change in place would lose a hook on a view.
        output = output.clone() if is_fsdp_unit(self) else output
        return attach_zero_grads(output, owed_to_router(self.router, routing, fields[1]))

    def _replicate_for_data_parallel(self) -> Any:
        replay.refuse_replicas(self)
        return super()._replicate_for_data_parallel()

    # What a subclass's own `route` and `run` change

    def _run_as_overridden(self, stream: Any, routing: Any, kwargs: dict[str, Any]) -> Any:
        """A subclass's `run` may never call ours, so its routing is recorded and replayed here."""
        replay.refuse_late_recomputation(self)
        is_watched = bool(replay.OPEN_REPLAYS or log.logs_for(self))
        if not is_watched or (type(self).run is _RUN and "run" not in self.__dict__):
            return self.run(stream, routing, **kwargs)

        def run_and_report(routing: Any) -> Any:
            log.report_step(self, "run")
            rows = self._rows_of(stream, routing)
            output = self.run(stream, routing, **kwargs)
            if rows is not None:  # it counts unless `Switch.run` has reported what it ran
                log.report(self, routing, *rows, is_fallback=True)
            return output

        if not replay.OPEN_REPLAYS:
            return run_and_report(routing)
        is_readable = self._rows_of(stream, routing) is not None
        return replay.around_own_run(self, stream, routing, run_and_report, is_readable)

    def _rows_of(self, stream: Any, routing: Any) -> tuple[streams.Shape, int | None] | None:
        """And the whole batch's branch. None for a routing that only the subclass can read."""
        keys = self._branch_keys()
        try:
            choice = whole_batch_choice(routing, keys)
            rows_of = streams.row_shape if choice is None else streams.rows_of_batch
            rows = rows_of(stream, self.row_dims, {})
            if choice is None:
                checked_fields(routing, rows, len(keys))
        except FlowError:
            return None
        return rows, choice

    def _overrides(self) -> bool:
        """Whether the class or the instance has a `route` or a `run` of its own."""
        cls, own = type(self), self.__dict__
        return cls.route is not _ROUTE or cls.run is not _RUN or "route" in own or "run" in own

    def _takes_any_keyword(self, method: str) -> bool:
        """Whether a subclass overrides `method`, with `**kwargs` that it may read anything from."""
        if getattr(type(self), method) is getattr(Switch, method):
            return False
        signature = keywords_of(getattr(self, method))
        return signature is None or signature.variadic

    def _is_used_by_others(self, keyword: str) -> bool:
        if super()._is_used_by_others(keyword):
            return True
        signatures = [keywords_of(self.route), keywords_of(self.run)]
        return keyword != "routing" and any(s and keyword in s.named for s in signatures)

    def _accepts(self, keyword: str) -> bool:
        if super()._accepts(keyword):
            return True
        return self._takes_any_keyword("route") or self._takes_any_keyword("run")

    def extra_repr(self) -> str:
        name = getattr(self.router, "__name__", self.router)
        router = "" if isinstance(self.router, nn.Module) else f"router={name}"
        combine = "" if self.combine else "combine=False"
        return ", ".join(filter(None, [router, super().extra_repr(), combine]))


_run_routing_under_compile = whole_or_eager(Switch._run_routing)
_ROUTE, _RUN = Switch.route, Switch.run  # a test may patch the class itself


def runs_only_branches(switch: Switch) -> bool:
    """`MoE` does not: it adds to them."""
    return type(switch)._run_branches is Switch._run_branches


def has_standard_run(switch: Switch) -> bool:
    """Whether its class runs the branches as `Switch` does."""
    return runs_only_branches(switch) and type(switch).run is Switch.run


def _call(
    switch: Switch,
    key: Key,
    branch: nn.Module,
    groups: Groups,
    number: int | None,
    whole: Any,
    is_plain: bool,
) -> Any:
    """Call the branch on the rows of group `number`. With None it is idle, and gets zero rows."""
    if number is None:
        (stream, kwargs), n_rows = streams.without_rows(groups.source), 0
    else:
        (stream, kwargs), n_rows = groups.inputs[number], groups.counts[number]
    try:
        if len(groups.row_shape) > 1:
            refuse_token_mixer(branch, stream)
        if is_plain and n_rows and not kwargs and not whole:
            output = branch(stream)
        else:
            dynamic = _dynamic_in((stream, kwargs), groups, n_rows) if compiles_parts() else None
            output = run_part(branch, stream, kwargs | whole, n_rows, dynamic)
    except Exception as error:
        if is_exporting():  # the number of rows is a symbol
            locate_in_part(error, f"branch {key!r}", "")
            raise
        detail = f", which got {count_of(n_rows, 'row')}"
        if number is None:
            detail += ": it is idle, and the switch's `idle` setting runs it all the same"
        elif n_rows == 0:
            detail += (
                ": the stream has no rows or no slot was kept, so it runs on zero rows to give "
                "the output its shape"
            )
        locate_in_part(error, f"branch {key!r}", detail)
        raise
    has_rows = (
        is_plain and type(output) is Tensor and (shape := output.shape) and shape[0] == n_rows
    )
    if has_rows or number is None or not groups.keeps_rows:
        return output
    # A graph also runs the branches that have no rows, whose losses would be NaN.
    if switch.combine or groups.weight is not None or is_compiling():
        if lists.may_be_in(output):
            groups.has_lists = True
        else:
            check_rows(output, n_rows, key)
    return output


def _with_lists_read(
    switch: Switch, outputs: dict[Key, Any], groups: Groups, keys: Sequence[Key]
) -> dict[Key, Any]:
    counts = dict(zip(keys, groups.counts, strict=True))
    are_joined = groups.plan is not None or groups.weight is not None
    outputs = lists.for_outputs(switch, outputs, counts, groups.source, are_joined)
    for key, output in outputs.items():
        check_rows(output, counts[key], key)
    return outputs


def _dynamic_in(inputs: Any, groups: Groups, n_rows: int) -> list[Tensor] | None:
    """The tensors whose rows depend on the routing. For one row, Dynamo would compile again."""
    if groups.choice is not None:
        return []
    return streams.tensors_in(inputs) if n_rows > 1 else None


def _per_vector(field: Tensor, n_rows: int, inner: int, k: int) -> Tensor:
    """-> [rows * inner, k]. All vectors of a row that is a sequence go the same way."""
    if not is_compiling() and inner == 1:
        return field.reshape(n_rows, k)
    return field.reshape(n_rows, 1, k).expand(n_rows, inner, k).reshape(n_rows * inner, k)
