"""Stacked experts as torch operators, which hold either the Triton kernels or the CPU path.

No shape outside of them depends on the routing, so a compiled graph has one node for any number
of experts, and serves every routing. The sort is inside too: what a checkpoint keeps or makes
again is then all of one routing. `weight`, `index` and `keep` are [slots].
"""

import importlib.util
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import FlowError
from ..interop.pytorch import define_operator, is_exporting, needs_plain_backward, without_autocast
from ..routing import dispatch
from ..routing.choice import Slots
from . import activations
from .activations import Activation
from .cpu import methods
from .plain import plain_gradients
from .sorting import Order, counts_of, require_same_choice, signature_of, sort_slots, with_counts
from .weights import Weights, flattened, rebuilt

_TENSORS = "Tensor x, Tensor weight, Tensor? up, Tensor down, Tensor? up_bias, Tensor? down_bias"
_OPTIONS = "int k, str activation, bool gated, bool triton"
# The rest of `flattened`, for weights with a stand-in
_STAND_INS = ", ".join(["int[]? forms=None", *(f"Tensor? factor{n}=None" for n in range(4))])
_INPUTS = f"{_TENSORS}, Tensor index, Tensor? keep, {_OPTIONS}, {_STAND_INS}"
_SAVED = "Tensor pre, Tensor slots, Tensor positions, Tensor ends, Tensor signature"


class _Inputs(NamedTuple):
    """`_INPUTS`, by name."""

    x: Tensor
    weight: Tensor
    up: Tensor | None
    down: Tensor
    up_bias: Tensor | None
    down_bias: Tensor | None
    chosen: Tensor  # the index, a name that tuples have taken
    keep: Tensor | None
    k: int
    activation: str
    gated: bool
    triton: bool
    stand_ins: Sequence[Any]

    def weights(self) -> Weights:
        return _weights(self[2:6], self.stand_ins, self.x.dtype)

    def slots(self) -> Slots:
        return Slots(self.chosen, self.weight, self.keep, self.k, (self.x.shape[0],))


def _named(inputs: Sequence[Any]) -> _Inputs:
    return _Inputs._make([*inputs[:12], inputs[12:]])


def _weights(stacks: Sequence[Any], stand_ins: Sequence[Any], dtype: torch.dtype) -> Weights:
    """torch leaves out the last arguments if they are None."""
    forms, *factors = [*stand_ins, None, None, None, None, None][:5]
    return rebuilt([*stacks, *factors], forms or [], dtype)


def run(x: Tensor, slots: Slots, weights: Weights, activation: Activation) -> Any:
    """The activation must have a name."""
    wide = torch.promote_types(x.dtype, torch.float32)
    if slots.weight is None:
        weight = torch.ones(slots.index.shape, dtype=wide, device=x.device)
    else:
        weight = slots.weight.to(x.device, wide)
    options = (slots.k, activation.name, activation.gated, activation.backend == "triton")
    tensors, forms = flattened(weights)
    stand_ins = (forms, *tensors[4:]) if forms else ()
    inputs = (x, weight, *tensors[:4], slots.index, slots.keep, *options, *stand_ins)
    if not (torch.is_grad_enabled() or is_exporting()):  # an exported program may yet be trained
        return torch.ops.flowroute.experts_no_grad.default(*inputs)
    out, *_, signature = torch.ops.flowroute.experts.default(*inputs)
    if torch.compiler.is_compiling() and out.requires_grad and not is_exporting():
        _KeepUnsaved.apply(out, signature)
    return out


def _experts(*inputs: Any) -> tuple[Tensor, ...]:
    """The output, and what the backward pass needs."""
    call = _named(inputs)
    out, pre, order = _on_triton(call) if call.triton else _on_cpu(call)
    return out, pre, *order, signature_of(order.slots, order.ends)


def _fake_output(*inputs: Any) -> Tensor:
    call = _named(inputs)
    return call.x.new_empty((call.x.shape[0], call.weights().down.shape[1]))


def _fake_experts(*inputs: Any) -> tuple[Tensor, ...]:
    call = _named(inputs)
    x, n_slots, n_experts = call.x, call.weight.shape[0], call.down.shape[0]
    return (
        _fake_output(*inputs),
        x.new_empty((n_slots, call.weights().saved_width())),
        x.new_empty(n_slots, dtype=torch.int64),
        x.new_empty(n_slots, dtype=torch.int64),
        x.new_empty(n_experts, dtype=torch.int32),
        x.new_empty(n_slots + n_experts, dtype=torch.int64),
    )


def _experts_no_grad(*inputs: Any) -> Tensor:
    call = _named(inputs)
    if call.triton:
        return _on_triton(call)[0]
    activation = activations.build(call.activation, call.gated)
    with without_autocast("cpu"), torch.no_grad():
        return methods.run(call.x, call.slots(), call.weights(), activation)


def _on_cpu(call: _Inputs) -> tuple[Tensor, Tensor, Order]:
    counts = dispatch.count(call.slots(), call.down.shape[0])
    slots = dispatch.sorted_slots(counts)
    ends = slots.new_tensor([*itertools.accumulate(counts.per_branch)], dtype=torch.int32)
    order = Order(slots, dispatch.inverse_permutation(slots), ends)
    weights = call.weights()
    method = methods.method_for(counts, call.k, weights, order.slots)
    activation = activations.build(call.activation, call.gated)
    with without_autocast("cpu"):
        out, pre = method.forward(call.x, call.weight, weights, activation, True)
    return out, call.x.new_empty((slots.shape[0], 0)) if pre is None else pre, order


def _on_triton(call: _Inputs) -> tuple[Tensor, Tensor, Order]:
    x, weights = call.x, call.weights()
    launch, order = _kernels(x, weights), sort_slots(call.slots(), call.down.shape[0], x.device)
    options = (call.k, call.activation, call.gated)
    with without_autocast(x.device.type):
        out, pre = launch.forward(x, call.weight, weights, *order, *options)
    return out, pre, order


def _kernels(x: Tensor, weights: Weights) -> Any:
    if importlib.util.find_spec("triton") is None:
        raise FlowError(
            "backend='triton' needs the package triton, which is not installed. Run `pip install "
            "triton`, or use backend='torch'."
        )
    from .cuda import launch

    fault = launch.unsuitable(x, weights)
    if fault is not None:
        raise FlowError(fault)
    return launch


def _experts_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    """Those gradients of `x`, `weight` and the flattened weights that `needs` asks for."""
    weights, pre, order = _weights(rest[:4], rest[14:], x.dtype), rest[4], Order(*rest[5:8])
    signature, k, activation, gated, triton, needs = rest[8:14]
    require_same_choice(signature, signature_of(order.slots, order.ends))
    with without_autocast(x.device.type):
        if triton:
            tensors = (grad, x, weight, weights, *order, pre)
            grads = _kernels(x, weights).backward(*tensors, k, activation, gated, needs)
        else:
            method = methods.method_for(counts_of(order), k, weights, order.slots)
            built = activations.build(activation, gated)
            grads = method.backward(grad, pre, x, weight, weights, built, needs)
            if needs[0]:
                grads[0] = grads[0].to(x.dtype)
    return [grad for grad, need in zip(grads, needs, strict=True) if need]


def _fake_backward(grad: Tensor, *inputs: Any) -> list[Tensor]:
    triton, needs = inputs[14:16]
    # The CPU path lays a stack's gradient out as the stack is, which may be transposed.
    return [
        t.new_empty(t.shape) if triton or n < 2 else torch.empty_like(t)
        for n, t in enumerate([*inputs[:6], *inputs[17:]])
        if needs[n]
    ]


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or autograd would fill zeros the size of `pre`
    ctx.save_for_backward(*inputs[:6], *output[1:5], *(inputs[13:] if inputs[12] else ()))
    # Not with the saved tensors, so that a checkpoint does not replace it.
    ctx.signature, ctx.options, ctx.forms = output[5], inputs[8:12], inputs[12]


def _backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 17
    everything, needs = ctx.saved_tensors, list(ctx.needs_input_grad[:6])
    saved, factors = everything[:10], everything[10:]
    stand_ins = (ctx.forms, *factors) if factors else ()
    needs += [*ctx.needs_input_grad[13:], *[False] * 4][: len(factors)]
    if needs_plain_backward(grad):
        (x, weight, *stacks), order = saved[:6], Order(*saved[7:])
        k, activation, gated, _triton = ctx.options
        require_same_choice(ctx.signature, signature_of(order.slots, order.ends))
        plan, built = with_counts(order, k), activations.build(activation, gated)
        with without_autocast(x.device.type):
            weights = _weights(stacks, stand_ins, x.dtype)
            grads = plain_gradients(grad, x, weight, weights, plan, built, needs)
    else:
        backward = torch.ops.flowroute.experts_backward.default
        found = iter(backward(grad, *saved, ctx.signature, *ctx.options, needs, *stand_ins))
        grads = [next(found) if need else None for need in needs]
    return *grads[:6], *[None] * 7, *(grads[6:] or [None] * 4)


class _KeepUnsaved(torch.autograd.Function):
    """Tells the compiler to hold the signature as the operator does, apart from the saved tensors.

    It learns that only from a function that it traces. Nothing uses the result, so none of it runs.
    """

    @staticmethod
    def forward(ctx: Any, out: Tensor, signature: Tensor) -> Tensor:
        ctx.signature = signature
        return out.new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ctx.signature.sum()
        return None, None


define_operator("experts", f"({_INPUTS}) -> (Tensor out, {_SAVED})", _experts, _fake_experts)
define_operator("experts_no_grad", f"({_INPUTS}) -> Tensor", _experts_no_grad, _fake_output)
define_operator(
    "experts_backward",
    f"(Tensor grad, {_TENSORS}, {_SAVED}, {_OPTIONS}, bool[] needs, {_STAND_INS}) -> Tensor[]",
    _experts_backward,
    _fake_backward,
)
torch.library.register_autograd("flowroute::experts", _backward, setup_context=_setup_context)
