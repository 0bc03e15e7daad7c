"""Comparing two decoders on random tokens, in float32 whatever their own type is.

In 16 bits, rounding and tied scores would hide a real difference of a few percent. Only the layer
that is running is widened, so the comparison needs little memory.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..interop.pytorch import never_compiled, tensor_tables, without_autocast
from ..patterns.contributions import evaluating
from ..trials.comparing import errors_of


def output_error(source: Any, native: Any, factors: dict[Tensor, float]) -> float | None:
    """How far the outputs are apart, or None if they agree. `factors` scale weights of `native`."""
    is_tf32 = native.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    generator, error = torch.Generator().manual_seed(0), torch.inf
    for _ in range(3):  # where two scores all but tie, rounding may pick another expert
        ids = torch.randint(source.config.vocab_size, (1, 32), generator=generator, device="cpu")
        expected, actual = _output_of(source, ids, {}), _output_of(native, ids, factors)
        errors = errors_of(actual, expected).mean(-1)
        error = min(error, float(errors.median() if is_tf32 else errors.max()))
        if error <= (1e-2 if is_tf32 else 1e-3):
            return None
    return error


def _output_of(model: Any, ids: Tensor, factors: dict[Tensor, float]) -> Tensor:
    layers = list(model.base_model.layers)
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
