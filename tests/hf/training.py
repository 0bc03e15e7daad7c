"""Tiny models, a Trainer, and the plain loop that it must equal."""

import copy
import functools

import torch
import transformers
from torch.nn.functional import cross_entropy

from flowroute import patterns, record, update_routers
from flowroute.hf import RoutingCallback, convert

VOCAB, LENGTH, RATE = 19, 6, 0.2
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}


def dense_llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


@functools.cache  # upcycling takes longer than the training
def _upcycled_llama(balance_coef, bias_rate):
    torch.manual_seed(0)
    model = dense_llama()
    patterns.upcycle(model, 4, balance_coef=balance_coef, bias_rate=bias_rate)
    with torch.no_grad():  # equal experts would give the routers no gradient from the task
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model


def llama(balance_coef=0.5, bias_rate=0.01):
    model = copy.deepcopy(_upcycled_llama(balance_coef, bias_rate))
    torch.manual_seed(0)  # whether or not the model was cached
    return model


def classifier():
    base = llama().model
    config = transformers.LlamaConfig(**SIZES, pad_token_id=0)
    model = transformers.LlamaForSequenceClassification(config)
    model.model = base
    return model


def with_classes(data):
    return [batch | {"labels": torch.tensor([0, 1, 0])} for batch in data]


def mixtral(**options):
    torch.manual_seed(0)
    options = {"num_local_experts": 4, "router_aux_loss_coef": 0.5, "pad_token_id": 0} | options
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES | options))
    convert(model)
    return model


def batches(n):
    """Each has another amount of padding."""
    generator, found = torch.Generator().manual_seed(1), []
    for number in range(n):
        ids = torch.randint(3, VOCAB, (3, LENGTH), generator=generator)
        mask = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [2 + number % 4], [3]])).long()
        labels = ids.masked_fill(mask == 0, -100)
        found.append({"input_ids": ids * mask, "attention_mask": mask, "labels": labels})
    return found


def only(items):
    return dict(items[0])


def trainer_for(model, data, folder, cls=transformers.Trainer, with_=None, **options):
    """One item of `data` is one micro-batch. `with_` has further arguments of the Trainer."""
    settings = {
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 1,
        "gradient_accumulation_steps": 3,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "optim": "sgd",
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "use_cpu": True,
        "remove_unused_columns": False,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
    }
    args = transformers.TrainingArguments(str(folder), **settings | options)
    more = {"callbacks": [RoutingCallback()]} | (with_ or {})
    trainer = cls(model, args, train_dataset=data, data_collator=only, **more)
    trainer.accelerator.free_memory = lambda: None  # its garbage collection is half of a run's time
    return trainer


def logits_of(model, batch):
    return model(**{key: x for key, x in batch.items() if key != "labels"}).logits


def summed_loss(logits, labels):
    return cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")


def n_targets(group):
    return sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in group)


def by_tokens(model, batch, group):
    """Divided by the number of micro-batches, these add up to the mean over the step's tokens."""
    return summed_loss(logits_of(model, batch), batch["labels"]) * len(group) / n_targets(group)


def by_batches(model, batch, group):
    return by_tokens(model, batch, [batch])


def with_own_loss(model, batch, group):
    output = model(batch["input_ids"], batch["attention_mask"], output_router_logits=True)
    task = summed_loss(output.logits, batch["labels"]) * len(group) / n_targets(group)
    return task + model.router_aux_loss_coef * output.aux_loss


def mask_of(batch):
    return batch.get("attention_mask")


def plain_step(model, groups, task=by_tokens, valid=mask_of):
    """One optimizer step on the sum of the groups' mean losses. It returns the records."""
    optimizer, records = torch.optim.SGD(model.train().parameters(), RATE), []
    for group in groups:
        for batch in group:
            with record(model, valid=valid(batch)) as rec:
                loss = task(model, batch, group)
            ((loss + rec.aux_loss) / len(group)).backward()
            records.append(rec)
    optimizer.step()
    update_routers(model, *records, group="local")
    optimizer.zero_grad()
    return records


def plain_loop(model, data, task=by_tokens, valid=mask_of, size=3):
    """Trains `model`, and returns each step's records."""
    return [plain_step(model, [data[n : n + size]], task, valid) for n in range(0, len(data), size)]


def assert_same(state, model, atol=2e-6):
    """The parameters and the biases."""
    state = state.state_dict() if isinstance(state, torch.nn.Module) else state
    torch.testing.assert_close(state, model.state_dict(), atol=atol, rtol=0)
