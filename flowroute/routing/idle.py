"""Branches that got no rows, and keeping ranks in step when they choose different ones.

DDP waits for a gradient for every parameter. FSDP2 reduces whichever gradients a rank has, packed
into one buffer, so ranks with different sets add up unrelated numbers. Both are right when every
rank gives every parameter a gradient, so the backward pass of a call's output gives zeros to
whatever the call left out.

A router or a condition that no loss trains gets such zeros too. In one process it gets none, and
weight decay leaves it alone. To match that, its gradients are set to None again if they are all
still zeros once the ranks have averaged them.
"""

import functools
import inspect
import itertools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._callables import Function
from ..errors import FlowError, kind_of
from ..interop.dynamo import untraced
from ..interop.pytorch import (
    after_backward,
    after_gradient,
    in_forward_ad,
    in_function_forward,
    is_capturing,
    is_distributed,
    is_dtensor,
    is_fsdp_managed,
    is_fsdp_unit,
    is_transformed,
    modules_in,
    parameters_in,
    running_ddp,
)
from ..interop.wrappers import active_module
from .columns import holds_tensors, is_column
from .routed import Idle, Routed
from .router_traits import traits_of
from .split_merge import Groups
from .streams import flatten, leaves_like, tensors_in, unflatten

# Every rank numbers them in the same order, since it calls the outermost routed module first.
_numbers: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
_next_number = itertools.count()
_due: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # at the end of this backward pass
_seen_wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class IdleBranches:
    """What one call of a switch must give zero gradients. Tell it of each branch, in order."""

    def __init__(self, switch: Routed, skips: bool) -> None:
        self._switch = switch
        self._skips = skips  # `idle` asks for no zeros, but a compiled branch always gets them
        self.outputs: list[Any] = []  # of the branches that ran on zero rows
        self._owed: list[Any] = []
        self._left_out: list[Any] = []  # the parameters of idle branches, since the last collective

    def must_run(self, branch: nn.Module) -> bool:
        """For a branch with no rows. If it need not run, its parameters get zeros."""
        if runs_when_idle(branch, self._switch.idle):
            self.before_running(branch)
            return True
        self._left_out += parameters_of(branch) if torch.is_grad_enabled() else ()
        return False

    def before_running(self, branch: nn.Module) -> None:
        """Keep the zeros of earlier branches behind this branch's collectives.

        DDP sends gradients as they come. Zeros that came earlier than a busy rank's gradients would
        overtake the collectives of the branches in between.
        """
        if self._left_out and runs_when_idle(branch, "auto"):
            owed, self._left_out = _trainable(self._left_out), []
            if owed and not is_transformed():
                owed = list(_attach([torch.empty(0, device=owed[0].device)], owed))
            self._owed += owed

    def attach(self, output: Any, routing: Any, groups: Groups, whole: Any, any_idle: bool) -> Any:
        """`output`, with zeros for all that may get a gradient on another rank and none here."""
        switch, owed = self._switch, self._owed
        if not torch.is_grad_enabled() or (self._skips and not owed and not self._left_out):
            return output
        if not self._skips:
            owed += owed_to_router(switch._deciding_part(), routing, groups.weight)
            if is_fsdp_managed(switch):
                # A parameter that its branch never uses gets zeros where the branch is idle, and
                # FSDP needs the same of the ranks where it is not.
                for branch in switch._parts():
                    owed += [] if runs_when_idle(branch, switch.idle) else parameters_of(branch)
            if any_idle or is_fsdp_managed(switch):  # only an idle branch may be using an input
                owed += [*(groups.source if groups.no_rows is None else groups.no_rows), whole]
        return attach_zero_grads(output, owed + self._left_out, self.outputs)


def skips_idle_branches(idle: Idle) -> bool:
    """Whether an idle branch is simply left out, of both passes."""
    return idle == "skip" or (idle == "auto" and not is_distributed())


def runs_when_idle(branch: nn.Module, idle: Idle) -> bool:
    """Whether a branch with no rows is called all the same."""
    if idle == "auto" and is_distributed():
        modules = list(branch.modules()) if torch.compiler.is_compiling() else modules_in(branch)
        return any(map(_other_ranks_wait_for, modules)) or any(
            type(x) is not nn.Parameter and is_dtensor(x) for x in parameters_in(modules)
        )
    return idle == "run"


def parameters_of(module: nn.Module) -> list[nn.Parameter]:
    if torch.compiler.is_compiling():
        return list(module.parameters())
    return parameters_in(modules_in(module))


def owed_to_router(router: Any, routing: Any, weight: Tensor | None) -> list[Any]:
    """What needs zeros if no gradient reaches a router through its weights, as in an argmax."""
    if not isinstance(router, nn.Module) or (weight is not None and weight.requires_grad):
        return []
    if not is_distributed():
        return []
    # Its losses may train it all the same, and a rank with no rows must join that backward pass.
    through = (
        [routing]
        if hasattr(active_module(router), "losses") and runs_when_idle(router, "auto")
        else []
    )
    # A unit of FSDP has put its shards back by now, and no rank waits for a gradient of those.
    return [*(x for x in parameters_of(router) if not is_dtensor(x)), *through]


def _other_ranks_wait_for(module: nn.Module) -> bool:
    return (
        is_fsdp_unit(module)
        or isinstance(module, nn.SyncBatchNorm)
        # DDP expects a sparse gradient from these, which only their own backward gives.
        or (isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse)
        # A method or closure, whose parameters only its own backward pass can find.
        or (isinstance(module, Function) and _may_hide_parameters(module))
        # A nested switch whose author knows of collectives that we can't see.
        or module.__dict__.get("idle") == "run"
    )


def _may_hide_parameters(module: Function) -> bool:
    if hasattr(module, "module") or isinstance(module.function, BuiltinFunctionType):
        return False
    return torch.compiler.is_compiling() or _reaches_parameters(module.function)


def _reaches_parameters(function: Any, depth: int = 3) -> bool:
    """Whether a method, closure or partial refers to a module or a tensor that may be trained.

    To run every function when idle would need no such look, but would break those that can't take
    zero rows, and make a loop with a lambda for a condition run all of its `max_steps`.
    """
    if isinstance(function, (nn.Module, Tensor)):
        return isinstance(function, nn.Module) or function.requires_grad
    return depth > 0 and any(_reaches_parameters(x, depth - 1) for x in _referents(function))


def _referents(value: Any) -> Iterable[Any]:
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, FunctionType):
        try:
            found = inspect.getclosurevars(value)
        except ValueError:  # a variable of the closure has no value yet
            return []
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return [*found.nonlocals.values(), *found.globals.values(), *defaults]
    if isinstance(value, (list, tuple, dict)):
        return value.values() if isinstance(value, dict) else value
    return [] if isinstance(value, (type, ModuleType)) else getattr(value, "__dict__", {}).values()


def attach_zero_grads(output: Any, owed: list[Any], idle_outputs: Sequence[Any] = ()) -> Any:
    """A copy of `output` whose backward pass gives zeros to `owed` and to `idle_outputs`."""
    if not idle_outputs and not owed:
        return output
    leaves, structure = flatten(output)
    # Where an idle branch's output matches ours, it gets zeros for just the parts that the loss
    # uses, as it gets gradients for just those on a rank where it is busy.
    matched = [leaves_like(structure, idle_output) for idle_output in idle_outputs]
    owed = [*owed, *(x for x, match in zip(idle_outputs, matched, strict=True) if match is None)]
    for i, leaf in enumerate(leaves):
        targets = _trainable([match[i] for match in matched if match is not None])
        if targets and _can_have_gradient(leaf):
            (leaves[i],) = _attach([leaf], targets)
        else:
            owed += targets

    targets = _trainable(owed)
    floats = [i for i, leaf in enumerate(leaves) if _can_have_gradient(leaf)]
    # What a branch has detached stays detached, if anything else can carry the zeros.
    carriers = [i for i in floats if leaves[i].requires_grad] or floats
    if targets and carriers:
        for i, copy in zip(carriers, _attach([leaves[i] for i in carriers], targets), strict=True):
            leaves[i] = copy
    elif targets:
        _refuse_hidden_tensors(leaves)
    return unflatten(leaves, structure)


def _trainable(values: list[Any]) -> list[Tensor]:
    return [
        tensor
        for value in values
        if type(value) is not dict or value
        for tensor in ([value] if isinstance(value, Tensor) else tensors_in(value))
        if tensor.requires_grad and not isinstance(tensor, nn.UninitializedParameter)
    ]


def _attach(carriers: list[Tensor], targets: list[Tensor]) -> Sequence[Tensor]:
    if not is_transformed():
        return _ZeroGrads.apply(len(carriers), *carriers, *targets)  # type: ignore[no-any-return]
    zero = torch.stack([x.unsqueeze(0)[:0].sum().real.to(carriers[0]) for x in targets]).sum()
    return [x + zero.to(x) for x in carriers]


def _can_have_gradient(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def _refuse_hidden_tensors(leaves: list[Any]) -> None:
    for leaf in leaves:
        if (
            leaf is not None
            and not isinstance(leaf, (Tensor, int, float, str))
            and (not is_column(leaf) or holds_tensors(leaf))
        ):
            raise FlowError(
                f"The branch returned {kind_of(leaf)}, which has no visible tensor to carry the "
                "zero gradients of idle branches. Return tensors, alone or in a tuple, list, "
                "dict or dataclass, or pass idle='skip'."
            )


class _ZeroGrads(torch.autograd.Function):
    """Copies its first `n` tensors. A gradient for any of them gives zeros to the rest."""

    @staticmethod
    def forward(ctx: Any, n: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.blanks = [_expanded_zero(x) for x in tensors[:n]] if in_forward_ad() else []
        ctx.set_materialize_grads(False)  # zeros for an unused output could meet an inf upstream
        # Parameters live on anyway. Of an activation, keep the shape and not the memory.
        ctx.targets = [x if x.is_leaf or is_dtensor(x) else _expanded_zero(x) for x in tensors[n:]]
        return tuple(x.clone() for x in tensors[:n])  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * (1 + len(grads) + len(ctx.targets))
        zeros = [torch.zeros_like(x) if x.requires_grad else x for x in ctx.targets]
        return None, *grads, *zeros

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        pairs = zip(tangents, ctx.blanks, strict=False)
        return tuple((blank if x is None else x).clone() for x, blank in pairs)


def _expanded_zero(like: Tensor) -> Tensor:
    """Zeros shaped like a tensor, in the memory of one element."""
    return torch.zeros((), dtype=like.dtype, device=like.device).expand(like.shape)


def watch_router(routed: Routed) -> None:
    """Call it in each forward pass of a switch, loop or cascade, under `torch.distributed`."""
    if routed.idle == "skip":
        return
    if torch.compiler.is_compiling():
        _ = _NOW.watches_ddp
        return
    may_train = torch.is_grad_enabled() or in_function_forward()  # as in a reentrant checkpoint
    if may_train and (running_ddp() is not None or is_fsdp_managed(routed)):  # which average them
        _watch_all_in(routed)


def _watch_all_in(root: nn.Module) -> None:
    """Nested ones too: they may be in an idle branch here, and every rank must do the same."""
    for module in modules_in(root):
        if not isinstance(module, Routed) or module._control_flow == "gate":
            continue
        router = module._deciding_part()
        if isinstance(router, nn.Module) and not traits_of(router).learns_from_output:
            if router not in _numbers:
                _numbers[router] = next(_next_number)
            for parameter in parameters_in(modules_in(router)):
                if type(parameter) is nn.Parameter and parameter.requires_grad:
                    after_gradient(parameter, _GradientHook(weakref.ref(router)))


def _watch_running_ddp() -> bool:
    """A graph can't add hooks, nor tell us its module. This runs before it, outside of it."""
    wrapper = running_ddp()
    if wrapper is not None and wrapper not in _seen_wrappers:
        _seen_wrappers.add(wrapper)
        _watch_all_in(wrapper)
    return True


_NOW = untraced(watches_ddp=_watch_running_ddp)


@dataclass(frozen=True)
class _GradientHook:
    router: "weakref.ref[nn.Module]"

    def __call__(self, parameter: Tensor) -> None:
        router = None if torch.compiler.is_compiling() else self.router()
        if router is not None and not is_capturing(parameter):
            _due.add(router)
            after_backward(_drop_zero_gradients)


@torch.no_grad()
def _drop_zero_gradients() -> None:
    due = sorted(_due, key=_numbers.__getitem__)
    _due.clear()
    for router in due:
        # FSDP has not averaged the gradient of a parameter that it has not sharded again.
        is_final = not is_fsdp_managed(router) or all(map(is_dtensor, router.parameters()))
        grads = [x.grad for x in router.parameters() if x.grad is not None]
        if is_final and all(map(_is_zero, grads)):
            router.zero_grad()


def _is_zero(grad: Any) -> bool:
    if not is_dtensor(grad):
        return not (grad.coalesce().values() if grad.is_sparse else grad).any()
    found = grad.to_local().any().int()
    for group in grad.device_mesh.get_all_groups():
        dist.all_reduce(found, dist.ReduceOp.MAX, group)
    return not found
