"""What each expert of a mixture adds to its output, measured while a model runs on batches.

An expert's contribution is the sum, over the rows that chose it, of the squared length of its
weighted output. Each expert runs once on each of its rows, as in any forward pass.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import FlowError, kind_of, locate
from ..interop.pytorch import unwrap
from ..routing import streams
from ..routing.branches import is_listed
from ..routing.choice import Routing, Slots, read_slots
from ..routing.routed import Keywords, branch_keys_of, called_parts_of
from ..routing.switch import Switch
from ..trials.comparing import as_example
from ..trials.interrupts import deferring_interrupts, deliver_interrupt
from ..trials.running import OwnGenerator

_SLOTS_AT_ONCE = 4096  # enough for fast products, where all slots would take k times the memory
_IGNORED_LABEL = -100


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
        return _wrapped(self._layer, "_run_branches", measure)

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

        with _wrapped(self._layer.branches, "forward", slot_by_slot):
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
def _wrapped(module: nn.Module, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """In this block, this one module's method is `wrapper`, which gets the method first."""
    before = vars(module).get(method)
    vars(module)[method] = functools.partial(wrapper, getattr(module, method))
    try:
        yield
    finally:
        del vars(module)[method]
        if before is not None:
            vars(module)[method] = before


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
