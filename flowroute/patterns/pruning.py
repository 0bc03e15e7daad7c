"""`prune_experts`. `contributions.py` judges the experts, and this file takes the others out."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._modules import modules_by_path, retiring
from ..errors import FlowError, kind_of, locate, require_size
from ..interop.pytorch import children_of, is_dtensor, is_fsdp_managed, parameters_in
from ..interop.wrappers import inactive_copies
from ..routers import TopKRouter
from ..routers.scoring import LearnedRouter
from ..routing.branches import is_listed, resizable_stack
from ..routing.choice import Key
from ..routing.routed import branch_keys_of, called_parts_of
from ..routing.router_traits import PASS_A_ROUTER, BranchChange
from ..routing.switch import Switch
from ..saving.pretrained import is_stock_mixture
from ..trials.interrupts import deferring_interrupts
from .contributions import contributions

_LEAVE_OUT = "leave this mixture out with `where=`"


def prune_experts(
    model: nn.Module,
    batches: Iterable[Any],
    keep: int,
    *,
    where: Callable[[str], bool] | None = None,
) -> dict[str, list[Key]]:
    """Shrink each mixture, in place, to the `keep` experts that add most to its output.

    An expert is judged by the squared length of its weighted output, summed over the rows of
    `batches`. The result has the old numbers or names of the experts that stay, by the path of each
    mixture that lost some. If one mixture is refused, none changes. The pruned layers get new
    parameters, so an optimizer from before refuses its next step.

    Args:
        batches: Each is an input, a tuple of inputs or a dict of keywords. They are read once. An
            `attention_mask` among them keeps padding out of the sums.
        keep: How many experts each mixture keeps. A router's groups each keep an equal number.
        where: Gets the path of a mixture, and says whether to prune it.

    >>> from flowroute import MoE
    >>> layer = MoE(8, 16, n_experts=4, k=2)
    >>> layer.branches.down_proj.data[1] *= 0.01
    >>> prune_experts(layer, [torch.randn(64, 8)], keep=3)
    {'': [0, 2, 3]}
    """
    keep = require_size(keep, "keep", at_least=2)
    if isinstance(batches, (Tensor, Mapping, str)) or not isinstance(batches, Iterable):
        raise FlowError(f"`batches` is {kind_of(batches)}. Pass a list of batches: [batch].")
    if where is not None and not callable(where):
        raise FlowError(f"`where` is {kind_of(where)}. Pass a function from a path to a bool.")
    mixtures = _mixtures_to_prune(model, keep, where or (lambda path: True))
    if not mixtures:
        return {}
    _require_prunable(model, mixtures, keep)
    scores = contributions(model, mixtures, batches)

    with deferring_interrupts(), torch.inference_mode(False), retiring(model):
        plan: dict[str, tuple[BranchChange, nn.Module]] = {}
        gone: set[int] = set()  # a mixture inside an expert that goes needs no rows
        for path, layer in mixtures.items():
            if id(layer) not in gone:
                with _blaming(path):
                    change = _weakest(layer, scores[path], keep)
                    plan[path] = change, layer.router.for_branches(change)
                parts = list(called_parts_of(layer).values())
                gone |= {id(x) for n in change.removed if parts for x in parts[n].modules()}
        # Nothing is refused from here on. One stack at a time, or the model would be held twice.
        for path, (change, router) in plan.items():
            _keep_experts(mixtures[path], change)
            _become(mixtures[path].router, router)
    return {path: [change.keys[n] for n in change.kept()] for path, (change, _) in plan.items()}


def _mixtures_to_prune(
    model: nn.Module, keep: int, where: Callable[[str], bool]
) -> dict[str, Switch]:
    """Those with more than `keep` experts, outer ones first."""
    mixtures = {}
    for path, module in modules_by_path(model):
        if is_stock_mixture(module) and where(path):
            raise FlowError(
                f"The {type(module).__name__} at {path!r} is a mixture of transformers' own. Call "
                "flowroute.hf.convert(model) first."
            )
        if isinstance(module, Switch) and _is_mixture(module) and where(path):
            mixtures[path] = module
    if not mixtures:
        raise FlowError(
            "No mixture was found: a MoE, or a Switch with a learned router. Check `where`, or "
            "make mixtures with upcycle(model, ...) or flowroute.hf.convert(model)."
        )
    sizes = {path: len(branch_keys_of(layer)) for path, layer in mixtures.items()}
    if keep > (most := max(sizes.values())):
        raise FlowError(f"keep is {keep}, but no mixture has more than {most} experts. Lower it.")
    return {path: layer for path, layer in mixtures.items() if sizes[path] > keep}


def _is_mixture(switch: Switch) -> bool:
    parts = switch.router.modules() if isinstance(switch.router, nn.Module) else ()
    return not is_listed(switch) or any(isinstance(part, LearnedRouter) for part in parts)


def _require_prunable(model: nn.Module, mixtures: dict[str, Switch], keep: int) -> None:
    """All that can be known before a batch is read."""
    modules = list(model.modules())
    if any(isinstance(x, nn.parallel.DistributedDataParallel) for x in modules):
        raise FlowError(
            "The model is wrapped in DistributedDataParallel, which would keep the old weights. "
            "Prune the model inside it, on the same batches on every rank, and wrap it again."
        )
    children = [child for module in modules for child in children_of(module).values()]
    uses = Counter(map(id, [*children, *parameters_in(modules)]))
    copied = set(inactive_copies(model).values())
    for path, layer in mixtures.items():
        with _blaming(path):
            if layer in copied:
                raise FlowError(
                    "It is in peft's `modules_to_save`, and the base model's copy would keep all "
                    f"its experts. Call merge_and_unload() first, or {_LEAVE_OUT}."
                )
            _require_own_weights(layer, uses)
            _require_room(layer.router, keep)
            trial = _weakest(layer, torch.ones(len(branch_keys_of(layer)), device="cpu"), keep)
            layer.router.for_branches(trial)


def _require_own_weights(layer: Switch, uses: Counter[int]) -> None:
    if is_fsdp_managed(layer) or any(map(is_dtensor, layer.parameters())):
        raise FlowError("Its weights are sharded. Prune the model before you shard it.")
    if any(x.is_meta for x in layer.parameters()):
        raise FlowError(
            "Its weights are on the meta device, or offloaded. Load them into memory first."
        )
    if not isinstance(layer.router, LearnedRouter):
        raise FlowError(
            f"Its router is {kind_of(layer.router)}, and only a learned router from "
            f"flowroute.routers can lose experts. Merge any adapter around it, or {_LEAVE_OUT}."
        )
    if not layer.combine:
        raise FlowError(
            "It has combine=False, so other code knows its experts by number. Let it combine "
            f"them, or {_LEAVE_OUT}."
        )
    if getattr(layer.branches, "zero_experts", 0):
        raise FlowError(
            "It has zero experts, whose output says nothing of their worth. Remove experts with "
            f"an edit's remove_branch, or {_LEAVE_OUT}."
        )
    stacks = [] if is_listed(layer) else resizable_stack(layer).parameters(recurse=False)
    resized = [layer.router, layer.branches, *layer.router.parameters(), *stacks]
    if any(uses[id(x)] > 1 for x in resized):
        raise FlowError(
            "Its router or its experts are used elsewhere in the model too, where other experts "
            f"may matter. Give it copies of its own, or {_LEAVE_OUT}."
        )


def _require_room(router: LearnedRouter, keep: int) -> None:
    least = getattr(router, "k", 1)
    if keep < least:
        raise FlowError(f"keep is {keep}, but each row goes to {least} experts. Raise `keep`.")
    if isinstance(router, TopKRouter) and router.n_groups > 1:
        least = router.n_groups * max(-(-router.k // router.k_groups), router.group_best)
        if keep % router.n_groups or keep < least:
            raise FlowError(
                f"keep is {keep}, but its router chooses among {router.n_groups} equal groups of "
                f"experts. Keep a multiple of {router.n_groups}, and {least} or more."
            )


def _weakest(layer: Switch, scores: Tensor, keep: int) -> BranchChange:
    """The removal of all but the best experts of each group. Of two equals, the first stays."""
    if not scores.isfinite().all():
        raise FlowError("Its experts gave NaN or infinity. Check the batches and the weights.")
    if not scores.any():
        raise FlowError(
            "It got no rows, or its experts gave only zeros, so they can't be judged. Pass batches "
            f"that reach it, or {_LEAVE_OUT}."
        )
    n_groups = layer.router.n_groups if isinstance(layer.router, TopKRouter) else 1
    order = scores.view(n_groups, -1).argsort(dim=1, descending=True, stable=True)
    starts = torch.arange(0, len(scores), order.shape[1], device="cpu")
    removed = (order + starts[:, None])[:, keep // n_groups :].flatten().tolist()
    return BranchChange(list(branch_keys_of(layer)), tuple(sorted(removed)))


def _keep_experts(layer: Switch, change: BranchChange) -> None:
    if not is_listed(layer):
        _become(layer.branches, layer.branches.only(change.kept()))
        return
    for number in reversed(change.removed):  # a list numbers the others anew
        del layer.branches[change.keys[number]]


def _become(module: nn.Module, copy: nn.Module) -> None:
    """Take a changed copy's state. The object stays, since hooks and wrappers may be tied to it."""
    vars(module).update(vars(copy))
    for name, parameter in list(copy.named_parameters(recurse=False)):
        setattr(module, name, parameter)  # a router watches the weight that it is assigned


@contextlib.contextmanager
def _blaming(path: str) -> Iterator[None]:
    try:
        yield
    except FlowError as error:
        # A router's own refusal offers `router=`, which only an edit takes.
        remedy = f"Merge or remove what was added to it, or {_LEAVE_OUT}."
        error.args = (str(error).replace(PASS_A_ROUTER, remedy),)
        locate(error, f"the mixture at {path!r}" if path else "the mixture")
        raise
