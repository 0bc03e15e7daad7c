"""Train one model in Lightning on four tasks, whose rows share their batches.

The data comes with scikit-learn. A row has an image, a table's measurements, or both:

    digits    an image, and for half of the rows the ink in each of its 8 columns   10 classes
    wine      13 measurements                                                        3 classes
    cancer    30 measurements                                                        2 classes
    diabetes  10 measurements                                                        a number
"""

import argparse
from typing import Any, NamedTuple

import lightning
import torch
from sklearn import datasets
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader
from torchmetrics import Accuracy, R2Score

from flowroute import Switch
from flowroute.routers import InputRouter

WIDTHS = {"digits": 10, "wine": 3, "cancer": 2, "diabetes": 1}
N_FIELDS = 8 + 13 + 30 + 10


class Row(NamedTuple):
    task: str
    image: Tensor | None  # [8, 8]
    fields: Tensor  # [measurements, 2]: each has its field's number and its value
    target: float


def load_rows() -> tuple[list[Row], list[Row]]:
    """For training and for validation. The training rows alone set the scale of the numbers."""
    loaders = datasets.load_digits, datasets.load_wine, datasets.load_breast_cancer
    train: list[Row] = []
    held: list[Row] = []
    first_field = 0
    for task, load in zip(WIDTHS, [*loaders, datasets.load_diabetes], strict=True):
        x, y = (torch.tensor(part, dtype=torch.float32) for part in load(return_X_y=True))
        is_held = torch.randperm(len(x)) < len(x) // 4
        images = x.view(-1, 8, 8) / 16 if task == "digits" else None
        x = x if images is None else images.sum(1)
        x = (x - x[~is_held].mean(0)) / x[~is_held].std(0)
        y = (y - y[~is_held].mean()) / y[~is_held].std() if WIDTHS[task] == 1 else y
        numbers = torch.arange(x.shape[1]) + first_field
        first_field += x.shape[1]
        for n in range(len(x)):
            fields = torch.stack([numbers, x[n]], 1)[: 0 if task == "digits" and n % 2 else None]
            row = Row(task, None if images is None else images[n], fields, float(y[n]))
            (held if is_held[n] else train).append(row)
    return train, held


def collate(rows: list[Row]) -> dict[str, Any]:
    """Nothing is padded: the images stay a list with gaps, and the fields are a jagged tensor."""
    return {
        "task": [row.task for row in rows],
        "images": [row.image for row in rows],
        "fields": torch.nested.nested_tensor([row.fields for row in rows], layout=torch.jagged),
        "targets": torch.tensor([row.target for row in rows]),
    }


class Missing(nn.Module):
    """A learned vector for each row that lacks a modality."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.vector = nn.Parameter(torch.zeros(dim))

    def forward(self, rows: Any) -> Tensor:
        return self.vector.expand(len(rows), -1)


class ImageEncoder(nn.Sequential):
    def __init__(self, dim: int) -> None:
        super().__init__(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 36, dim))

    def forward(self, images: list[Tensor]) -> Any:
        return super().forward(torch.stack(images)[:, None])


class FieldEncoder(nn.EmbeddingBag):
    """The sum over a row's measurements of each value times its field's vector."""

    def __init__(self, dim: int) -> None:
        super().__init__(N_FIELDS, dim, mode="sum", include_last_offset=True)
        nn.init.normal_(self.weight, std=0.1)

    def forward(self, fields: Any) -> Tensor:  # type: ignore[override]
        numbers, values = fields.values().unbind(1)
        return super().forward(numbers.long(), fields.offsets(), values)


class Head(nn.Linear):
    """Returns its own loss, with the predictions and the targets for its metric."""

    def forward(self, x: Tensor, targets: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        out = super().forward(x)
        if self.out_features == 1:
            return functional.mse_loss(out[:, 0], targets), out[:, 0], targets
        return functional.cross_entropy(out, targets.long()), out, targets.long()


def has_image(images: list[Tensor | None]) -> list[bool]:
    return [image is not None for image in images]


def has_fields(fields: Any) -> Any:
    return fields.offsets().diff() > 0


class FourTasks(lightning.LightningModule):
    def __init__(self, dim: int = 64) -> None:
        super().__init__()
        self.images = Switch(has_image, [Missing(dim), ImageEncoder(dim)])
        self.fields = Switch(has_fields, [Missing(dim), FieldEncoder(dim)])
        self.trunk = nn.Sequential(nn.ReLU(), nn.Dropout(0.2), nn.Linear(dim, dim), nn.ReLU())
        heads = {task: Head(dim, width) for task, width in WIDTHS.items()}
        self.heads = Switch(InputRouter("task"), heads, per_row=["targets"], combine=False)
        self.metrics = nn.ModuleDict(
            {
                k: Accuracy("multiclass", num_classes=n) if n > 1 else R2Score()
                for k, n in WIDTHS.items()
            }
        )

    def forward(self, batch: dict[str, Any]) -> Any:
        """`{task: (rows, (loss, predictions, targets))}`, for the tasks that the batch has."""
        x = self.trunk(self.images(batch["images"]) + self.fields(batch["fields"]))
        return self.heads(x, task=batch["task"], targets=batch["targets"])

    def training_step(self, batch: dict[str, Any]) -> Tensor:
        """A task's loss counts by its rows, so one row of a rare task does not weigh as many."""
        losses = [len(rows) * loss for rows, (loss, *_) in self(batch).values()]
        return torch.stack(losses).sum() / len(batch["task"])

    def validation_step(self, batch: dict[str, Any]) -> None:
        for task, (rows, (loss, predictions, targets)) in self(batch).items():
            metric: Any = self.metrics[task]
            metric.update(predictions, targets)
            self.log(f"{task}/loss", loss, batch_size=len(rows))
            self.log(
                f"{task}/{'accuracy' if WIDTHS[task] > 1 else 'r2'}", metric, batch_size=len(rows)
            )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3, weight_decay=0.1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--quick", dest="epochs", action="store_const", const=3, help="3 epochs")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    lightning.seed_everything(args.seed)
    train: Any
    held: Any
    train, held = load_rows()
    trainer = lightning.Trainer(
        devices=1, max_epochs=args.epochs, logger=False, enable_checkpointing=False
    )
    loaders = (
        DataLoader(train, 64, True, collate_fn=collate),
        DataLoader(held, 256, collate_fn=collate),
    )
    trainer.fit(FourTasks(), *loaders)
    for key, value in sorted(trainer.callback_metrics.items()):
        print(f"{key}: {value:.3f}")


if __name__ == "__main__":
    main()
