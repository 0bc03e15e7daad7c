"""`expert_scores`: judging the experts by what they contribute.

An expert's contribution is the sum, over the rows that chose it, of the squared length of its
weighted output. Each expert runs once on each of its rows.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._callables import positional_names
from .._modules import evaluating, innermost, modules_by_path, wrapping
from ..errors import FlowError, kind_of, locate
from ..interop.mixtures import StockMixture, is_stock_mixture, slots_in
from ..interop.pytorch import unwrap
from ..routers.scoring import LearnedRouter
from ..routing import streams
from ..routing.branches import is_listed
from ..routing.choice import Key, Routing, Slots, read_slots
from ..routing.routed import Keywords, branch_keys_of, called_parts_of
from ..routing.switch import Switch
from ..trials.comparing import as_example
from ..trials.interrupts import deferring_interrupts, deliver_interrupt
from ..trials.running import OwnGenerator

Mixture = Switch | StockMixture
Where = Callable[[str], bool] | None
_SLOTS_AT_ONCE = 4096  # enough for fast products, where all slots would take k times the memory
_IGNORED_LABEL = -100


def expert_scores(
    model: nn.Module, batches: Iterable[Any], *, where: Where = None
) -> dict[str, Tensor]:
    """The scores that `prune_experts` goes by: float64 `[n_experts]`, by each mixture's path.

    The arguments are as for `prune_experts`, and the model does not change.

    >>> from flowroute import MoE
    >>> layer = MoE(8, 16, n_experts=4, k=2)
    >>> layer.branches.down_proj.data[1] *= 0.01
    >>> int(expert_scores(layer, [torch.randn(64, 8)])[""].argmin())
    1
    """
    return contributions(model, mixtures_in(model, where, "expert_scores"), batches)


def mixtures_in(model: nn.Module, where: Where, step: str) -> dict[str, Mixture]:
    """By path, outer ones first. There is at least one."""
    if where is not None and not callable(where):
        raise FlowError(f"`where` is {kind_of(where)}. Pass a function from a path to a bool.")
    mixtures: dict[str, Mixture] = {}
    for path, module in modules_by_path(model):
        is_ours = isinstance(module, Switch) and _is_mixture(module)
        if (is_ours or is_stock_mixture(module)) and (where is None or where(path)):
            mixture = mixtures[path] = (
                module if isinstance(module, Switch) else StockMixture(module)
            )
            if isinstance(mixture, StockMixture) and (why := mixture.obstacle()):
                raise mixture.refusal(step, path, why, "Leave this mixture out with `where=`.")
    if not mixtures:
        raise FlowError(
            "No mixture was found: a MoE, a Switch with a learned router, or a mixture of "
            "transformers. Check `where`, or make mixtures with upcycle(model, ...)."
        )
    return mixtures


def _is_mixture(switch: Switch) -> bool:
    parts = switch.router.modules() if isinstance(switch.router, nn.Module) else ()
    return not is_listed(switch) or any(isinstance(part, LearnedRouter) for part in parts)


def keys_of(mixture: Mixture) -> Sequence[Key]:
    return branch_keys_of(mixture) if isinstance(mixture, Switch) else range(mixture.n_experts)


def module_of(mixture: Mixture) -> nn.Module:
    return mixture if isinstance(mixture, Switch) else mixture.block


def contributions(
    model: nn.Module, mixtures: Mapping[str, Mixture], batches: Iterable[Any]
) -> dict[str, Tensor]:
    """By path, float64 [n_experts]. The model runs in evaluation mode, without gradients."""
    if isinstance(batches, (Tensor, Mapping, str)) or not isinstance(batches, Iterable):
        raise FlowError(f"`batches` is {kind_of(batches)}. Pass a list of batches: [batch].")
    decoder = _decoder_of(model)
    meters = {
        path: _Meter(path, layer, "decoder_" * (id(module_of(layer)) in decoder) + "attention_mask")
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
    def __init__(self, path: str, layer: Mixture, mask_name: str) -> None:
        self._path, self._mask_name = path, mask_name
        self._layer: Any = layer
        self.totals = torch.zeros(len(keys_of(layer)), dtype=torch.float64, device="cpu")

    def watching(self, batch: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        layer, mask = self._layer, batch.get(self._mask_name)
        if isinstance(layer, StockMixture):  # an open record must see the call as it was made
            return wrapping(
                *innermost(layer.experts, "forward"), functools.partial(self._stock, mask)
            )
        return wrapping(layer, "_run_branches", functools.partial(self._measure, mask))

    def _stock(
        self, mask: Any, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any
    ) -> Any:
        deliver_interrupt()
        (x, index, weights), squares = slots_in(args, kwargs), list[Tensor]()
        real = self._real_rows(mask, (len(index),), knows_padding=False)
        out = _slot_by_slot(squares, forward, x.flatten(0, -2), index, weights)
        self._add(index.flatten(), torch.cat(squares), real.repeat_interleave(index.shape[1]))
        return out.view(x.shape)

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
        with wrapping(self._layer.branches, "forward", functools.partial(_slot_by_slot, squares)):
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


def _slot_by_slot(
    squares: list[Tensor], forward: Callable[..., Tensor], x: Tensor, *fields: Any
) -> Tensor:
    """Each slot becomes a row of its own, since the experts return only a row's sum."""
    k, sums = fields[0].shape[1], []
    step = max(_SLOTS_AT_ONCE // k, 1)
    for start in range(0, max(len(x), 1), step):
        part = slice(start, start + step)
        columns = [f if f is None else f[part].reshape(-1, 1) for f in fields]
        out = forward(x[part].repeat_interleave(k, 0), *columns).flatten(1)  # [vectors * k, dim]
        squares.append(_squares(out))
        sums.append(out.view(len(out) // k, k, out.shape[1]).sum(1))
    return torch.cat(sums)


def _squares(output: Any) -> Tensor:
    """[rows]: the squared length of each row, over all tensors of a branch's output."""
    lengths = [
        x.reshape(len(x), math.prod(x.shape[1:])).to(torch.promote_types(x.dtype, torch.float32))
        for x in streams.tensors_in(output)
    ]
    return torch.stack([torch.linalg.vector_norm(x, dim=1) for x in lengths]).square().sum(0)


def _by_name(model: nn.Module, args: tuple[Any, ...]) -> dict[str, Any]:
    """The positional inputs, under the names that `forward` has for them."""
    return dict(zip(positional_names(unwrap(model).forward), args, strict=False))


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
