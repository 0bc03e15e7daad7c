"""Ready rewrites that make a flow smaller."""

from typing import Any

import einops
import torch
from torch import Tensor, nn

from .._callables import accepts
from .._modules import is_plain
from ..flow.builder import FlowBuilder
from ..flow.flow import Flow
from ..interop.pytorch import has_hooks, shallow_copy
from ..routers import FixedRouter
from ..routing.branches import keys_of
from ..routing.keywords import takes
from ..routing.switch import Switch
from .language import any_of, op, seq
from .matches import Match
from .owners import REACHED
from .rewriting import Rewrite, rewrite
from .sites import Skipped, is_shared

_FOLDS_INTO = {
    nn.BatchNorm1d: (nn.Linear, nn.Conv1d, nn.ConvTranspose1d),
    nn.BatchNorm2d: (nn.Conv2d, nn.ConvTranspose2d),
    nn.BatchNorm3d: (nn.Conv3d, nn.ConvTranspose3d),
}
_LAYER_THEN_NORM = any_of(
    *(
        seq(op(layers, name="layer"), op(norm, nn.SyncBatchNorm, name="norm"))
        for norm, layers in _FOLDS_INTO.items()
    )
)


def fold_batch_norm(flow: nn.Module, *, example: Any = None, trace: bool = False) -> int:
    """Fold each BatchNorm into the convolution or linear layer before it, and return how many.

    The result is for inference: it has no BatchNorm to follow the batch in training. If a fold
    might change a result in evaluation, it is left out, and a warning says why.

    >>> fold_batch_norm(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)).eval())
    1
    """
    left = Skipped()

    def fold(match: Match) -> nn.Module | None:
        if obstacle := _obstacle(match):
            left.add(match.nodes[-1], obstacle)
            return None
        return _folded(match["layer"], match["norm"])

    with Rewrite(flow, example, trace=trace, training=False) as change:
        change.replace_matches(_LAYER_THEN_NORM, fold)
    for match in change.model.reached:
        left.add(match.nodes[-1], REACHED)
    if not change.count and not left and not isinstance(flow, (Flow, nn.Sequential)):
        for path, module in flow.named_modules():
            if isinstance(module, tuple(_FOLDS_INTO)):
                left.add(
                    path, "no graph shows a layer before it. Try from_module(model, example=x)"
                )
    left.warn("BatchNorm", "folded")
    return change.count


def _obstacle(match: Match) -> str | None:
    layer, norm = match["layer"], match["norm"]
    layers = [cls for classes in _FOLDS_INTO.values() for cls in classes]
    if not is_plain(layer, *layers) or not is_plain(norm, *_FOLDS_INTO, nn.SyncBatchNorm):
        return "it or its layer has hooks, a wrapper, or a class of its own"
    if norm.running_mean is None or norm.running_var is None:
        return "it keeps no running statistics"
    if norm.training:
        return "it is training. Call .eval() first"
    if is_shared(match._site.model, layer):
        return "its layer's weights are used elsewhere"
    if len(match.inputs) != 1:
        return "its layer is called with other arguments than its input"
    # BatchNorm1d scales dimension 1, which is the layer's output only at the usual rank.
    if layer.weight.ndim <= 3 or isinstance(norm, nn.SyncBatchNorm):
        (spec,), _ = match.shapes
        rank = len(spec.shape) if hasattr(spec, "shape") else None
        if isinstance(layer, nn.Linear) and rank != 2:
            return "its linear layer's input is not known to be 2-D. Declare it, or pass `example=`"
        if rank is None:
            return "its layer's input is not known to be a batch. Declare it, or pass `example=`"
        if rank != layer.weight.ndim:
            return "its layer's input has no batch dimension"
    width = layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels
    return None if norm.num_features == width else "it has another width than its layer"


@torch.no_grad()
def _folded(layer: Any, norm: Any) -> nn.Module:
    wide = torch.promote_types(layer.weight.dtype, torch.float32)

    def widened(tensor: Tensor | None, default: float) -> Any:
        return default if tensor is None else tensor.to(layer.weight.device, wide)

    scale = widened(norm.weight, 1) * (widened(norm.running_var, 1) + norm.eps).rsqrt()
    bias = (widened(layer.bias, 0) - widened(norm.running_mean, 0)) * scale + widened(norm.bias, 0)
    weight = layer.weight.to(wide)
    if getattr(layer, "transposed", False):  # the weight is [in, out / groups, *kernel]
        sizes = {"groups": layer.groups, "i": layer.in_channels // layer.groups}
        spread = einops.repeat(scale, "(groups o) -> (groups i) o", **sizes)
        weight = einops.einsum(weight, spread, "i o ..., i o -> i o ...")
    else:
        weight = einops.einsum(weight, scale, "o ..., o -> o ...")
    folded = shallow_copy(layer)
    for name, value in (("weight", weight), ("bias", bias)):
        setattr(
            folded, name, nn.Parameter(value.to(layer.weight.dtype), layer.weight.requires_grad)
        )
    return folded  # type: ignore[no-any-return]


def remove_identities(flow: nn.Module, *, example: Any = None) -> int:
    """Remove each `nn.Identity` that is a node of a flow, and return how many.

    >>> remove_identities(FlowBuilder(nn.Identity()).through(nn.ReLU()).build())
    1
    """
    wire = FlowBuilder().input("x").build()

    def remove(match: Match) -> nn.Module | None:
        return None if match._site.has_slots or list(match.inputs) != [0] else wire

    identity = op(nn.Identity, where=lambda module: is_plain(module, nn.Identity))
    return rewrite(flow, identity, remove, example=example)


def remove_fixed_switches(flow: nn.Module, *, example: Any = None) -> int:
    """Put its one branch in the place of each switch with a `FixedRouter`, and return how many.

    >>> remove_fixed_switches(nn.Sequential(Switch(FixedRouter(1), [nn.ReLU(), nn.Tanh()])))
    1
    """
    total = 0
    while True:  # a chosen branch may hold more
        with Rewrite(flow, example) as change:
            change.replace_matches(op(Switch, where=_is_fixed), _chosen_branch)
        if not change.count:
            return total
        total += change.count


def _is_fixed(switch: Switch) -> bool:
    """And is exactly its branch: with other row_dims, the branch sees the stream reshaped."""
    is_listed = isinstance(switch.branches, (nn.ModuleList, nn.ModuleDict))
    is_exact = type(switch) is Switch and switch.combine and switch.row_dims == 1
    is_fixed = isinstance(switch.router, nn.Module) and is_plain(switch.router, FixedRouter)
    return is_listed and is_exact and is_fixed and not has_hooks(switch)


def _chosen_branch(match: Match) -> nn.Module | None:
    switch: Any = match.modules[0]
    keys, index = keys_of(switch.branches), switch.router.index
    if index not in keys and index not in range(len(keys)):
        return None
    branch: nn.Module = switch.branches[index if index in keys else keys[index]]
    keywords = [slot for slot in match.inputs if isinstance(slot, str)]
    if match._site.form == "lone" and (switch.per_row or switch.whole):
        return None  # we can't see which of them it is called with
    taken = [keyword for keyword in keywords if accepts(branch, keyword)]
    if any(takes(branch, keyword) for keyword in keywords if keyword not in taken):
        return None  # only a switch hands keywords to the layers of a Sequential
    if taken == keywords:
        return branch
    if not all(keyword.isidentifier() for keyword in keywords):
        return None
    builder = FlowBuilder().input("stream")
    for keyword in keywords:
        builder.input(keyword)
    builder.through(branch)
    return (builder.using(*taken) if taken else builder).build(check=False)
