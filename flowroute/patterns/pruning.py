"""`prune_experts`: choosing the experts that stay, and taking the others out."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._modules import modules_by_path, retiring
from ..errors import FlowError, kind_of, locate, require_size, suggest
from ..interop.mixtures import StockMixture, stock_mixtures
from ..interop.pytorch import children_of, is_dtensor, is_fsdp_managed, parameters_in
from ..interop.wrappers import HOOK, inactive_copies
from ..routers import TopKRouter
from ..routers.scoring import LearnedRouter
from ..routing.branches import is_listed, resizable_stack
from ..routing.choice import Key
from ..routing.routed import called_parts_of
from ..routing.router_traits import PASS_A_ROUTER, BranchChange
from ..routing.switch import Switch
from ..saving.pretrained import reconcile
from ..trials.interrupts import deferring_interrupts
from .contributions import Mixture, Where, contributions, keys_of, mixtures_in, module_of
from .stock_pruning import Resizing

_LEAVE_OUT = "leave this mixture out with `where=`"


class _Wish(NamedTuple):
    """What one mixture is to keep."""

    size: int
    named: Tensor | None = None  # bool [n_experts], unless the batches decide


def prune_experts(
    model: nn.Module,
    batches: Iterable[Any] | None = None,
    keep: int | Mapping[str, int | Iterable[Key]] | None = None,
    *,
    where: Where = None,
) -> dict[str, list[Key]]:
    """Shrink each mixture, in place, to the `keep` experts that add most to its output.

    An expert is judged by the squared length of its weighted output, summed over the rows of
    `batches`. The result has the old numbers or names of the experts that stay, by the path of each
    mixture that lost some. If one mixture is refused, none changes. The pruned layers get new
    parameters, so an optimizer from before refuses its next step.

    A mixture of `transformers` stays a stock model, whose configuration has the new number.

    Args:
        batches: Each is an input, a tuple of inputs or a dict of keywords. They are read once, if
            any expert has to be judged. An `attention_mask` keeps padding out of the sums.
        keep: How many experts each mixture keeps. A router's groups each keep an equal number. Or a
            dict by path, of such a number or of the experts themselves, as this function returns.
        where: Gets the path of a mixture, and says whether to prune it.

    >>> from flowroute import MoE
    >>> layer = MoE(8, 16, n_experts=4, k=2)
    >>> layer.branches.down_proj.data[1] *= 0.01
    >>> prune_experts(layer, [torch.randn(64, 8)], keep=3)
    {'': [0, 2, 3]}
    >>> prune_experts(layer, keep={"": [0, 2]})
    {'': [0, 2]}
    """
    mixtures = mixtures_in(model, where, "prune_experts")
    reconcile(model)  # an edit of the configuration may have changed k
    wishes = _wishes(mixtures, keep)
    if not wishes:
        return {}
    mixtures = {path: x for path, x in mixtures.items() if path in wishes}
    resizing = _require_prunable(model, mixtures, wishes)
    scores = {path: x.named.double() for path, x in wishes.items() if x.named is not None}
    if judged := {path: x for path, x in mixtures.items() if path not in scores}:
        scores |= contributions(model, judged, batches)  # type: ignore[arg-type]
    with deferring_interrupts(), torch.inference_mode(False), retiring(model):
        changes: dict[str, BranchChange] = {}
        routers: dict[str, nn.Module] = {}
        gone: set[int] = set()  # a mixture inside an expert that goes needs no rows
        for path, layer in mixtures.items():
            if id(module_of(layer)) in gone:
                continue
            with _blaming(path):
                change = changes[path] = _weakest(layer, scores[path], wishes[path].size)
                if isinstance(layer, Switch):
                    routers[path] = layer.router.for_branches(change)
                    parts = list(called_parts_of(layer).values())
                    gone |= {id(x) for n in change.removed if parts for x in parts[n].modules()}
        # Nothing is refused from here on. One stack at a time, or the model would be held twice.
        resizing.apply({path: change.kept() for path, change in changes.items()})
        for path, layer in mixtures.items():
            if isinstance(layer, Switch) and path in changes:
                _keep_experts(layer, changes[path])
                _become(layer.router, routers[path])
        reconcile(model)
    return {path: [change.keys[n] for n in change.kept()] for path, change in changes.items()}


def _wishes(mixtures: dict[str, Mixture], keep: Any) -> dict[str, _Wish]:
    """Of the mixtures that lose some experts."""
    sizes = {path: len(keys_of(layer)) for path, layer in mixtures.items()}
    if not isinstance(keep, Mapping):
        size = require_size(keep, "keep", at_least=2)
        if size > (most := max(sizes.values())):
            raise FlowError(
                f"keep is {size}, but no mixture has more than {most} experts. Lower it."
            )
        return {path: _Wish(size) for path in mixtures if sizes[path] > size}
    wishes = {}
    for path, given in keep.items():
        if path not in mixtures:
            raise FlowError(
                f"`keep` has the key {path!r}, but no mixture to prune has that path. "
                f"{suggest(path, mixtures)}"
            )
        with _blaming(path):
            wishes[path] = _wish(list(keys_of(mixtures[path])), given)
    return {path: wish for path, wish in wishes.items() if wish.size < sizes[path]}


def _wish(keys: list[Key], given: Any) -> _Wish:
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str) or not isinstance(given, Iterable):
        if (size := require_size(given, "keep", at_least=2)) > len(keys):
            raise FlowError(f"keep is {size}, but it has {len(keys)} experts. Lower it.")
        return _Wish(size)
    named = torch.zeros(len(keys), dtype=torch.bool, device="cpu")
    for key in given:
        if isinstance(key, (bool, float)) or key not in keys or named[keys.index(key)]:
            raise FlowError(
                f"`keep` names {key!r} twice, or no expert has that number or name. List each "
                f"expert that stays once, from {keys[0]!r} to {keys[-1]!r}."
            )
        named[keys.index(key)] = True
    return _Wish(require_size(int(named.sum()), "The number of experts to keep", at_least=2), named)


def _require_prunable(
    model: nn.Module, mixtures: dict[str, Mixture], wishes: dict[str, _Wish]
) -> Resizing:
    """All that can be known before a batch is read. The result is for the stock mixtures."""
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
            if module_of(layer) in copied:
                raise FlowError(
                    "It is in peft's `modules_to_save`, and the base model's copy would keep all "
                    f"its experts. Call merge_and_unload() first, or {_LEAVE_OUT}."
                )
            if isinstance(layer, Switch):
                _require_own_weights(layer, uses)
            elif wishes[path].named is None and _has_no_weights(layer, modules):
                raise FlowError("Its weights are on the meta device. Load them first.")
            _require_room(layer, wishes[path])
            if isinstance(layer, Switch):
                equal = torch.ones(len(keys_of(layer)), device="cpu")
                layer.router.for_branches(_weakest(layer, equal, wishes[path].size))
    stock = stock_mixtures(dict(modules_by_path(model)))
    resizing = Resizing(model, stock, {k: x.size for k, x in wishes.items() if k in stock})
    for path in wishes:
        with _blaming(path):
            _require_unshared(resizing.resized(path), uses)
    return resizing


def _has_no_weights(layer: StockMixture, modules: list[nn.Module]) -> bool:
    is_offloaded = any(HOOK in vars(x) for x in modules)
    return not is_offloaded and any(x.is_meta for x in layer.experts.parameters())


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
    _require_unshared([layer.router, layer.branches, *layer.router.parameters(), *stacks], uses)


def _require_unshared(resized: list[Any], uses: Counter[int]) -> None:
    if any(uses[id(x)] > 1 for x in resized):
        raise FlowError(
            "Its router or its experts are used elsewhere in the model too, where other experts "
            f"may matter. Give it copies of its own, or {_LEAVE_OUT}."
        )


def _limits(layer: Mixture) -> tuple[int, int, int]:
    """How many experts a row takes, the number of groups, and the fewest experts in a group."""
    if isinstance(layer, StockMixture):
        k, (n_groups, k_groups) = layer.k(), layer.groups()
        return k, n_groups, max(-(-k // k_groups), 2)  # most score a group by its best two
    router = layer.router
    if isinstance(router, TopKRouter):
        return router.k, router.n_groups, max(-(-router.k // router.k_groups), router.group_best)
    return getattr(router, "k", 1), 1, 1


def _require_room(layer: Mixture, wish: _Wish) -> None:
    keep, (k, n_groups, in_group) = wish.size, _limits(layer)
    if keep < k:
        raise FlowError(f"keep is {keep}, but each row goes to {k} experts. Raise `keep`.")
    if n_groups > 1 and (keep % n_groups or keep < n_groups * in_group):
        raise FlowError(
            f"keep is {keep}, but its router chooses among {n_groups} equal groups of experts. "
            f"Keep a multiple of {n_groups}, and {n_groups * in_group} or more."
        )
    if (
        wish.named is not None
        and len((counts := wish.named.view(n_groups, -1).sum(1)).unique()) > 1
    ):
        raise FlowError(
            f"`keep` has {counts.tolist()} experts from its router's {n_groups} groups of "
            "neighbours, which must stay equal. Keep equally many from each."
        )


def _weakest(layer: Mixture, scores: Tensor, keep: int) -> BranchChange:
    """The removal of all but the best experts of each group. Of two equals, the first stays."""
    if not scores.isfinite().all():
        raise FlowError("Its experts gave NaN or infinity. Check the batches and the weights.")
    if not scores.any():
        raise FlowError(
            "It got no rows, or its experts gave only zeros, so they can't be judged. Pass batches "
            f"that reach it, or {_LEAVE_OUT}."
        )
    n_groups = _limits(layer)[1]
    order = scores.view(n_groups, -1).argsort(dim=1, descending=True, stable=True)
    starts = torch.arange(0, len(scores), order.shape[1], device="cpu")
    removed = (order + starts[:, None])[:, keep // n_groups :].flatten().tolist()
    return BranchChange(list(keys_of(layer)), tuple(sorted(removed)))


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
