"""A mixture of experts on handwritten digits: a `Flow` subclass in a plain training loop.

train_lightning.py trains the same model in Lightning.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from tqdm import trange

from flowroute import Flow, FlowBuilder, MoE, record, update_routers

Loader = DataLoader[tuple[Tensor, ...]]


class DigitNet(Flow):
    """Maps 64 pixels to 10 logits. Each image runs two of the experts."""

    def __init__(self, width: int = 64, n_experts: int = 8) -> None:
        super().__init__(
            FlowBuilder(nn.Linear(64, width))
            .also(MoE(width, 2 * width, n_experts, k=2, bias_rate=1e-3), name="moe")
            .through(nn.Linear(width, 10), name="head")
        )

    def accuracy(self, images: Tensor, labels: Tensor) -> Tensor:
        logits: Tensor = self(images)
        return (logits.argmax(-1) == labels).float().mean()


def make_loaders(seed: int, batch_size: int = 64) -> tuple[Loader, Loader]:
    """Four fifths of the digits in shuffled batches, and the held-out fifth as one batch."""
    generator = torch.Generator().manual_seed(seed)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    digits = TensorDataset(images.float() / 16, labels)
    training, held_out = random_split(digits, [0.8, 0.2], generator)
    shuffled = DataLoader(training, batch_size, shuffle=True, generator=generator)
    return shuffled, DataLoader(held_out, len(held_out))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--quick", dest="epochs", action="store_const", const=2, help="2 epochs")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    training, held_out = make_loaders(args.seed)
    model = DigitNet()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    for _ in (progress := trange(args.epochs, desc="training", unit="epoch")):
        for images, labels in training:
            with record(model) as rec:
                loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            (loss + rec.aux_loss).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            update_routers(model, rec)  # raises the router's bias for the underused experts
        progress.set_postfix(loss=f"{loss.item():.3f}", imbalance=f"{rec['moe'].imbalance:.2f}")

    model.eval()
    with torch.no_grad(), record(model) as rec:
        accuracy = model.accuracy(*next(iter(held_out)))
    print(f"accuracy: {accuracy:.3f}")
    print(f"imbalance: {rec['moe'].imbalance:.3f}")
    print(f"entropy: {rec['moe'].entropy:.3f}")
    print(f"rows per expert: {rec['moe'].counts.tolist()}")


if __name__ == "__main__":
    main()
