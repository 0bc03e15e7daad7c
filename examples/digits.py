"""Send easy digits to a cheap branch and hard ones to a costly branch, and measure the saving."""

import argparse
import copy
import statistics
import time

import torch
from einops.layers.torch import Rearrange
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode
from tqdm import trange

from flowroute import Flow, FlowBuilder, record
from flowroute.routers import FixedRouter


class Doubt(nn.Module):
    """Sends a row to branch 1 if the confidence of its first guess is below `sure`."""

    def __init__(self, sure: float) -> None:
        super().__init__()
        self.sure = sure

    def forward(self, pixels: Tensor, guess: Tensor) -> Tensor:
        return guess.softmax(-1).amax(-1) < self.sure


def keep_guess(pixels: Tensor, guess: Tensor) -> Tensor:
    return guess


def conv(channels_in: int, channels_out: int) -> nn.Module:
    layer = nn.Conv2d(channels_in, channels_out, 3, padding=1)
    return nn.Sequential(layer, nn.GroupNorm(4, channels_out), nn.ReLU())


def make_flow(sure: float) -> Flow:
    """A small MLP classifies every image. A CNN runs only on the images that leave it unsure."""
    mlp = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    cnn = nn.Sequential(
        Rearrange("rows (h w) -> rows 1 h w", h=8),
        conv(1, 32),
        conv(32, 32),
        nn.MaxPool2d(2),
        conv(32, 64),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(64 * 4 * 4, 10),
    )
    return (
        FlowBuilder()
        .input("pixels", shape=(None, 64))
        .fork(mlp, name="guess")
        .switch(Doubt(sure), {"cheap": keep_guess, "costly": cnn}, per_row=["guess"], name="pick")
        .using("guess")
        .output("logits")
        .output("guess", "guess")
        .build()
    )


def always_costly(flow: Flow) -> Flow:
    """A copy of the flow, with a router that sends every image to the CNN."""
    twin = copy.deepcopy(flow)
    twin.get_submodule("pick").router = FixedRouter("costly")
    return twin


def train(flow: Flow, pixels: Tensor, labels: Tensor, epochs: int) -> None:
    """The CNN trains on every image for half of the epochs, then only on the images it gets."""
    switch, batch_size = flow.get_submodule("pick"), 64
    router = switch.router
    optimizer = torch.optim.AdamW(flow.parameters())
    steps = epochs * -(-len(labels) // batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
    for epoch in (progress := trange(epochs, desc="training", unit="epoch")):
        switch.router = FixedRouter("costly") if epoch < epochs // 2 else router
        with record(flow) as rec:
            for rows in torch.randperm(len(labels)).split(batch_size):
                out = flow(pixels[rows] + 0.1 * torch.randn(len(rows), 64))
                loss = cross_entropy(out["logits"], labels[rows])
                loss = loss + cross_entropy(out["guess"], labels[rows])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
        costly_share = rec["pick"].counts[1] / len(labels)
        progress.set_postfix(loss=f"{loss.item():.3f}", costly=f"{costly_share:.0%}")


@torch.no_grad()
def report(models: dict[str, Flow], pixels: Tensor, labels: Tensor) -> None:
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(25):  # the models take turns, so that a busy machine slows both alike
        for name, model in models.items():
            start = time.perf_counter()
            model(pixels)
            times[name].append(time.perf_counter() - start)

    line = "{:<14}{:>10}{:>12}{:>13}{:>14}{:>11}".format
    print(f"\nOn {len(labels)} held-out images:\n")
    print(line("", "accuracy", "cheap rows", "costly rows", "MFLOPs/image", "time"))
    costs = []
    for name, model in models.items():
        with record(model) as rec, FlopCounterMode(display=False) as counter:
            accuracy = (model(pixels)["logits"].argmax(-1) == labels).float().mean()
        flops, seconds = counter.get_total_flops(), statistics.median(times[name])
        cells = f"{flops / len(labels) / 1e6:.2f}", f"{seconds * 1e3:.1f} ms"
        print(line(name, f"{accuracy:.2%}", *rec["pick"].counts.tolist(), *cells))
        costs.append((flops, seconds))
    flops_share, time_share = (routed / costly for routed, costly in zip(*costs, strict=True))
    print(f"\nRouting takes {flops_share:.0%} of the FLOPs and {time_share:.0%} of the time.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--quick", dest="epochs", action="store_const", const=4, help="4 epochs")
    parser.add_argument("--sure", type=float, default=0.9, help="confidence that skips the CNN")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    images, digits = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    parts = train_test_split(images, digits, test_size=0.3, stratify=digits, random_state=args.seed)
    train_pixels, test_pixels, train_labels, test_labels = map(torch.tensor, parts)

    flow = make_flow(args.sure)
    train(flow, train_pixels, train_labels, args.epochs)
    flow.eval()
    report({"routed": flow, "always costly": always_costly(flow)}, test_pixels, test_labels)


if __name__ == "__main__":
    main()
