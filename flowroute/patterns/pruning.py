"""`prune_experts`: judging the experts by what they contribute, and taking the others out.

An expert's contribution is the sum, over the rows that chose it, of the squared length of its
weighted output. Each expert runs once on each of its rows.
"""

import contextlib
import functools
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._modules import modules_by_path, retiring, wrapping
from ..errors import FlowError, kind_of, locate, require_size
from ..interop.pytorch import children_of, is_dtensor, is_fsdp_managed, parameters_in, unwrap
from ..interop.wrappers import inactive_copies
from ..routers import TopKRouter
from ..routers.scoring import LearnedRouter
from ..routing import streams
from ..routing.branches import is_listed, resizable_stack
from ..routing.choice import Key, Routing, Slots, read_slots
from ..routing.routed import Keywords, branch_keys_of, called_parts_of
from ..routing.router_traits import PASS_A_ROUTER, BranchChange
from ..routing.switch import Switch
from ..saving.pretrained import is_stock_mixture
from ..trials.comparing import as_example
from ..trials.interrupts import deferring_interrupts, deliver_interrupt
from ..trials.running import OwnGenerator

_LEAVE_OUT = "leave this mixture out with `where=`"

_SLOTS_AT_ONCE = 4096  # enough for fast products, where all slots would take k times the memory
_IGNORED_LABEL = -100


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


def contributions(
    model: nn.Module, mixtures: dict[str, Switch], batches: Iterable[Any]
) -> dict[str, Tensor]:
    """By path, float64 [n_experts]. The model runs in evaluation mode, without gradients."""
    decoder = _decoder_of(model)
    meters = {
        path: _Meter(path, layer, "decoder_" * (id(layer) in decoder) + "attention_mask")
        for path, layer in mixtures.items()
    }
    number = None
    with evaluating(model):
        for number, batch in enumerate(batches):
            args, kwargs = as_example(batch)
            named = _with_decoder_mask(_by_name(model, args) | kwargs)
            try:
                # The generator's mode also runs compiled modules eagerly, so that they are seen.
                with deferring_interrupts(), torch.no_grad(), contextlib.ExitStack() as stack:
                    for meter in meters.values():
                        stack.enter_context(meter.watching(named))
                    stack.enter_context(OwnGenerator())
                    model(*args, **kwargs)
            except Exception as error:
                detail = ". A batch is one input, a tuple of inputs or a dict of keywords"
                locate(error, f"batch {number}", f", which is {kind_of(batch)}{detail}")
                raise
    if number is None:
        raise FlowError("`batches` is empty, or a generator that is used up. Pass some batches.")
    return {path: meter.totals for path, meter in meters.items()}


class _Meter:
    def __init__(self, path: str, layer: Switch, mask_name: str) -> None:
        self._path, self._layer, self._mask_name = path, layer, mask_name
        self.totals = torch.zeros(len(branch_keys_of(layer)), dtype=torch.float64, device="cpu")

    def watching(self, batch: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        measure = functools.partial(self._measure, batch.get(self._mask_name))
        return wrapping(self._layer, "_run_branches", measure)

    def _measure(
        self,
        mask: Any,
        run: Callable[..., Any],
        stream: Any,
        routing: Any,
        keywords: Keywords,
        is_plain: bool,
    ) -> Any:
        deliver_interrupt()
        if not isinstance(routing, Routing):
            raise self._not_plain()
        rows = streams.row_shape(stream, self._layer.row_dims, keywords.per_row)
        slots = read_slots(routing, rows, len(self.totals))
        real = self._real_rows(mask, rows, knows_padding=keywords.deciding.get("valid") is not None)
        watch = self._listed if is_listed(self._layer) else self._stacked
        with watch(slots, real.to(slots.index.device).repeat_interleave(slots.k)):
            return run(stream, routing, keywords, is_plain)

    @contextlib.contextmanager
    def _listed(self, slots: Slots, real: Tensor) -> Iterator[None]:
        squares: list[Tensor] = []  # the branches run in their order, each on its rows in theirs
        with contextlib.ExitStack() as hooks:
            for branch in set(called_parts_of(self._layer).values()):
                hook = branch.register_forward_hook(lambda *call: squares.append(_squares(call[2])))
                hooks.enter_context(hook)
            yield
        order = slots.index.argsort(stable=True)
        order = order if slots.keep is None else order[slots.keep[order]]
        if sum(map(len, squares)) != len(order):
            raise self._not_plain()
        if len(order):
            weight = 1 if slots.weight is None else slots.weight[order]
            self._add(slots.index[order], torch.cat(squares) * weight**2, real[order])

    @contextlib.contextmanager
    def _stacked(self, slots: Slots, real: Tensor) -> Iterator[None]:
        squares: list[Tensor] = []

        def slot_by_slot(forward: Callable[..., Tensor], x: Tensor, *fields: Any) -> Tensor:
            """Each slot becomes a row of its own, since the experts return only a row's sum."""
            k, sums = slots.k, []
            step = max(_SLOTS_AT_ONCE // k, 1)
            for start in range(0, max(len(x), 1), step):
                part = slice(start, start + step)
                columns = [f if f is None else f[part].reshape(-1, 1) for f in fields]
                out = forward(x[part].repeat_interleave(k, 0), *columns)  # [vectors * k, dim]
                squares.append(_squares(out))
                sums.append(out.view(len(out) // k, k, out.shape[1]).sum(1))
            return torch.cat(sums)

        with wrapping(self._layer.branches, "forward", slot_by_slot):
            yield
        if len(real):  # a row may be several vectors, which share its slots
            by_slot = torch.cat(squares).view(len(real) // slots.k, -1, slots.k).sum(1).flatten()
            self._add(slots.index, by_slot, real if slots.keep is None else real & slots.keep)

    def _add(self, index: Tensor, squares: Tensor, counted: Tensor) -> None:
        index, squares, counted = index.cpu(), squares.cpu(), counted.cpu()
        self.totals.index_add_(0, index[counted].long(), squares[counted].double())

    def _real_rows(self, mask: Any, rows: tuple[int, ...], *, knows_padding: bool) -> Tensor:
        """Bool [rows], which is false where the batch's mask says padding."""
        everything = torch.ones(math.prod(rows), dtype=torch.bool, device="cpu")
        if mask is None:
            return everything
        if not isinstance(mask, Tensor) or not ((mask == 0) | (mask == 1)).all():
            raise FlowError(
                f"`{self._mask_name}` is not a tensor of 0 and 1. Pass one that is 1 for a real "
                "token and 0 for padding."
            )
        if rows in (mask.shape, (mask.numel(),)):
            return mask.reshape(-1).bool()
        if mask.all() or knows_padding or rows == mask.shape[:1]:  # the last routes whole samples
            return everything
        raise FlowError(
            f"The mixture at {self._path!r} got rows of shape {rows}, and `{self._mask_name}` has "
            f"shape {tuple(mask.shape)}, so its padding can't be told from its real rows. Pass "
            "batches without padding, such as one sequence each."
        )

    def _not_plain(self) -> FlowError:
        return FlowError(
            f"The experts at {self._path!r} are not simply run on the rows that the router picks, "
            "so they can't be judged. Leave that mixture out with `where=`."
        )


def _squares(output: Any) -> Tensor:
    """[rows]: the squared length of each row, over all tensors of a branch's output."""
    lengths = [
        x.reshape(len(x), math.prod(x.shape[1:])).to(torch.promote_types(x.dtype, torch.float32))
        for x in streams.tensors_in(output)
    ]
    return torch.stack([torch.linalg.vector_norm(x, dim=1) for x in lengths]).square().sum(0)


def _by_name(model: nn.Module, args: tuple[Any, ...]) -> dict[str, Any]:
    """The positional inputs, under the names that `forward` has for them."""
    parameters = inspect.signature(unwrap(model).forward).parameters.values()
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return dict(zip(names, args, strict=False))


def _with_decoder_mask(batch: dict[str, Any]) -> dict[str, Any]:
    """The collators give a decoder no mask. Its padding is what follows the last label."""
    labels = batch.get("labels")
    has_tokens = isinstance(labels, Tensor) and labels.ndim == 2
    if not has_tokens or batch.get("decoder_attention_mask") is not None:
        return batch
    return batch | {"decoder_attention_mask": up_to_last_label(batch["labels"])}


def up_to_last_label(labels: Tensor) -> Tensor:
    return (labels != _IGNORED_LABEL).flip(-1).cumsum(-1).flip(-1) > 0


def _decoder_of(model: Any) -> set[int]:
    """The modules that a `transformers` model with an encoder runs on the decoder's tokens."""
    if not getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return set()
    return set(map(id, model.get_decoder().modules()))


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        model.train(modes[model])  # a module's own `train` may do more than set the flag
        for module, training in modes.items():
            module.training = training
