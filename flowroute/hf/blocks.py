"""`convert` and `from_block`: the MoE blocks of `transformers` as our `MoE`.

A block's parts are found by their shapes. Its rule of routing is found by running it, with made-up
weights in float32: real ones may be zeros, on the meta device, or too coarse to tell rules apart.
"""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._modules import modules_by_path
from ..errors import FlowError, first_line, kind_of, locate
from ..experts.moe import MoE
from ..experts.quantized.weight import QuantizedWeight
from ..experts.stock import has_default_gate, named_activation, weights_of
from ..flow.members import member_at
from ..interop.mixtures import COEFFICIENT, StockMixture, is_stock_mixture
from ..interop.pytorch import (
    HOOKS,
    children_of,
    class_of,
    drop_hooks,
    shallow_copy,
    tensor_tables,
    tensors_by_key,
    unwrap,
    without_autocast,
)
from ..interop.wrappers import active_module
from ..routers import TopKRouter
from ..routers.unapplied import set_default
from ..routing.routed import Routed
from ..trials.probing import on_the_cpu
from ..trials.running import OwnGenerator
from .configured import link, share_coefficient, state_of
from .router_logits import ConvertedMoE

_BIAS_RATE = 1e-3  # as in DeepSeek-V3's training
_TRIAL_ROWS = 64


def convert(model: nn.Module) -> int:
    """Replace each MoE block of `model` by `from_block(block)`, in place, and return how many.

    Convert to change a router. `record`, `replay` and `prune_experts` take the model as it is.
    If one block can't be converted, the model stays as it is.

    >>> from transformers import MixtralConfig, MixtralForCausalLM
    >>> sizes = {"vocab_size": 9, "hidden_size": 32, "intermediate_size": 8}
    >>> convert(MixtralForCausalLM(MixtralConfig(**sizes, num_hidden_layers=2)))
    2
    """
    modules = dict(modules_by_path(model))
    layers = {}
    for path, module in modules.items():
        if is_stock_mixture(module):
            try:
                _require_replaceable(module, is_root=not path)
                layers[module] = from_block(module)
            except FlowError as error:
                locate(error, repr(path) if path else "the model")
                raise
    if not layers and not any(isinstance(module, Routed) for module in modules.values()):
        raise FlowError(
            f"This {class_of(model).__name__} has no MoE block. To make mixtures of its dense "
            "MLPs, call flowroute.patterns.upcycle."
        )
    for holder in model.modules():  # with the wrappers, which then hold the new layer
        children = children_of(holder)
        children.update({name: layers[x] for name, x in children.items() if x in layers})
    ConvertedMoE.reconcile_all(model)
    for layer in layers.values():  # only now is the number of layers known
        share_coefficient(layer)
    return len(layers)


def _require_replaceable(block: nn.Module, is_root: bool) -> None:
    if is_root:
        raise FlowError("A block can't be replaced in place. Use from_block(block) instead.")
    if any(isinstance(x, QuantizedWeight) for x in block.parameters()):
        raise FlowError("The block is quantized. Convert the float model, and quantize afterwards.")
    parts = [block, *(x for name, x in block.named_children() if "shared" not in name)]
    hooks = (x for part in parts for name in HOOKS for x in (vars(part).get(name) or {}).values())
    # Those of `transformers` collect the router's logits, as the new layer does too.
    if any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks):
        raise FlowError(
            "The block has hooks, which would no longer run. Convert the model first, and then "
            "register them on the new layer."
        )


def from_block(block: nn.Module) -> MoE:
    """A `MoE` that computes what a `transformers` MoE block does, and shares its parameters.

    It takes any block that a `TopKRouter`, gated experts and a shared expert can express. It runs
    both to compare them, and refuses a block that it can't match.
    """
    parts = parts_of(block)
    moe: MoE = with_options(block, parts, _router_options(StockMixture(block), parts))
    if not moe.router.weight.is_meta and not _outputs_match(moe, block, moe.branches.down_proj):
        raise _refusal(block, "the result computes something else than the block does")
    return moe


class Parts(NamedTuple):
    """What a block holds beside its `experts`, by name."""

    router: str  # the weight
    bias: str | None  # on the scores, when the experts are chosen
    shared: str | None
    shared_gate: str | None


def parts_of(block: Any) -> Parts:
    if not isinstance(block, nn.Module) or not is_stock_mixture(block):
        raise FlowError(
            f"The block is {kind_of(block)}. Pass a MoE block of transformers, which has `experts`."
        )
    mixture = StockMixture(block)
    _require_plain(mixture)
    n_experts, dim, _ = weights_of(mixture.experts).down.shape
    shared = [name for name, _ in block.named_children() if "shared" in name]
    gate = next(
        (x for x in shared if getattr(block.get_submodule(x), "out_features", 0) == 1), None
    )
    expert = next((x for x in shared if x != gate), None)
    tensors = tensors_by_key(block)
    rest = [key for key in tensors if key.partition(".")[0] not in ("experts", expert, gate)]
    router = next((key for key in rest if tensors[key].shape == (n_experts, dim)), None)
    bias = next((key for key in rest if key != router and tensors[key].numel() == n_experts), None)
    extra = [key for key in rest if key not in (router, bias)]
    extra += [key for key, _ in mixture.experts.named_parameters("experts") if "_proj" not in key]
    if router is None or extra:
        raise _refusal(block, f"a MoE has no place for its {(extra or ['router'])[0]!r}")
    return Parts(router, bias, expert, gate)


def _require_plain(mixture: StockMixture) -> None:
    block, experts = mixture.block, mixture.experts
    if why := mixture.obstacle():
        raise _refusal(block, why)
    if any(getattr(getattr(x, "_hf_hook", None), "offload", False) for x in block.modules()):
        raise FlowError(
            f"The weights of this {class_of(block).__name__} are offloaded, and a MoE would not "
            "find them. Convert the model before you offload it."
        )
    if any(
        active_module(part) is not unwrap(part) for part in (*mixture.router.modules(), experts)
    ):
        raise FlowError(
            f"The router or the experts of this {class_of(block).__name__} are inside an adapter. "
            "Convert the model before you add the adapter, or merge the adapter first."
        )
    if len(inspect.signature(class_of(block).forward).parameters) != 2:  # type: ignore[attr-defined]
        raise _refusal(block, "it takes further inputs than the hidden states")
    is_usual = getattr(experts, "has_gate", False) and experts.is_concatenated
    if not is_usual or not has_default_gate(experts):
        raise _refusal(block, "its experts have no gate, or a gate function of their own")
    if experts.has_bias or any(type(x) is not nn.Parameter for x in weights_of(experts)[:2]):
        raise _refusal(block, "its experts have biases, or transposed or quantized weights")


def with_options(block: Any, parts: Parts, options: dict[str, Any]) -> Any:
    """A layer with the block's own tensors and modules, and a router with these options."""
    weights, config = weights_of(block.experts), block.experts.config
    shared: Any = 0 if parts.shared is None else getattr(block, parts.shared)
    if parts.shared_gate is not None:
        shared = _GatedExpert(shared, getattr(block, parts.shared_gate))
    n_experts, dim, hidden = weights.down.shape
    activation = named_activation(block.experts.act_fn)
    moe: Any = ConvertedMoE(
        dim, hidden, n_experts, shared=shared, activation=activation, device="meta", **options
    )
    moe.router.weight = block.get_parameter(parts.router)
    moe.branches.gate_up_proj, moe.branches.down_proj = weights.up, weights.down
    if parts.bias is not None and "bias_rate" in options:
        set_default(moe.router, "bias_rate", options["bias_rate"])  # so a plain loop may train it
        bias = member_at(block, parts.bias)
        moe.router.balance_bias = bias.detach().flatten().to(torch.float32, copy=True)
    if hasattr(type(config), COEFFICIENT):
        moe.experts_in_model_loss = n_experts
    moe.jitter_noise = getattr(block, "jitter_noise", 0.0)
    link(moe, config, _n_sparse_layers(config))
    share_coefficient(moe)
    moe.agreed = tuple(state_of(moe))
    for module in (moe, moe.router, moe.branches):
        module.training = block.training
    return moe


def _n_sparse_layers(config: Any) -> int:
    """A block by itself can only go by the usual entries."""
    step = getattr(config, "decoder_sparse_step", 1)
    dense = getattr(config, "mlp_only_layers", None) or ()
    return sum(n not in dense for n in range(step - 1, config.num_hidden_layers, step))


def _refusal(block: nn.Module, why: str) -> FlowError:
    return FlowError(
        f"`convert` can't match this {class_of(block).__name__}, because {why}. Keep the stock "
        "block: only a change of its router needs a conversion."
    )


def _router_options(mixture: StockMixture, parts: Parts) -> dict[str, Any]:
    """The first options with which a `TopKRouter` weighs the same experts as the block does."""
    n_experts, dim = mixture.block.get_parameter(parts.router).shape
    with on_the_cpu(gradients=False), without_autocast("cpu"), OwnGenerator():
        shapes = (1, _TRIAL_ROWS, dim), (n_experts, dim)
        x, weight = (torch.randn(shape, dtype=torch.float32) for shape in shapes)
        weight, bias = weight * dim**-0.5, 0.1 * torch.rand(n_experts, dtype=torch.float32)
        experts = _Mark(weight)
        try:
            expected = _stand_in(mixture.block, parts, weight, bias, experts)(x.clone())
        except Exception as error:
            raise _refusal(mixture.block, f"a trial run fails: {first_line(error)}") from error
        if not isinstance(expected, Tensor) or expected.shape != x.shape:
            raise _refusal(mixture.block, "it returns something else than the hidden states")
        for options in _candidates(mixture, parts):
            try:
                router = TopKRouter(dim, n_experts, device="meta", **options)
            except FlowError:  # its groups are too small
                continue
            router.weight, router.balance_bias = nn.Parameter(weight), parts.bias and bias  # type: ignore[assignment]
            routing = router(x)
            errors = (experts(x, routing.index, routing.weight) - expected).norm(dim=-1)
            if (errors <= 1e-4 * expected.norm(dim=-1)).all():
                return options
    raise _refusal(mixture.block, "no TopKRouter chooses and weighs the experts as it does")


def _candidates(mixture: StockMixture, parts: Parts) -> Iterator[dict[str, Any]]:
    settings = vars(mixture.router) | vars(mixture.block)
    scales = [x for name, x in settings.items() if "scal" in name and type(x) in (int, float)]
    n_groups, k_groups = mixture.groups()
    groups = [{"n_groups": n_groups, "k_groups": k_groups, "group_best": x} for x in (2, 1)]
    fixed = {"k": mixture.k()} | ({} if parts.bias is None else {"bias_rate": _BIAS_RATE})
    for grouping, score, normalize, scale in itertools.product(
        [*groups * (n_groups > 1), {}], ("softmax", "sigmoid"), (True, False), [*scales, 1.0]
    ):
        yield fixed | grouping | {"score": score, "normalize": normalize, "scale": scale}


class _Mark(nn.Module):
    """In place of the experts, each returns its row of `marks`. With none, the output is zero."""

    def __init__(self, marks: Tensor | None = None) -> None:
        super().__init__()
        self.marks = marks

    def forward(self, x: Tensor, index: Any = None, weights: Any = None) -> Tensor:
        if self.marks is None:
            return torch.zeros_like(x)
        return (self.marks[index] * weights[..., None]).sum(-2).reshape(x.shape)  # type: ignore[no-any-return]


def _stand_in(block: Any, parts: Parts, weight: Tensor, bias: Tensor, experts: _Mark) -> Any:
    """A copy with no hooks and made-up tensors, in training mode, where it may do more."""
    marks = {"experts": experts, parts.shared: _Mark(), parts.shared_gate: _Mark()}
    values = {parts.router: weight, parts.bias: bias}

    def copy_of(module: Any, prefix: str) -> Any:
        if prefix[:-1] in marks or module is None:
            return marks.get(prefix[:-1])
        copy = shallow_copy(module)
        drop_hooks(copy)
        copy.training = True
        vars(copy).pop("forward", None)
        for table in tensor_tables(copy):
            table.update(
                {k: values[prefix + k].view(x.shape) for k, x in table.items() if x is not None}
            )
        children = children_of(copy)
        children.update({name: copy_of(x, f"{prefix}{name}.") for name, x in children.items()})
        return copy

    stand_in = copy_of(block, "")
    stand_in.jitter_noise = 0.0  # which a `ConvertedMoE` has too
    return stand_in


class _GatedExpert(nn.Module):
    def __init__(self, expert: nn.Module, gate: nn.Module) -> None:
        super().__init__()
        self.expert, self.gate = expert, gate

    def forward(self, x: Tensor) -> Any:
        return self.gate(x).sigmoid() * self.expert(x)


@torch.no_grad()
def _outputs_match(moe: MoE, block: nn.Module, like: Tensor) -> bool:
    """A guard against a version of transformers in which a family computes something new."""
    generator = torch.Generator().manual_seed(0)
    probe = torch.randn(1, 16, like.shape[1], generator=generator, device="cpu").to(like)
    # Not through __call__, so that a user's hooks on the block see nothing of this.
    with without_autocast(like.device.type):
        expected, actual = block.forward(probe.clone()), moe(probe)
    if not isinstance(expected, Tensor) or expected.shape != probe.shape:
        return False
    errors = (actual - expected).float().norm(dim=-1)
    wrong = errors > (1e-4 if like.dtype.itemsize > 2 else 0.05) * expected.float().norm(dim=-1)
    # In 16 bits, the block's own scores tie on some rows where ours don't.
    return bool(wrong.float().mean() <= (0 if like.dtype.itemsize > 2 else 0.5))
