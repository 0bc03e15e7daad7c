"""Reading a decoder layer's MLP or mixture, in the terms that the stock families share."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from ..errors import FlowError
from ..experts import activations
from ..experts.grouped import GroupedMLP
from ..experts.moe import MoE
from ..experts.reading import read_mlp
from ..flow.flow import Flow
from ..interop.pytorch import children_of, class_of, unwrap
from ..routers import GumbelRouter, SinkhornRouter, TopKRouter
from ..routing.switch import Switch
from ..saving.pretrained import is_stock_mixture
from .blocks import _GatedExpert, from_block
from .router_logits import ConvertedMoE


class ObstacleError(FlowError):
    """Its text continues "..., because"."""


class Dense(NamedTuple):
    gate_proj: Tensor
    up_proj: Tensor
    down_proj: Tensor


class Rule(NamedTuple):
    """What a family's configuration says once for all layers."""

    n_experts: int
    hidden: int
    k: int
    score: str = "softmax"
    normalize: bool = True
    scale: float = 1.0
    groups: tuple[int, int, int] | None = None  # n_groups, k_groups, group_best
    shared_hidden: int = 0


@dataclass(frozen=True)
class Mixture:
    rule: Rule
    router: Tensor
    bias: Tensor | None
    gate_up_proj: Tensor
    down_proj: Tensor
    shared: Dense | None
    shared_gate: Tensor | None
    balance_coef: float


def read(module: nn.Module, hidden_act: str) -> Dense | Mixture:
    module = unwrap(module)
    if isinstance(module, Flow):  # as `upcycle` leaves one
        nodes = list(children_of(module).values())
        if len(nodes) != 1 or not isinstance(unwrap(nodes[0]), Switch):
            raise ObstacleError("it is a flow with other nodes than one mixture")
        return read(nodes[0], hidden_act)
    if is_stock_mixture(module):
        module = from_block(module)
    return (
        _mixture(module, hidden_act) if isinstance(module, Switch) else _dense(module, hidden_act)
    )


def _dense(module: Any, hidden_act: str) -> Dense:
    mlp = read_mlp(module)
    if mlp is None or len(mlp.ups) != 2:
        raise ObstacleError(
            f"its {class_of(module).__name__} is not a gated MLP of three plain linear layers"
        )
    if any(x.bias is not None for x in (*mlp.ups, mlp.down)):
        raise ObstacleError("its MLP has biases")
    _require_activation(mlp.activation, hidden_act)
    return Dense(*(x.weight for x in (*mlp.ups, mlp.down)))


def _mixture(layer: Any, hidden_act: str) -> Mixture:
    if class_of(layer) not in (Switch, MoE, ConvertedMoE):
        raise ObstacleError(f"it is a {class_of(layer).__name__}, and not a plain mixture")
    experts, router = unwrap(layer.branches), unwrap(layer.router)
    if isinstance(experts, (nn.ModuleList, nn.ModuleDict)):
        mlps = [_dense(x, hidden_act) for x in children_of(experts).values()]
        if len({mlp.up_proj.shape for mlp in mlps}) > 1:
            raise ObstacleError("its experts differ in width")
        gate_up = torch.stack([torch.cat(mlp[:2]) for mlp in mlps])
        down = torch.stack([mlp.down_proj for mlp in mlps])
    else:
        gate_up, down = _stacks(experts, hidden_act)

    shared: Any = getattr(layer, "shared", None)
    shared_gate = None
    if shared is not None and class_of(shared) is _GatedExpert:
        shared, shared_gate = shared.expert, shared.gate.weight
    mlp = None if shared is None else _dense(shared, hidden_act)
    shared_hidden = 0 if mlp is None else len(mlp.up_proj)
    rule = Rule(len(down), down.shape[2], **_choice_of(router), shared_hidden=shared_hidden)
    if router.weight.dtype != down.dtype:
        raise ObstacleError(
            f"its router is {router.weight.dtype} and its experts are {down.dtype}, but a stock "
            "model has one type for both, as after model.to(dtype)"
        )
    bias = getattr(router, "balance_bias", None)
    return Mixture(rule, router.weight, bias, gate_up, down, mlp, shared_gate, router.balance_coef)


def _stacks(experts: Any, hidden_act: str) -> tuple[Any, Any]:
    if class_of(experts) is not GroupedMLP:
        raise ObstacleError(f"its experts are a {class_of(experts).__name__}")
    if not experts.gated or experts.down_proj_bias is not None:
        raise ObstacleError(f"its experts have {'biases' if experts.gated else 'no gate'}")
    if experts.zero_experts:
        raise ObstacleError("it has zero experts")
    if experts.out_dim != experts.dim:
        raise ObstacleError("its experts change the width")
    _require_activation(experts.activation, hidden_act)
    return experts.gate_up_proj, experts.down_proj


def _require_activation(activation: Any, hidden_act: str) -> None:
    function = activations.build(activations.checked(activation), False).function
    x = torch.linspace(-12, 12, 97, dtype=torch.float32, device="cpu")[None]
    has_weights = isinstance(activation, nn.Module) and any(True for _ in activation.parameters())
    if has_weights or not torch.allclose(function(x.clone()), ACT2FN[hidden_act](x), atol=1e-5):
        raise ObstacleError(f"its activation is not the configuration's {hidden_act!r}")


def _choice_of(router: Any) -> dict[str, Any]:
    """How it chooses in evaluation. Noise, jitter and a capacity act in training alone."""
    cls = class_of(router) if isinstance(router, nn.Module) else type(router)
    if cls is GumbelRouter:
        return {"k": 1}
    if cls is SinkhornRouter:
        return {"k": router.k, "normalize": router.k > 1}
    if cls is not TopKRouter:
        raise ObstacleError(f"its router is a {cls.__name__}, and the families all take a top k")
    is_grouped = router.k_groups < router.n_groups
    return {
        "k": router.k,
        "score": router.score,
        "normalize": bool(router.k > 1 if router.normalize is None else router.normalize),
        "scale": router.scale,
        "groups": (router.n_groups, router.k_groups, router.group_best) if is_grouped else None,
    }
