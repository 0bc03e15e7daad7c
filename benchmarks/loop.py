"""A loop whose rows need 2 of 16 steps on average, beside two that a user would write by hand."""

import argparse
import functools
import statistics
from collections.abc import Callable

import torch
from torch import Tensor, nn

from flowroute import Loop

from .timing import describe, interleave, ratio

MAX_STEPS = 16
CASES = ((4096, 256, 1024), (1024, 512, 2048), (256, 64, 256))  # rows, width, hidden

State = tuple[Tensor, Tensor]  # the features, and the steps that each row still needs


class Body(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, state: State) -> State:
        x, needed = state
        return x + self.mlp(x), needed - 1


def all_rows(body: Body, state: State) -> Tensor:
    """Every row takes every step, and those that are done keep their value."""
    x, needed = state
    for _ in range(MAX_STEPS):
        is_active = needed[:, None] > 0
        new, needed = body((x, needed))
        x = torch.where(is_active, new, x)
    return x


def masked(body: Body, state: State) -> Tensor:
    """Each step picks the active rows out of the whole batch, and puts them back."""
    x, needed = state
    for step in range(MAX_STEPS):
        (rows,) = (needed > step).nonzero(as_tuple=True)
        if not len(rows):
            break
        x = x.index_copy(0, rows, body((x[rows], needed[rows]))[0])
    return x


def measure(case: tuple[int, int, int], device: torch.device, seconds: float) -> None:
    rows, width, hidden = case
    body = Body(width, hidden).to(device)
    loop = Loop(body, until=lambda state: state[1] <= 0, max_steps=MAX_STEPS)
    # Half of the rows stop at each step, and one goes all the way, so no contender ends early.
    needed = torch.empty(rows).geometric_(0.5).long().clamp(max=MAX_STEPS)
    needed[0] = MAX_STEPS
    state = torch.randn(rows, width, device=device), needed.to(device)
    forwards: dict[str, Callable[[], Tensor]] = {
        "loop": lambda: loop(state)[0],
        "all rows": functools.partial(all_rows, body, state),
        "masked": functools.partial(masked, body, state),
    }
    with torch.no_grad():
        for forward in forwards.values():
            torch.testing.assert_close(forward(), forwards["loop"](), rtol=1e-3, atol=1e-3)
        inference = interleave(forwards, seconds, device)
    steps = {name: functools.partial(train, forward) for name, forward in forwards.items()}
    training = interleave(steps, seconds, device, body.zero_grad)
    cells = [f"{rows}, {width}, {hidden}", f"{needed.double().mean():.2f}"]
    cells.append(
        " / ".join(f"{statistics.median(x['loop']) * 1e3:.0f}" for x in (training, inference))
    )
    for name in ("all rows", "masked"):
        cells.append(" / ".join(f"{ratio(x, name, 'loop'):.2f}" for x in (training, inference)))
    print(f"| {' | '.join(cells)} |", flush=True)


def train(forward: Callable[[], Tensor]) -> None:
    forward().sum().backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="per measurement")
    parser.add_argument("--device", type=torch.device, default="cpu")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    print(describe(arguments.device), "Each cell is training / inference.", sep="\n", end="\n\n")
    print("| rows, width, hidden | mean steps | Loop, ms | all rows / Loop | masked / Loop |")
    print("| --- | --- | --- | --- | --- |")
    for case in CASES:
        measure(case, arguments.device, arguments.seconds)


if __name__ == "__main__":
    main()
