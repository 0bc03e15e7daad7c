"""`register` and `route_lora`: running a model's own experts, and its adapters, on our paths."""

import functools
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.integrations import moe as transformers_moe

from ..errors import FlowError, kind_of, require_one_of
from ..experts import stock
from ..experts.activations import BACKENDS, Backend
from ..experts.stacked import StackedExperts, is_sharded, run_with, stacks_of, weights_of
from ..experts.weights import LowRank, opened
from ..interop.mixtures import slots_in
from ..interop.pytorch import class_of, has_call_hooks, is_instance
from ..interop.wrappers import HOOK, as_forward, set_forward

M = TypeVar("M", bound=nn.Module)


def register(*, backend: Backend = "auto") -> None:
    """Make `model.set_experts_implementation("flowroute")` available. It copies no weights.

    `backend` is as for `GroupedMLP`. It applies to all models, until `register` is called again.
    """
    require_one_of(backend, "backend", BACKENDS)
    forward = functools.partial(stock.forward, backend)
    transformers_moe.ExpertsInterface.register("flowroute", forward)


def route_lora(model: M) -> M:
    """Have each LoRA adapter on stacked experts run on its own expert's rows. Returns `model`.

    peft adds the adapters to the whole stack on every call, and computes a gradient of that size.
    This gives the same results without either. The adapters stay peft's own: save, load, switch and
    merge them as before. The experts may be stock ones, flowroute's, or quantized.
    """
    if not isinstance(model, nn.Module):
        raise FlowError(f"`model` is {kind_of(model)}. Pass what get_peft_model returned.")
    wrappers: dict[str, Any] = {k: x for k, x in model.named_modules() if _wraps_a_parameter(x)}
    inner = {wrapper.base_layer for wrapper in wrappers.values()}
    found = {
        path: wrapper
        for path, wrapper in wrappers.items()
        if wrapper not in inner and any(x.get_param().ndim == 3 for x in _layers_of(wrapper)[:-1])
    }
    if not found:
        raise FlowError(
            "The model has no LoRA adapter on stacked experts. Name their weights, as in "
            "LoraConfig(target_parameters=['gate_up_proj', 'down_proj']), and pass the peft model."
        )
    for path, wrapper in found.items():
        if why := _obstacle(*reversed(_layers_of(wrapper))):
            raise FlowError(
                f"`route_lora` can't serve the experts at {path!r}, because {why}. Leave it out: "
                "peft alone gives the same results."
            )
    for wrapper in found.values():
        set_forward(wrapper, _forward)
    return model


def _wraps_a_parameter(module: nn.Module) -> bool:
    return is_instance(module, "peft.tuners.lora.layer", "ParamWrapper")


def _layers_of(wrapper: Any) -> list[Any]:
    """peft's wrappers, one for each adapted parameter and each around the next, and the experts."""
    layers = [wrapper]
    while hasattr(layers[-1], "base_layer"):
        layers.append(layers[-1].base_layer)
    return layers


def _obstacle(experts: Any, *wrappers: Any) -> str | None:
    if not all(hasattr(wrapper, "get_delta_factors") for wrapper in wrappers):
        return "this release of peft is older than 0.22"
    if isinstance(experts, StackedExperts):
        if class_of(experts).forward is not StackedExperts.forward:  # type: ignore[attr-defined]
            return "their class has a `forward` of its own"
        if is_sharded(experts):
            return "they are divided among the ranks"
    elif not stock.is_known(experts):
        return f"flowroute can't run the experts of a {class_of(experts).__name__}"
    projections = _projections(experts)
    others = [x.parameter_name for x in wrappers if x.parameter_name not in projections]
    return f"an adapter is on their {others[0]!r}, which is no projection" if others else None


def _projections(experts: Any) -> dict[str, str]:
    """Each projection's field in `Weights`, by its name in the module."""
    if not isinstance(experts, StackedExperts):
        return dict(zip(stock.projections(experts), ("up", "down"), strict=True))
    names = [name for name, stack in stacks_of(experts).items() if stack.ndim == 3]
    return dict(zip(names, ("up", "down")[-len(names) :], strict=True))


def _forward(outermost: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Pickles name this function."""
    *wrappers, experts = layers = _layers_of(outermost)
    # These need the calls that peft makes: hooks, a gradient for the stack, or its own refusals.
    needs_peft = "adapter_names" in kwargs or any(has_call_hooks(x) for x in layers[1:])
    needs_peft |= any(x.merged or x.get_param().requires_grad for x in wrappers)
    if needs_peft or _obstacle(experts, *wrappers):
        return type(outermost).forward(outermost, *args, **kwargs)
    if HOOK in vars(experts):
        return as_forward(experts, functools.partial(_run, experts, wrappers), *args, **kwargs)
    return _run(experts, wrappers, *args, **kwargs)


def _run(experts: Any, wrappers: list[Any], /, *args: Any, **kwargs: Any) -> Tensor:
    is_ours = isinstance(experts, StackedExperts)
    weights = weights_of(experts).map(opened) if is_ours else stock.weights_of(experts)
    fields = _projections(experts)
    adapted: dict[str, Any] = {}
    for wrapper in wrappers:
        names = () if wrapper.disable_adapters else wrapper.active_adapters
        if parts := [wrapper.get_delta_factors(x) for x in names if x in wrapper.lora_A]:
            left = torch.cat([left * scale for left, _, scale in parts], 2)
            right = torch.cat([right for _, right, _ in parts], 1)
            if not is_ours and experts.is_transposed:
                left, right = right.mT, left.mT
            field = fields[wrapper.parameter_name]
            adapted[field] = LowRank(getattr(weights, field), left.contiguous(), right.contiguous())
    if is_ours:
        return run_with(experts, weights._replace(**adapted), *args, **kwargs)
    return stock.run_with("auto", experts, weights._replace(**adapted), *slots_in(args, kwargs))
