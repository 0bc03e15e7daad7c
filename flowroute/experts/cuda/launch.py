"""The experts' forward and backward passes, as launches of the programs.

Every grid and buffer is sized for the worst routing, so nothing here reads from the device, and
a CUDA graph can capture it. With S = rows * k, the routing comes as:

    weight      [S] float32, by slot. A dropped slot's weight may be anything.
    slots       [S]: the slot at each position, sorted by expert, with the dropped ones last
    positions   [S]: the position of each slot
    ends        [experts] int32: where each expert's positions end
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import FlowError
from ..weights import Weights
from . import programs, tiles

_BAND = 8  # row tiles that take each column tile in turn


def unsuitable(x: Tensor, weights: Weights) -> str | None:
    """Why the kernels can't take these tensors, and what to do about it, or None if they can."""
    if x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return (
            f"The Triton kernels take float32, float16 and bfloat16, not {x.dtype}. Convert the "
            'experts with .to(), or use backend="torch".'
        )
    if programs.INTERPRETED and x.device.type in ("cpu", "cuda"):
        if x.dtype == torch.bfloat16:
            return (
                "Triton's interpreter multiplies bfloat16 wrongly. Use float32 or float16, or "
                "unset TRITON_INTERPRET."
            )
    elif not x.is_cuda:
        return (
            f"The Triton kernels run on CUDA, but the experts are on {weights.down.device}. Move "
            'them to a GPU, or use backend="torch". To debug on the CPU, start Python with '
            "TRITON_INTERPRET=1."
        )
    elif torch.version.hip or torch.cuda.get_device_capability(x.device)[0] < 8:
        return (
            "The Triton kernels need an NVIDIA GPU of compute capability 8.0 or later, and "
            f'{x.device} is not one. Use backend="torch".'
        )
    return None


def forward(
    x: Tensor,
    weight: Tensor,
    weights: Weights,
    slots: Tensor,
    positions: Tensor,
    ends: Tensor,
    k: int,
    activation: str,
    gated: bool,
) -> tuple[Tensor, Tensor]:
    """The output [rows, out_dim], and the pre-activations by position, unset where dropped."""
    n_slots, ends = slots.shape[0], ends.contiguous()
    if not n_slots:
        out = x.new_zeros((x.shape[0], weights.down.shape[1]))
        return out, x.new_empty((0, weights.saved_width()))
    x, rows = _with_adjacent_columns(x), _rows_of(slots, k)
    if weights.up is None:
        pre = x.new_empty((n_slots, 0))
        y = _project(x, rows, weights.down, weights.down_bias, ends)
    else:
        hidden = x.new_empty((n_slots, weights.down.shape[2]))
        pre = _project(x, rows, weights.up, weights.up_bias, ends, hidden, activation, gated)
        y = _project(hidden, None, weights.down, weights.down_bias, ends)
        del hidden
    return _combine(y, weight.contiguous(), positions, ends, k), pre


def backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    weights: Weights,
    slots: Tensor,
    positions: Tensor,
    ends: Tensor,
    pre: Tensor,
    k: int,
    activation: str,
    gated: bool,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """The gradients of `x`, `weight` and the four `weights`, for those that `needs` marks."""
    inputs = (x, weight, *weights)
    needs = [need and t is not None for t, need in zip(inputs, needs, strict=True)]
    if not slots.shape[0]:
        pairs = zip(inputs, needs, strict=True)
        return [t.new_zeros(t.shape) if need and t is not None else None for t, need in pairs]
    needs_x, needs_weight, needs_up, needs_down, needs_up_bias, needs_down_bias = needs
    grad, rows, ends = _with_adjacent_columns(grad), _rows_of(slots, k), ends.contiguous()
    grad_x = grad_up = grad_down = grad_up_bias = grad_down_bias = None
    needs_pre = needs_x or needs_up or needs_up_bias
    grad_hidden = bias_dots = None
    if needs_pre or needs_weight:
        grad_hidden = _project(grad, rows, weights.down.mT, None, ends)
    if needs_weight and weights.down_bias is not None:
        bias_dots = _project(grad, rows, weights.down_bias[:, None], None, ends)
    if weights.up is None:
        pre = x.index_select(0, rows)
    wanted = (needs_pre, needs_down, needs_weight)
    grad_pre, scaled_hidden, grad_weight = _through_activation(
        grad_hidden, bias_dots, pre, weight, slots, ends, activation, gated, wanted
    )
    del grad_hidden
    if scaled_hidden is not None:
        grad_down = _outer(grad, rows, scaled_hidden, None, ends)
    del scaled_hidden  # before the largest buffer, the gradient of x by position, is made
    if needs_down_bias:
        grad_down_bias = _column_sums(grad, rows, weight.index_select(0, slots), ends)
    if grad_pre is not None:
        if needs_x:
            by_position = grad_pre
            if weights.up is not None:
                by_position = _project(grad_pre, None, weights.up.mT, None, ends)
            grad_x = _combine(by_position, None, positions, ends, k)
            del by_position
        if needs_up:
            grad_up = _outer(grad_pre, None, _with_adjacent_columns(x), rows, ends)
        if needs_up_bias:
            grad_up_bias = _column_sums(grad_pre, None, None, ends)
    return [grad_x, grad_weight, grad_up, grad_down, grad_up_bias, grad_down_bias]


def _project(
    values: Tensor,
    rows: Tensor | None,
    stack: Tensor,
    bias: Tensor | None,
    ends: Tensor,
    hidden: Tensor | None = None,
    activation: str | None = None,
    gated: bool = False,
) -> Tensor:
    n_experts, width, depth = stack.shape
    out = values.new_empty(((values if rows is None else rows).shape[0], width))
    bias = None if bias is None else bias.contiguous()
    tile = tiles.choose(width, depth, values)
    row_tiles = out.shape[0] // tile.rows + n_experts  # enough for any routing
    _launch_product(
        programs.project,
        (row_tiles * _tiles_in(width, tile.columns),),
        tile,
        *(values, values.stride(0), rows, stack, *stack.stride(), depth, bias, ends),
        *(out, hidden, n_experts, width, depth, activation, gated, _BAND),
    )
    return out


def _through_activation(
    grad_hidden: Tensor | None,
    bias_dots: Tensor | None,
    pre: Tensor,
    weight: Tensor,
    slots: Tensor,
    ends: Tensor,
    activation: str,
    gated: bool,
    wanted: tuple[bool, bool, bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Those `wanted` of the program's results: `grad_pre`, `scaled_hidden` and `grad_weight`."""
    n_slots, hidden, tile_rows = pre.shape[0], pre.shape[1] // (2 if gated else 1), 8
    results = (
        pre.new_empty(pre.shape) if wanted[0] else None,
        pre.new_empty((n_slots, hidden)) if wanted[1] else None,
        weight.new_empty(n_slots) if wanted[2] else None,
    )
    if any(wanted):
        _launch(
            programs.through_activation,
            (_tiles_in(n_slots, tile_rows),),
            *(pre.contiguous(), grad_hidden, bias_dots, weight.contiguous(), slots.contiguous()),
            *(n_slots, ends, *results, ends.shape[0], hidden, activation, gated),
            TILE_ROWS=tile_rows,
            TILE_COLUMNS=128,
        )
    return results


def _outer(
    left: Tensor, left_rows: Tensor | None, right: Tensor, right_rows: Tensor | None, ends: Tensor
) -> Tensor:
    n_experts, height, width = ends.shape[0], left.shape[1], right.shape[1]
    n_slots = (left if left_rows is None else left_rows).shape[0]
    out = left.new_empty((n_experts, height, width))
    tile = tiles.choose(width, n_slots // n_experts, left)
    # Triton shares the stages between the load of row numbers and the load that uses them.
    tile = tile._replace(stages=2 * tile.stages - 1)
    _launch_product(
        programs.outer,
        (n_experts * _tiles_in(height, tile.rows) * _tiles_in(width, tile.columns),),
        tile,
        *(left, left.stride(0), left_rows, right, right.stride(0), right_rows),
        *(ends, out, height, width),
    )
    return out


def _column_sums(
    values: Tensor, rows: Tensor | None, scales: Tensor | None, ends: Tensor
) -> Tensor:
    n_experts, width, tile_columns = ends.shape[0], values.shape[1], 64
    out = values.new_empty((n_experts, width))
    _launch(
        programs.column_sums,
        (n_experts, _tiles_in(width, tile_columns)),
        *(values, values.stride(0), rows, scales, ends, out, width),
        TILE_ROWS=64,
        TILE_COLUMNS=tile_columns,
    )
    return out


def _combine(
    values: Tensor, weight: Tensor | None, positions: Tensor, ends: Tensor, k: int
) -> Tensor:
    n_rows, width, tile_columns = values.shape[0] // k, values.shape[1], 512
    out = values.new_empty((n_rows, width))
    _launch(
        programs.combine,
        (n_rows, _tiles_in(width, tile_columns)),
        *(values, weight, positions.contiguous(), ends, out, ends.shape[0], k, width),
        TILE_COLUMNS=tile_columns,
        num_warps=2,  # 16 bytes of a 16-bit row for each thread
    )
    return out


def _launch(program: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    with torch.cuda.device_of(arguments[0]):  # Triton takes the current device, not the tensors'
        program[grid](*arguments, **options)


def _launch_product(program: Any, grid: tuple[int, ...], tile: tiles.Tile, *arguments: Any) -> None:
    options = _product_options(tile, arguments[0])
    if not programs.INTERPRETED:
        options["num_stages"] = _stages_that_fit(program, grid, arguments, options)
    _launch(program, grid, *arguments, **options)


def _stages_that_fit(
    program: Any, grid: tuple[int, ...], arguments: Sequence[Any], options: dict[str, Any]
) -> int:
    """The most stages, up to those in `options`, for which the device has the shared memory.

    Only the compiler knows what a stage takes: which loads it pipelines depends on their types,
    strides and addresses. It keeps what it has compiled. Stages don't change the order of a sum.
    """
    device = arguments[0].device
    with torch.cuda.device_of(arguments[0]):
        for stages in range(options["num_stages"], 0, -1):
            kernel = program.warmup(*arguments, grid=grid, **options | {"num_stages": stages})
            if kernel.metadata.shared <= tiles.shared_memory(device):
                return stages
    raise FlowError(
        f'The Triton kernels need more shared memory than {device} has. Use backend="torch".'
    )


def _product_options(tile: tiles.Tile, like: Tensor) -> dict[str, Any]:
    tf32 = like.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return {
        "PRECISION": "tf32" if tf32 else "ieee",
        "TILE_ROWS": tile.rows,
        "TILE_COLUMNS": tile.columns,
        "TILE_DEPTH": tile.depth,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


def _tiles_in(size: int, tile: int) -> int:
    return -(-size // tile)


def _rows_of(slots: Tensor, k: int) -> Tensor:
    return slots.int() // k


def _with_adjacent_columns(values: Tensor) -> Tensor:
    """Each row is loaded many times, so one copy costs less than loading it piecemeal."""
    return values if values.stride(1) == 1 else values.contiguous()
