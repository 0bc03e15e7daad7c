"""What stands between an expert's two projections: an activation, or a gate made of one."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._callables import require_callable
from ..errors import FlowError, require_one_of, shape_or_kind, suggest
from ..routing.idle import runs_when_idle

aten = torch.ops.aten
Unary = Callable[[Tensor], Tensor]
Backend = Literal["auto", "torch", "triton"]
BACKENDS = get_args(Backend)


class Activation(NamedTuple):
    """[rows, 2 * hidden] if gated, or else [rows, hidden] -> [rows, hidden]."""

    function: Unary
    # The value and the backward pass, from the input alone. The backward pass may overwrite the
    # gradient that it gets. None for a function that might not repeat itself, or has parameters.
    recompute: Callable[[Tensor], tuple[Tensor, Unary]] | None = None
    runs_when_idle: bool = False  # it holds collectives, so each expert calls it, rows or no rows
    # What an operator, which takes no functions, is told in its place. None if it has no name.
    name: str | None = None
    gated: bool = False
    # For some `transformers` models: of the experts' outputs [kept, dim], and the expert of each
    post_norm: Callable[[Tensor, Tensor], Tensor] | None = None
    backend: Backend = "auto"  # whose kernels compute it, and so the projections around it


class _Named(NamedTuple):
    function: Unary
    module: Callable[[], nn.Module]
    backward: Callable[..., Any]  # (gradient, input, grad_input=where to write)


def _identity(pre: Tensor) -> Tensor:
    return pre


def _identity_backward(grad: Tensor, pre: Tensor, grad_input: Tensor) -> Tensor:
    return grad if grad_input is grad else grad_input.copy_(grad)


NAMED = {
    "silu": _Named(functional.silu, nn.SiLU, aten.silu_backward.grad_input),
    "gelu": _Named(functional.gelu, nn.GELU, aten.gelu_backward.grad_input),
    "gelu_tanh": _Named(
        functools.partial(functional.gelu, approximate="tanh"),
        functools.partial(nn.GELU, approximate="tanh"),
        functools.partial(aten.gelu_backward.grad_input, approximate="tanh"),
    ),
    "relu": _Named(
        torch.relu, nn.ReLU, functools.partial(aten.threshold_backward.grad_input, threshold=0)
    ),
    "identity": _Named(_identity, nn.Identity, _identity_backward),
}
# What a search for MLPs tries. Two linear layers with nothing between them are no MLP.
NONLINEAR = {name: named for name, named in NAMED.items() if name != "identity"}


def checked(activation: str | Unary) -> str | Unary:
    """The activation's name if it has one, since those are the fast ones, or else itself."""
    if isinstance(activation, str):
        if activation not in NAMED:
            raise FlowError(
                f"There is no activation called {activation!r}. {suggest(activation, NAMED)} Or "
                "pass a module or function."
            )
        return activation
    require_callable(activation, "The activation")
    if type(activation) is nn.GELU:
        return "gelu" if activation.approximate == "none" else "gelu_tanh"
    if activation is functional.relu:
        return "relu"
    for name, named in NAMED.items():
        if activation is named.function or type(activation) is named.module:
            return name
    return activation


def build(activation: str | Unary, gated: bool) -> Activation:
    if isinstance(activation, str):
        return _BUILT[activation, gated]
    waited_for = isinstance(activation, nn.Module) and runs_when_idle(activation, "auto")
    return Activation(functools.partial(_custom, activation, gated), None, waited_for)


def on_backend(activation: Activation, backend: Backend) -> Activation:
    if backend == "auto":
        return activation
    if require_one_of(backend, "backend", BACKENDS) == "triton" and activation.name is None:
        raise FlowError(
            f"backend='triton' has no kernel for this activation. Use one of {', '.join(NAMED)}, "
            "or backend='torch'."
        )
    return Activation(*activation[:-1], backend)


def pure(function: Unary) -> Activation:
    """For a function that is known to repeat itself and to have no parameters."""

    def on_a_copy(pre: Tensor) -> Tensor:  # it may work in place, and `pre` is saved
        return function(pre.clone())

    return Activation(on_a_copy, functools.partial(_by_autograd, on_a_copy))


def _gate(function: Unary, pre: Tensor) -> Tensor:
    gate, up = pre.chunk(2, dim=-1)
    return function(gate) * up


def _custom(function: Unary, gated: bool, pre: Tensor) -> Tensor:
    gate, up = pre.chunk(2, dim=-1) if gated else (pre, None)
    if gated and getattr(function, "inplace", False):  # autograd forbids that on a chunk
        gate = gate.clone()
    opened = function(gate)
    if not isinstance(opened, Tensor) or opened.shape[1:] != gate.shape[1:]:
        raise FlowError(
            f"The activation returned {shape_or_kind(opened)} for shape {tuple(gate.shape)}. Pass "
            "one that keeps the shape; for a gate, set gated=True."
        )
    return opened if up is None else opened * up


def _recompute_plain(named: _Named, pre: Tensor) -> tuple[Tensor, Unary]:
    return named.function(pre), lambda grad: named.backward(grad, pre, grad_input=grad)


def _recompute_gated(named: _Named, pre: Tensor) -> tuple[Tensor, Unary]:
    gate, up = pre.chunk(2, dim=-1)
    opened = named.function(gate)

    def backward(grad: Tensor) -> Tensor:
        grad_pre = torch.empty_like(pre)
        grad_gate, grad_up = grad_pre.chunk(2, dim=-1)
        torch.mul(grad, opened, out=grad_up)
        named.backward(grad.mul_(up), gate, grad_input=grad_gate)
        return grad_pre

    return opened * up, backward


def _by_autograd(function: Unary, pre: Tensor) -> tuple[Tensor, Unary]:
    with torch.enable_grad():
        leaf = pre.detach().requires_grad_()
        hidden = function(leaf)
    return hidden.detach(), lambda grad: torch.autograd.grad(hidden, leaf, grad)[0]


_BUILT = {
    (name, gated): Activation(
        functools.partial(_gate, named.function) if gated else named.function,
        functools.partial(_recompute_gated if gated else _recompute_plain, named),
        name=name,
        gated=gated,
    )
    for name, named in NAMED.items()
    for gated in (False, True)
}
