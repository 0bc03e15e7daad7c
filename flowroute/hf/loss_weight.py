"""The weight that a Trainer gives each micro-batch's loss, which the routers' losses get too.

A Trainer passes most models the number of labels in the whole step, and trusts them to divide by
it. Many ignore it, such as T5, BERT, BART and the classifiers. Their losses are then summed, and
not averaged, over the micro-batches and the ranks.
"""

from typing import Any

import torch

from ..errors import FlowError
from ..patterns.contributions import evaluating

_LABELS = ("labels", "shift_labels")


def sums_losses(trainer: Any, inputs: Any) -> bool | None:
    """Where that is in doubt, it computes the loss of `inputs` twice, with different counts.

    None if the model can't be evaluated until it has trained, as one that lacks its cutoffs.
    """
    from transformers import Trainer  # slow to import, and loaded by now

    if (
        trainer.args.gradient_accumulation_steps * trainer.args.world_size == 1
        or not trainer.model_accepts_loss_kwargs
        or "labels" not in inputs  # so there is no count, and the Trainer averages
        # The user's own code decides on the scale.
        or type(trainer).compute_loss is not Trainer.compute_loss
        or type(trainer).training_step is not Trainer.training_step
        or trainer.compute_loss_func is not None
        or getattr(trainer, "loss_is_scaled_for_ga", None) is not None
    ):
        return False
    # No label is ignored, or a batch might have no loss to divide.
    inputs = {
        name: x.clamp(min=0) if name in _LABELS and isinstance(x, torch.Tensor) else x
        for name, x in inputs.items()
    }
    try:
        with torch.no_grad(), evaluating(trainer.model):
            of_one, of_many = (
                float(trainer.compute_loss(trainer.model, dict(inputs), num_items_in_batch=count))
                for count in torch.tensor([1, 1000], device=trainer.args.device)
            )
    except FlowError:
        return None
    return abs(of_one) < 2 * abs(of_many)


def weight_of_micro_batch(trainer: Any, is_summed: bool | None) -> float:
    if not is_summed:
        return float(1 / trainer.current_gradient_accumulation_steps)
    return float(trainer.args.world_size if trainer.args.average_tokens_across_devices else 1)
