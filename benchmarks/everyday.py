"""Several gates, `.map`, and a switch on lists and jagged tensors, beside the same by hand."""

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from flowroute import FlowBuilder, Rows, Switch
from flowroute.routers import InputRouter, SoftmaxGate

from .timing import describe, interleave, ratio

CPU = torch.device("cpu")
Pair = tuple[str, Callable[[], Any], Callable[[], Any]]  # a name, ours, and the other


def mlp(dim: int) -> nn.Module:
    return nn.Sequential(nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, dim))


def gates(rows: int, dim: int) -> Iterator[Pair]:
    experts, x = [mlp(dim) for _ in range(8)], torch.randn(rows, dim)
    routers = {task: SoftmaxGate(dim, 8) for task in "abc"}
    shared = FlowBuilder().gate(routers, experts).merge("add").build()
    apart = [FlowBuilder().gate(router, experts).build() for router in routers.values()]

    def by_hand() -> Any:
        outputs = torch.stack([expert(x) for expert in experts], 1)
        weights = [(x @ router.weight.T).softmax(1) for router in routers.values()]
        return sum((weight[:, None] @ outputs)[:, 0] for weight in weights)

    yield (
        "3 gates on 8 experts / a gate for each",
        lambda: shared(x),
        lambda: sum(f(x) for f in apart),
    )
    yield "3 gates on 8 experts / MMoE by hand", lambda: shared(x), by_hand


def slices(rows: int, dim: int) -> Iterator[Pair]:
    module, x = mlp(dim), torch.randn(rows // 8, 8, dim)
    flow = FlowBuilder().map(module).build()
    looped = lambda: torch.stack([module(part) for part in x.unbind(1)], 1)  # noqa: E731
    yield "`.map` over 8 slices / a loop", lambda: flow(x), looped


def ragged(rows: int, dim: int) -> Iterator[Pair]:
    """Each of four tasks takes the mean of its own MLP over a row's 1 to 8 tokens."""
    mlps, task = [mlp(dim) for _ in range(4)], torch.arange(rows)[torch.randperm(rows)] % 4
    entries = [torch.randn(int(n), dim) for n in torch.randint(1, 9, (rows,))]
    jagged = torch.nested.nested_tensor(entries, layout=torch.jagged)

    def pooled(module: nn.Module, own: Any) -> Tensor:
        if isinstance(own, list):
            tokens, lengths = torch.cat(own), torch.tensor([len(x) for x in own])
        else:
            tokens, lengths = own.values(), own.offsets().diff()
        return torch.segment_reduce(module(tokens), "mean", lengths=lengths)

    switch = Switch(InputRouter("task"), [functools.partial(pooled, x) for x in mlps])

    def by_hand(own: Sequence[Tensor]) -> Tensor:
        out = torch.zeros(rows, dim)
        for number, module in enumerate(mlps):
            index = (task == number).nonzero()[:, 0]
            out[index] = pooled(module, [own[n] for n in index.tolist()])
        return out

    yield "A list / by hand", lambda: switch(entries, task=task), lambda: by_hand(entries)
    yield "`Rows` / by hand", lambda: switch(Rows(entries), task=task), lambda: by_hand(entries)
    unbound = lambda: by_hand(jagged.unbind())  # noqa: E731
    yield "A jagged tensor / by hand", lambda: switch(jagged, task=task), unbound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1, help="per measurement")
    seconds = parser.parse_args().seconds
    torch.manual_seed(0)

    print(describe(CPU), end="\n\n")
    print("| Ours / the other | Rows, width | The other | Inference | Training |")
    print("| --- | --- | --- | --- | --- |")
    for case in (gates, slices, ragged):
        for rows, dim in ((32, 32), (1024, 256)):
            for name, ours, other in case(rows, dim):
                torch.testing.assert_close(ours(), other())
                pair = {"ours": ours, "other": other}
                with torch.no_grad():
                    forward = interleave(pair, seconds, CPU)
                steps = {k: lambda call=call: call().sum().backward() for k, call in pair.items()}
                both = interleave(steps, seconds, CPU)
                ratios = " | ".join(f"{ratio(x, 'ours', 'other'):.2f}" for x in (forward, both))
                base = statistics.median(forward["other"]) * 1e3
                print(f"| {name} | {rows}, {dim} | {base:.2f} ms | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
