"""The Triton programs. `launch.py` says which runs when.

A position is a place in the order that sorts the slots by expert. Expert e has the positions from
`ends[e - 1]` up to `ends[e]`, and no program uses a value past the last end. `rows` holds
each position's row of the input. Where it is None, the values are stored by position already.

Activations have adjacent columns. Whatever is multiplied by a stride is first made 64 bits wide.
Every element of a result is written by one program, so there are no atomics.
"""

import triton
import triton.language as tl

INTERPRETED: bool = triton.knobs.runtime.interpret  # as `triton.jit` finds it below


def _interpreted_range(*bounds) -> range:
    """Triton 3.6 takes `int` of a bound's one-element array, which NumPy 2.4 refuses."""
    return range(*(b.handle.data.item() if isinstance(b, tl.tensor) else b for b in bounds))


_range = _interpreted_range if INTERPRETED else tl.range


@triton.jit
def project(
    values,  # [rows or positions, DEPTH]
    values_stride,
    rows,
    stack,  # [experts, WIDTH, DEPTH]
    expert_stride,
    column_stride,
    depth_stride,
    depth,  # DEPTH again: with a constant bound LLVM unrolls the whole loop, which takes seconds
    bias,  # [experts, WIDTH], or None
    ends,
    out,  # [positions, WIDTH]
    hidden,  # [positions, WIDTH // 2 if GATED else WIDTH], or None for no activation
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BAND: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
):
    """out = values @ stack[expert].T + bias[expert], and hidden = activation(out)."""
    # A gated tile is some gate columns and then their up columns, so that one product gives both.
    PARTS: tl.constexpr = 2 if GATED else 1
    UNITS: tl.constexpr = WIDTH // PARTS
    TILE_UNITS: tl.constexpr = TILE_COLUMNS // PARTS
    row_tile, column_tile = _place_in_band(UNITS, TILE_UNITS, BAND)
    expert, first, end = _find_rows(ends, row_tile, EXPERTS, TILE_ROWS)
    if first >= end:
        return
    positions = first + tl.arange(0, TILE_ROWS)
    lanes = tl.arange(0, TILE_COLUMNS)
    units = column_tile * TILE_UNITS + lanes % TILE_UNITS
    columns = units + (lanes // TILE_UNITS).to(tl.int64) * UNITS
    has_column = _below(units, UNITS, TILE_UNITS)

    steps = tl.arange(0, TILE_DEPTH)
    depth_stride = tl.cast(depth_stride, tl.int64)
    a = values + _sources(rows, positions, end)[:, None] * values_stride + steps[None, :]
    b = stack + expert * expert_stride + columns[None, :] * column_stride
    b += steps[:, None] * depth_stride
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    tl.assume(depth > 0)  # see `outer` on loops that may not run
    for done in _range(0, depth, TILE_DEPTH):
        has_step = _below(done + steps, DEPTH, TILE_DEPTH)
        total = tl.dot(
            tl.load(a, has_step[None, :], 0.0),
            tl.load(b, has_step[:, None] & has_column[None, :], 0.0),
            total,
            input_precision=PRECISION,
        )
        a += TILE_DEPTH
        b += TILE_DEPTH * depth_stride
    if bias is not None:
        total += tl.load(bias + expert * WIDTH + columns, has_column, 0.0).to(tl.float32)[None, :]
    # Rounded before the activation, because that is what the backward pass starts from.
    result = total.to(out.dtype.element_ty)
    has_row = (positions < end)[:, None]
    places = positions.to(tl.int64)[:, None]
    tl.store(out + places * WIDTH + columns[None, :], result, has_row & has_column[None, :])

    if hidden is not None:
        if GATED:
            gate, up = _halves(result)
            value = _activate(gate.to(tl.float32), ACTIVATION)[0] * up.to(tl.float32)
        else:
            value = _activate(result.to(tl.float32), ACTIVATION)[0]
        own = (column_tile * TILE_UNITS + tl.arange(0, TILE_UNITS))[None, :]
        tl.store(hidden + places * UNITS + own, value, has_row & _below(own, UNITS, TILE_UNITS))


@triton.jit
def through_activation(
    pre,  # [positions, 2 * HIDDEN if GATED else HIDDEN]
    grad_hidden,  # [positions, HIDDEN]: grad @ down, as yet without the routing weight
    bias_dots,  # [positions]: grad . down_bias, or None
    weight,  # [slots]
    slots,  # [positions]
    n_slots,
    ends,
    grad_pre,  # like `pre`
    scaled_hidden,  # like `grad_hidden`: the activation times the routing weight
    grad_weight,  # like `weight`
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    """The backward pass between the two projections. Any result may be None.

    As the epilogue of the product that gives `grad_hidden`, this would not fit the registers.
    Without `grad_hidden`, it can still give `scaled_hidden`.
    """
    positions = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    kept = positions < tl.load(ends + EXPERTS - 1)
    slot = tl.load(slots + positions, positions < n_slots, 0)
    scale = tl.load(weight + slot, kept, 0.0)
    dots = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for done in range(0, HIDDEN, TILE_COLUMNS):
        columns = done + tl.arange(0, TILE_COLUMNS)[None, :]
        inside = kept & (columns < HIDDEN)
        in_hidden = positions * HIDDEN + columns
        in_pre = positions * (2 * HIDDEN if GATED else HIDDEN) + columns
        opened, slope = _activate(tl.load(pre + in_pre, inside, 0.0).to(tl.float32), ACTIVATION)
        up = tl.load(pre + in_pre + HIDDEN, inside, 0.0).to(tl.float32) if GATED else 1.0
        if grad_hidden is not None:
            grad = tl.load(grad_hidden + in_hidden, inside, 0.0).to(tl.float32)
            dots += grad * (opened * up)
            if grad_pre is not None:
                tl.store(grad_pre + in_pre, grad * scale * up * slope, inside)
                if GATED:
                    tl.store(grad_pre + in_pre + HIDDEN, grad * scale * opened, inside)
        if scaled_hidden is not None:
            tl.store(scaled_hidden + in_hidden, opened * up * scale, inside)
    if grad_weight is not None:
        # grad . y, without y: it is hidden @ down.T + down_bias.
        dot = tl.sum(dots, 1, keep_dims=True)
        if bias_dots is not None:
            dot += tl.load(bias_dots + positions, kept, 0.0).to(tl.float32)
        tl.store(grad_weight + slot, dot, positions < n_slots)


@triton.jit
def outer(
    left,  # [rows or positions, HEIGHT]
    left_stride,
    left_rows,
    right,  # [rows or positions, WIDTH]
    right_stride,
    right_rows,
    ends,
    out,  # [experts, HEIGHT, WIDTH]
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
):
    """out[expert] = left.T @ right, over the expert's positions."""
    # An expert's tiles run side by side, so that they find its rows in the cache.
    ACROSS: tl.constexpr = (WIDTH + TILE_COLUMNS - 1) // TILE_COLUMNS
    DOWN: tl.constexpr = (HEIGHT + TILE_ROWS - 1) // TILE_ROWS
    program = tl.program_id(0)
    expert = program // (DOWN * ACROSS)
    lines = program // ACROSS % DOWN * TILE_ROWS + tl.arange(0, TILE_ROWS)
    columns = program % ACROSS * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    has_line, has_column = _below(lines, HEIGHT, TILE_ROWS), _below(columns, WIDTH, TILE_COLUMNS)
    places = (expert.to(tl.int64) * HEIGHT + lines)[:, None] * WIDTH + columns[None, :]
    inside = has_line[:, None] & has_column[None, :]
    start, end = _span(ends, expert)
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    if start >= end:  # if the loop might not run, ptxas makes each product wait for the last
        tl.store(out + places, total, inside)
        return
    for first in _range(start, end, TILE_DEPTH):
        positions = first + tl.arange(0, TILE_DEPTH)
        has_row = positions < end
        # Loaded as its transpose: before Hopper, Triton can't prefetch what goes through `trans`.
        a = left + _sources(left_rows, positions, end)[None, :] * left_stride + lines[:, None]
        b = right + _sources(right_rows, positions, end)[:, None] * right_stride + columns[None, :]
        total = tl.dot(
            tl.load(a, has_row[None, :] & has_line[:, None], 0.0),
            tl.load(b, has_row[:, None] & has_column[None, :], 0.0),
            total,
            input_precision=PRECISION,
        )
    tl.store(out + places, total, inside)


@triton.jit
def column_sums(
    values,  # [rows or positions, WIDTH]
    values_stride,
    rows,
    scales,  # [positions], or None
    ends,
    out,  # [experts, WIDTH]
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    """out[expert] = the sum of values * scales, over the expert's positions."""
    expert = tl.program_id(0)
    columns = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    has_column = _below(columns, WIDTH, TILE_COLUMNS)
    start, end = _span(ends, expert)
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for first in _range(start, end, TILE_ROWS):
        positions = first + tl.arange(0, TILE_ROWS)
        has_row = positions < end
        sources = values + _sources(rows, positions, end)[:, None] * values_stride
        part = tl.load(sources + columns[None, :], has_row[:, None] & has_column[None, :], 0.0)
        part = part.to(tl.float32)
        if scales is not None:
            part *= tl.load(scales + positions, has_row, 0.0)[:, None]
        total += part
    tl.store(out + expert.to(tl.int64) * WIDTH + columns, tl.sum(total, 0), has_column)


@triton.jit
def combine(
    values,  # [positions, WIDTH]
    weight,  # [slots], or None
    positions,  # [slots]
    ends,
    out,  # [rows, WIDTH]
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    """out[row] = the sum of weight * values, over the row's kept slots in their order."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    has_column = _below(columns, WIDTH, TILE_COLUMNS)
    n_kept = tl.load(ends + EXPERTS - 1)
    total = tl.zeros((TILE_COLUMNS,), tl.float32)
    # Unrolled, so that several rows are on their way from memory at once.
    for j in tl.range(K, loop_unroll_factor=min(K, 8)):
        position = tl.load(positions + row * K + j)
        kept = position < n_kept
        part = tl.load(values + position * WIDTH + columns, has_column & kept, 0.0).to(tl.float32)
        if weight is not None:
            part *= tl.load(weight + row * K + j, kept, 0.0)
        total += part
    tl.store(out + row * WIDTH + columns, total, has_column)


@triton.jit
def _place_in_band(WIDTH: tl.constexpr, TILE_COLUMNS: tl.constexpr, BAND: tl.constexpr):
    """This program's row tile and column tile.

    Programs go through BAND row tiles for each column tile, so those that run at the same time
    share both their rows and their weights in the cache, however wide an expert is.
    """
    ACROSS: tl.constexpr = (WIDTH + TILE_COLUMNS - 1) // TILE_COLUMNS
    first = tl.program_id(0) // (BAND * ACROSS) * BAND
    within = tl.program_id(0) % (BAND * ACROSS)
    height = tl.minimum(BAND, tl.num_programs(0) // ACROSS - first)
    return first + within % height, within // height


@triton.jit
def _find_rows(ends, row_tile, EXPERTS: tl.constexpr, TILE_ROWS: tl.constexpr):
    """A row tile's expert, its first position, and the expert's end. Spare tiles have no rows.

    The tiles of expert e are numbered from `start // TILE_ROWS + e`. That leaves each expert
    enough of them, and takes no running sum to work out.
    """
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    has_next = experts < EXPERTS - 1
    next_tile = tl.load(ends + experts, has_next, 0) // TILE_ROWS + experts + 1
    expert = tl.sum((has_next & (next_tile <= row_tile)).to(tl.int32), 0)
    start, end = _span(ends, expert)
    return expert.to(tl.int64), start + (row_tile - start // TILE_ROWS - expert) * TILE_ROWS, end


@triton.jit
def _span(ends, expert):
    return tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)


@triton.jit
def _sources(rows, positions, end):
    """The rows to load. Past the end, the last one repeats, so that a load needs no mask."""
    sources = tl.minimum(positions, end - 1)
    if rows is not None:
        sources = tl.load(rows + sources)
    return sources.to(tl.int64)


@triton.jit
def _below(indices, SIZE: tl.constexpr, TILE: tl.constexpr):
    """indices < SIZE, as a constant where whole tiles make up the size."""
    return tl.full(indices.shape, True, tl.int1) if SIZE % TILE == 0 else indices < SIZE


@triton.jit
def _halves(tile):
    """The left half of the columns, and the right."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _activate(x, ACTIVATION: tl.constexpr):
    """The activation's value and slope. The compiler drops whichever goes unused."""
    if ACTIVATION == "identity":
        value, slope = x, tl.full(x.shape, 1.0, tl.float32)
    elif ACTIVATION == "relu":
        value, slope = tl.where(x <= 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    elif ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)  # 1 / sqrt(2)
        density = tl.exp(-0.5 * x * x) * 0.3989422804014327  # 1 / sqrt(2 pi)
        value, slope = x * share, share + x * density
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2 u), and the factor is 2 sqrt(2 / pi).
        share = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        inner_slope = 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
        value, slope = x * share, share + x * share * (1 - share) * inner_slope
    else:
        tl.static_assert(ACTIVATION == "silu")
        share = tl.sigmoid(x)
        value, slope = x * share, share + x * share * (1 - share)
    return value, slope
