"""`to_native`: an equal model of a stock family.

The two models are compared on random tokens in float32. In 16 bits, rounding and tied scores would
hide a real difference of a few percent. Only the layer that is running is widened, so the
comparison needs little memory.
"""

import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from .._modules import evaluating, modules_by_path
from ..errors import FlowError, kind_of
from ..experts.quantized.weight import QuantizedWeight
from ..interop.pytorch import (
    class_of,
    is_dtensor,
    never_compiled,
    tensor_tables,
    tensors_by_key,
    unwrap,
    without_autocast,
)
from ..saving.pretrained import is_stock, reconcile, tied_keys
from ..trials.comparing import errors_of
from . import families
from .families import (
    FAMILIES_FOR,
    Dense,
    Family,
    Layout,
    Mixture,
    ObstacleError,
    Rule,
    Weights,
    dense_weights,
)
from .router_logits import ConvertedMoE

_KEEP = "Save the model as it is, and load it with flowroute.hf.from_pretrained."


@torch.no_grad()
def to_native(model: nn.Module, *, family: str | None = None) -> Any:
    """A stock `transformers` model that computes what `model` does, with copies of its weights.

    Its folder loads without flowroute. It is of the nearest family that can hold the model and that
    servers compute rightly, unless `family` names a `model_type`. The two models' outputs are
    compared. If no family fits, the error names each one's obstacle.

    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> from flowroute import patterns
    >>> sizes = {"vocab_size": 9, "hidden_size": 64, "intermediate_size": 8}
    >>> model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1))
    >>> patterns.upcycle(model, 4), type(to_native(model)).__name__
    (1, 'MixtralForCausalLM')
    """
    source = _checked(unwrap(model))
    if any(isinstance(x, QuantizedWeight) for x in source.parameters()):
        raise FlowError(
            f"The model is quantized. Call to_native on the float one. Or else: {_KEEP}"
        )
    reconcile(source)
    candidates = _candidates(source, family)
    if not candidates:
        native = _in_its_own_family(source)
        _require_same_output(source, native, {})
        return native
    try:
        blocks = dict(_blocks_of(source))
        layout = _layout_of(source.config, list(blocks.values()))
    except ObstacleError as error:
        raise FlowError(f"No stock family can hold this model: {error}. {_KEEP}") from None
    plans = _plans(candidates, source, blocks, layout)
    chosen, native, weights = next(plans)
    _fill(native, weights, source)
    factors = _factors_for(native, layout.rule.scale)
    _require_same_output(source, native, factors)
    for weight, factor in factors.items():  # only now, since 16 bits round the product
        weight.mul_(factor)
    if family is None and not chosen.suits_servers(layout):
        warnings.warn(_unsuited(chosen, (x for x, *_ in plans), layout), stacklevel=3)
    return native


def _unsuited(chosen: Family, others: Iterable[Family], layout: Layout) -> str:
    """No family suits both servers."""
    if not chosen.suits_vllm(layout):
        return (
            f"vLLM would fail on this {chosen.prefix} or compute something else, since it has no "
            "attention biases and no head_dim for that family. transformers computes it rightly."
        )
    remedy = "No family suits llama.cpp."
    if other := next((x for x in others if x.suits_llama_cpp(layout)), None):
        remedy = f"For llama.cpp, pass family={other.name!r}, and don't give that folder to vLLM."
    return (
        f"llama.cpp would compute something else than this {chosen.prefix}, whose norm_topk_prob "
        f"it ignores. transformers and vLLM read that entry. {remedy}"
    )


def _plans(
    candidates: list[Family], source: Any, blocks: dict[str, Dense | Mixture], layout: Layout
) -> Iterator[tuple[Family, Any, Weights]]:
    """At least one, and first those that suit the servers. Each costs a copy of some weights."""
    obstacles = {}
    for family in sorted(candidates, key=lambda x: not x.suits_servers(layout)):
        try:
            yield family, *_plan(family, source, blocks, layout)
        except ObstacleError as error:
            obstacles[family] = f"Not {family.prefix}, because {error}."
    if len(obstacles) == len(candidates):
        said = " ".join(obstacles[family] for family in candidates)
        raise FlowError(f"No stock family can hold this model. {said} {_KEEP}")


def _candidates(source: Any, name: str | None) -> list[Family]:
    """None for a model that can only go back to its own family."""
    own = source.config.model_type
    known = FAMILIES_FOR.get(own, ())
    if name is not None and name not in (names := [x.name for x in known] or [own]):
        raise FlowError(
            f"`family` is {name!r}, which lacks the attention and norms of {own}. Pass one of "
            f"{', '.join(map(repr, names))}."
        )
    return [x for x in known if name in (None, x.name)]


def _require_same_output(source: Any, native: Any, factors: dict[Tensor, float]) -> None:
    if (gap := output_error(source, native, factors)) is not None:
        raise FlowError(
            f"A {type(native).__name__} with these weights gives other outputs than the model, by "
            f"{gap:.2%}. Remove any hook or changed layer that its configuration does not tell of. "
            f"Or else: {_KEEP}"
        )


def _in_its_own_family(source: Any) -> Any:
    """The way back for any converted model whose layers still do what its configuration says."""
    modules = dict(modules_by_path(source))
    layers = {path: x for path, x in modules.items() if isinstance(x, ConvertedMoE)}
    if not layers:
        raise FlowError(
            f"No stock family of mixtures has the attention and norms of {source.config.model_type}"
            f". to_native takes converted models, and {', '.join(FAMILIES_FOR)}. {_KEEP}"
        )
    with torch.device("meta"):
        native = _stock_class(source)._from_config(copy.deepcopy(source.config), dtype=source.dtype)
    weights, routers = _outside(source, layers), []
    try:
        for path, layer in layers.items():
            own = families.weights_in_place_of(native.get_submodule(path), layer)
            weights |= {f"{path}.{key}": x for key, x in own.items()}
            routers.append(layer.router.weight)
        _require_places(native, weights, routers, source.dtype)
    except ObstacleError as error:
        raise FlowError(
            f"A {type(native).__name__} can't hold this model: at {path!r}, {error}. {_KEEP}"
        ) from None
    _fill(native, weights, source)
    return native


def _checked(model: Any) -> Any:
    if not isinstance(model, PreTrainedModel):
        raise FlowError(
            f"The model is {kind_of(model)}. Pass a model of transformers. For a peft model, pass "
            "model.merge_and_unload()."
        )
    if any(x.is_meta or is_dtensor(x) for x in model.parameters()):
        raise FlowError(
            "Some weights are offloaded, sharded or on the meta device. Save the model, load it "
            "whole with flowroute.hf.from_pretrained, and pass that."
        )
    return model


def _blocks_of(model: Any) -> Iterator[tuple[str, Dense | Mixture]]:
    """Each decoder layer's MLP or mixture, by its path."""
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    for number, layer in enumerate(model.base_model.layers):
        name = "block_sparse_moe" if hasattr(layer, "block_sparse_moe") else "mlp"
        path = f"{prefix}layers.{number}.{name}"
        if not hasattr(layer, name):
            raise ObstacleError(f"layer {number} is a {class_of(layer).__name__}")
        try:
            yield path, families.read_feed_forward(getattr(layer, name), model.config.hidden_act)
        except ObstacleError as error:
            raise ObstacleError(f"at {path!r}, {error}") from None


def _layout_of(config: Any, blocks: list[Dense | Mixture]) -> Layout:
    mixtures = {n: block for n, block in enumerate(blocks) if isinstance(block, Mixture)}
    if not mixtures:
        raise FlowError(
            "The model has no mixture, so it is a stock model already. Use it as it is."
        )
    (first, rule), *others = ((n, mixture.rule) for n, mixture in mixtures.items())
    for number, other in others:
        for name, a, b in zip(Rule._fields, rule, other, strict=True):
            if a != b:
                raise ObstacleError(
                    f"{name} is {a} in layer {first} and {b} in layer {number}, but a "
                    "configuration has one for all layers"
                )
    return Layout(
        rule,
        dense_layers=[n for n in range(len(blocks)) if n not in mixtures],
        windows=_windows_of(config),
        has_bias=any(x.bias is not None and bool(x.bias.any()) for x in mixtures.values()),
        has_shared_gate=any(x.shared_gate is not None for x in mixtures.values()),
        source=config,
    )


def _windows_of(config: Any) -> list[int | None]:
    """A configuration may have entries that its family does not read."""
    own = _fields_of(type(config))
    window = (config.sliding_window or None) if "sliding_window" in own else None
    if "layer_types" in own:
        return [window if kind == "sliding_attention" else None for kind in config.layer_types]
    return [window] * int(config.num_hidden_layers)


def _fields_of(cls: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(cls)}


def _stock_class(model: Any) -> Any:
    return next(cls for cls in type(model).__mro__ if is_stock(cls))


def _plan(
    family: Family, source: Any, blocks: dict[str, Dense | Mixture], layout: Layout
) -> tuple[Any, Weights]:
    """A model on the meta device, and the tensors that fit it."""
    stock = _stock_class(source).__name__
    head = stock[stock.index("For") :] if "For" in stock else "Text" * ("Text" in stock) + "Model"
    if (cls := getattr(transformers, family.prefix + head, None)) is None:
        raise ObstacleError(f"it has no class {family.prefix}{head}")
    config = _config(cls.config_class, family.options(layout), layout, list(blocks.values()))
    if source.dtype == torch.float64:  # which their grouped_mm does not take
        config._experts_implementation = "eager"
    with torch.device("meta"):
        native = cls._from_config(config, dtype=source.dtype)

    weights = _outside(source, blocks)
    for path, block in blocks.items():
        own = family.weights(block) if isinstance(block, Mixture) else dense_weights(block)
        weights |= {f"{path.rpartition('.')[0]}.{family.block}{k}": x for k, x in own.items()}
    for key, place in native.named_parameters():
        if (
            key.endswith("_proj.bias")
            and (like := weights.get(key.removesuffix("bias") + "weight")) is not None
        ):
            weights.setdefault(key, like.new_zeros(place.shape))
    routers = [x.router for x in blocks.values() if isinstance(x, Mixture)]
    _require_places(native, weights, routers, source.dtype)
    return native, weights


def _outside(source: Any, paths: Iterable[str]) -> Weights:
    inside = tuple(f"{path}." for path in paths)
    own = tensors_by_key(source)
    tensors = {key.replace("._orig_mod.", "."): x for key, x in own.items()}  # if compiled
    return {key: x for key, x in tensors.items() if not key.startswith(inside)}


def _config(cls: Any, options: dict[str, Any], layout: Layout, blocks: list[Any]) -> Any:
    source, k = layout.source, layout.rule.k
    # Another family's attention reads `head_dim`, whether or not its configuration declares it.
    shared = (_fields_of(cls) & _fields_of(type(source))) | {"head_dim"}
    names = vars(source) if cls is type(source) else shared
    stored = source.to_dict()
    kept = {name: stored[name] for name in names if stored.get(name, ...) is not ...}
    for name in ("architectures", "flowroute", "transformers_version", "_name_or_path"):
        kept.pop(name, None)
    if kept.get("head_dim", ...) is None:  # which only the families that declare it can read
        del kept["head_dim"]
    options = options | {"num_experts_per_tok": k}
    if "router_aux_loss_coef" in _fields_of(cls):
        total = sum(block.balance_coef for block in blocks if isinstance(block, Mixture))
        options["router_aux_loss_coef"] = float(f"{total / k:.12g}")
    for alias, name in cls.attribute_map.items():  # the option may be stored under either name
        if alias in options or name in options:
            kept = {key: value for key, value in kept.items() if key not in (alias, name)}
    options["attn_implementation"] = source._attn_implementation
    if source.hidden_size % 8 or layout.rule.hidden % 8:  # their grouped_mm takes no other widths
        options["experts_implementation"] = "eager"
    return cls(**copy.deepcopy(kept) | options)


def _factors_for(native: Any, scale: float) -> dict[Tensor, float]:
    """A family that has no factor for its routing weights gets that in its experts."""
    if scale == 1 or "routed_scaling_factor" in _fields_of(type(native.config)):
        return {}
    return {x: scale for key, x in native.named_parameters() if key.endswith(".experts.down_proj")}


def _require_places(native: Any, weights: Weights, routers: list[Any], usual: torch.dtype) -> None:
    places = tensors_by_key(native)
    if extra := weights.keys() - places.keys():
        raise ObstacleError(f"it has no place for {min(extra)!r}")
    for key, place in places.items():
        if key not in weights or weights[key].shape != place.shape:
            raise ObstacleError(f"it needs a tensor {key!r} of shape {tuple(place.shape)}")
    if len({id(weights[key]) for key in tied_keys(native)}) > 1:
        raise ObstacleError("the configuration ties the embeddings, which in the model are apart")
    for key, x in weights.items():
        dtype = places[key].dtype  # float32 where the family keeps its routers so
        if x.dtype not in (usual, dtype) and any(x is router for router in routers):
            raise ObstacleError(
                f"its {key!r} is {dtype}, and that router is {x.dtype}. Give the model one type, "
                "as with model.to(dtype)"
            )


def _fill(native: Any, weights: Weights, source: Any) -> None:
    """With copies of the weights, and those tied that were."""
    tied, copies = tied_keys(native), dict[object, Tensor]()
    for key, place in tensors_by_key(native).items():
        identity = "tied" if key in tied else key
        if identity not in copies:
            own = weights[key].detach().clone(memory_format=torch.contiguous_format)
            copies[identity] = (
                nn.Parameter(own, place.requires_grad) if isinstance(place, nn.Parameter) else own
            )
        holder, _, name = key.rpartition(".")
        setattr(native.get_submodule(holder), name, copies[identity])
    native.config.dtype = native.dtype
    if source.can_generate() and native.can_generate():
        native.generation_config = copy.deepcopy(source.generation_config)
    native.train(source.training)


def output_error(source: Any, native: Any, factors: dict[Tensor, float]) -> float | None:
    """How far the outputs are apart, or None if they agree. `factors` scale weights of `native`."""
    is_tf32 = native.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    generator, error = torch.Generator().manual_seed(0), torch.inf
    for _ in range(3):  # where two scores all but tie, rounding may pick another expert
        ids = torch.randint(
            source.config.get_text_config().vocab_size, (1, 32), generator=generator, device="cpu"
        )
        expected, actual = _output_of(source, ids, {}), _output_of(native, ids, factors)
        errors = errors_of(actual, expected).mean(-1)
        error = min(error, float(errors.median() if is_tf32 else errors.max()))
        if error <= (1e-2 if is_tf32 else 1e-3):
            return None
    return error


def _output_of(model: Any, ids: Tensor, factors: dict[Tensor, float]) -> Tensor:
    layers = [x for x in model.modules() if isinstance(x, GradientCheckpointingLayer)]
    inside = {module for layer in layers for module in layer.modules()}
    units = {layer: list(layer.modules()) for layer in layers}
    units |= {x: [x] for x in model.modules() if x not in inside and tensor_tables(x)[0]}
    with contextlib.ExitStack() as stack:
        for unit, modules in units.items():
            stack.enter_context(_widened_in_calls(unit, modules, factors))
        if "flash" in (attention := model.config._attn_implementation or ""):  # it has no float32
            stack.callback(setattr, model.config, "_attn_implementation", attention)
            model.config._attn_implementation = "eager"
        with evaluating(model), without_autocast(model.device.type):
            options = {"use_cache": False, "output_router_logits": False}
            return model(ids.to(model.device), **options)[0].float()  # type: ignore[no-any-return]


@contextlib.contextmanager
def _widened_in_calls(
    unit: nn.Module, modules: list[nn.Module], factors: dict[Tensor, float]
) -> Iterator[None]:
    """While `unit` runs, its `modules` have wide copies of their parameters."""

    def widen(*_: Any) -> None:
        for table, _buffers in map(tensor_tables, modules):
            for name, x in table.items():
                if x is not None and x.is_floating_point():
                    undo.callback(table.__setitem__, name, x)
                    wide = x.to(torch.promote_types(x.dtype, torch.float32))
                    table[name] = wide * factors[x] if x in factors else wide

    with (
        contextlib.ExitStack() as undo,
        unit.register_forward_pre_hook(never_compiled(widen), prepend=True),
        unit.register_forward_hook(never_compiled(lambda *_: undo.close())),
    ):
        yield
