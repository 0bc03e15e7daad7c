"""Which experts the CPU path multiplies together.

One batched product beats a product for each expert: it is one call, and each thread takes whole
experts, so the threads meet only once. But all its experts need the same number of rows, and must
be evenly spaced in the stack. Neighbours are, and so are any two. Costs here are in rows.
"""

import math
from typing import Literal, NamedTuple

Product = Literal["bmm", "grouped_mm"]

_CALL_WORK = 1 << 21  # the multiply-adds that take as long as the calls for one more run
_READING = 20  # rows: what reading an expert's weights costs, even if it has no rows
_IN_TORCHS_LOOP = 0.25  # calls: what one expert costs in `grouped_mm`
_FOR_RUNS = 4  # calls: what it costs to lay out runs at all
_WITH_WHOLE_EXPERTS = 0.7  # the share of its time that a product takes if no threads split it
_SMALL = 32  # an expert is small if a call costs as much as this many rows


class Run(NamedTuple):
    """Experts that share one product. Each is padded to `rows`, and some may be idle."""

    experts: range
    rows: int


def one_by_one(counts: list[int]) -> list[Run]:
    return [Run(range(e, e + 1), count) for e, count in enumerate(counts) if count]


def one_product(counts: list[int], row_work: int, most_rows: int, threads: int) -> Product | None:
    """The quicker product for all experts at once, or None if they are better taken in runs."""
    call, total, n_busy = _CALL_WORK / row_work, sum(counts), len(counts) - counts.count(0)
    if total > most_rows:
        return None
    unpadded, padded = total + n_busy * _READING, len(counts) * max(counts)
    in_loop = unpadded + n_busy * _IN_TORCHS_LOOP * call
    share = _WITH_WHOLE_EXPERTS if threads > 1 else 1
    in_batch = share * (padded + len(counts) * _READING) + call if padded <= most_rows else math.inf
    # Only large experts gain from pairs, and only on two threads.
    may_pair = threads == 2 and call < _SMALL
    if may_pair and share * unpadded + (_FOR_RUNS + n_busy) * call < min(in_loop, in_batch):
        return None
    return "bmm" if in_batch < in_loop else "grouped_mm"


def of_neighbours(counts: list[int], row_work: int, most_rows: int) -> list[Run]:
    """`batched` without the pairs, and only for small experts."""
    if _CALL_WORK / row_work < _SMALL:
        return one_by_one(counts)
    runs = []
    for run in batched(counts, row_work, most_rows, threads=2):
        apart = [Run(range(e, e + 1), counts[e]) for e in run.experts]
        runs += [run] if run.experts.step == 1 else apart
    return runs


def batched(counts: list[int], row_work: int, most_rows: int, threads: int) -> list[Run]:
    """Runs of neighbours around the busiest experts, and pairs among those that are left.

    `row_work` is an expert's multiply-adds for one row. Only a lone expert exceeds `most_rows`.
    """
    call = _CALL_WORK / row_work
    most = _most_rows_of_a_neighbour(counts, call, threads)
    runs, alone, start = [], [], 0
    for stop in [*(e for e, count in enumerate(counts) if count > most), len(counts)]:
        if start < stop:
            for run in _neighbours(counts, range(start, stop), most_rows):
                if len(run.experts) > 1:
                    runs.append(run)
                else:
                    alone.append(run.experts[0])
        if stop < len(counts):
            alone.append(stop)
        start = stop + 1

    alone.sort(key=counts.__getitem__)
    while alone:
        first = last = alone.pop()
        rows = counts[first]
        # Two large experts would leave a third thread idle.
        may_pair = alone and 2 * rows <= most_rows and (threads <= 2 or rows <= call)
        if may_pair and rows - counts[alone[-1]] <= call + 2 * _cost_of_sharing(rows, threads):
            first, last = sorted((first, alone.pop()))
        runs.append(Run(range(first, last + 1, last - first or 1), rows))
    return runs


def _most_rows_of_a_neighbour(counts: list[int], call: float, threads: int) -> int:
    """Taking out the busiest expert saves padding in all the others, and cuts their run in two."""
    busy = sorted(filter(None, counts), reverse=True)
    if not busy:
        return 0
    total, n_idle = sum(busy), len(counts) - len(busy)
    apart = call / 2 if threads <= 2 else call + _cost_of_sharing(total // len(busy), threads)
    best, least, spent = 0, total + len(busy) * apart, call + n_idle * _READING
    for n_out, count in enumerate(busy):
        if spent >= least:
            break
        if (cost := spent + (len(counts) - n_out) * count) < least:
            best, least = count, cost
        spent += count + apart + call
    return best


def _cost_of_sharing(rows: int, threads: int) -> int:
    """What the threads lose when they split one expert's product among them."""
    return min(rows // 8 + 1, 8) if threads > 1 else 0


def _neighbours(counts: list[int], experts: range, most_rows: int) -> list[Run]:
    """As few runs as fit, without idle experts at their ends."""
    rows = max(counts[experts.start : experts.stop])
    if not rows:
        return []
    length, runs = most_rows // rows // 2 * 2 or 1, []
    for first in experts[::length]:
        busy = [e for e in range(first, min(first + length, experts.stop)) if counts[e]]
        if busy:
            first, stop = busy[0], busy[-1] + 1
            runs.append(Run(range(first, stop), max(counts[first:stop])))
    return runs
