"""What RoutingCallback logs, who gets it, and what a checkpoint keeps."""

import json
import warnings

import pytest
import torch
import transformers

from flowroute import FlowError, record
from flowroute.hf import RoutingCallback

from .training import assert_same, batches, llama, mask_of, plain_loop, trainer_for

DATA, PATH = batches(6), "model.layers.1.mlp.moe"


class Listener(transformers.TrainerCallback):
    """As the integrations, which get each log through `on_log`."""

    def __init__(self):
        self.logs = []

    def on_log(self, args, state, control, logs, **kwargs):
        self.logs.append(logs | {"step": state.global_step})


def figures_of(records):
    entries = [rec[PATH] for rec in records]
    counts = sum(entry.counts for entry in entries).double()
    entropy = sum(x.entropy * int(x.counts.sum()) for x in entries) / float(counts.sum())
    return {f"load/{n}": float(x) for n, x in enumerate(counts / counts.sum())} | {
        "dropped": 0.0,
        "imbalance": float(counts.max() / counts.mean()),
        "entropy": entropy,
        "loss/balance": sum(x.losses["balance"].item() for x in entries) / len(entries),
    }


def logged(log, prefix=f"routing/{PATH}/"):
    return {key.removeprefix(prefix): x for key, x in log.items() if key.startswith(prefix)}


@torch.no_grad()
def evaluated(model, data):
    records = []
    for batch in data:
        with record(model.eval(), valid=mask_of(batch)) as rec:
            model(**batch)
        records.append(rec)
    return pytest.approx(figures_of(records), abs=1e-5)


def test_a_log_covers_the_steps_since_the_last_one_and_the_summary_has_the_rest(tmp_path):
    trainer = trainer_for(llama(), DATA, tmp_path, gradient_accumulation_steps=2, logging_steps=2)
    result = trainer.train()
    steps = plain_loop(llama(), DATA, size=2)
    first, summary = trainer.state.log_history
    assert logged(first) == pytest.approx(figures_of(steps[0] + steps[1]), abs=1e-5)
    assert logged(summary) == pytest.approx(figures_of(steps[2]), abs=1e-5)
    assert not logged(result.metrics)


@pytest.mark.parametrize("disable_tqdm", [False, True])
def test_callbacks_in_any_order_get_the_figures_and_the_console_does_not(
    tmp_path, capsys, disable_tqdm
):
    before, after = Listener(), Listener()
    more = {"callbacks": [before, RoutingCallback(), after], "eval_dataset": DATA[:1]}
    options = {"logging_steps": 1, "eval_strategy": "epoch", "disable_tqdm": disable_tqdm}
    trainer = trainer_for(llama(), DATA, tmp_path, with_=more, **options)
    trainer.train()
    assert before.logs == after.logs == trainer.state.log_history
    assert [bool(logged(log)) for log in before.logs] == [True, True, False, False]
    assert logged(before.logs[2], f"eval_routing/{PATH}/") == evaluated(trainer.model, DATA[:1])
    printed = "".join(capsys.readouterr())
    assert "eval_loss" in printed
    assert "routing/" not in printed


def test_evaluate_and_predict_return_the_figures_of_each_dataset(tmp_path):
    trainer = trainer_for(llama(), DATA, tmp_path)
    metrics = trainer.evaluate({"a": DATA[:2], "b": DATA[2:]}) | trainer.predict(DATA).metrics
    for prefix, data in {"eval_a": DATA[:2], "eval_b": DATA[2:], "test": DATA}.items():
        assert logged(metrics, f"{prefix}_routing/{PATH}/") == evaluated(trainer.model, data)


def test_an_evaluation_changes_no_weight_and_may_choose_the_best_checkpoint(tmp_path):
    model, expected, key = llama(), llama(), f"eval_routing/{PATH}/imbalance"
    options = {"eval_strategy": "steps", "eval_steps": 1, "eval_on_start": True}
    options |= {"metric_for_best_model": key, "greater_is_better": False}
    trainer = trainer_for(model, DATA, tmp_path, with_={"eval_dataset": DATA[:2]}, **options)
    trainer.train()
    plain_loop(expected, DATA)
    assert_same(model, expected)
    assert trainer.state.best_metric == min(log[key] for log in trainer.state.log_history[1:3])


def with_a_dead_expert(folder, dead_after=3, **options):
    model = llama(bias_rate=1e-4)
    model.get_submodule(PATH).router.balance_bias[2] = -10
    more = {"callbacks": [RoutingCallback(dead_after)]}
    options |= {"gradient_accumulation_steps": 1, "logging_steps": 1}
    return trainer_for(model, DATA[:4], folder, with_=more, **options)


def dead_warnings(trainer, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train(**options)
    return [str(x.message) for x in caught if f"{PATH}' has" in str(x.message)]


@pytest.mark.parametrize("restores", [False, True])
def test_a_resumed_run_has_the_same_weights_and_warns_of_a_dead_branch_once(tmp_path, restores):
    whole = with_a_dead_expert(tmp_path, save_strategy="steps", save_steps=1)
    warning = (
        f"Switch '{PATH}' has 1 dead branch, with no row for 3 steps: 2. Raise balance_coef, or "
        "set a bias_rate."
    )
    assert dead_warnings(whole) == [warning]
    for step, expected in {2: [warning], 3: []}.items():
        resumed = with_a_dead_expert(tmp_path, restore_callback_states_from_checkpoint=restores)
        folder = str(tmp_path / f"checkpoint-{step}")
        assert dead_warnings(resumed, resume_from_checkpoint=folder) == expected
        assert_same(resumed.model, whole.model, atol=0)


def test_a_checkpoint_from_a_run_without_the_callback_resumes_and_saves(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 2, "dead_after": None}
    assert not dead_warnings(with_a_dead_expert(tmp_path, **options))
    file = tmp_path / "checkpoint-2" / "trainer_state.json"
    state = json.loads(file.read_text())
    del state["stateful_callbacks"]["RoutingCallback"]
    file.write_text(json.dumps(state))
    resumed = with_a_dead_expert(tmp_path, **options)
    assert resumed.train(resume_from_checkpoint=str(file.parent)).global_step == 4


def test_dead_after_must_be_a_number_of_steps():
    with pytest.raises(FlowError, match="dead_after"):
        RoutingCallback(dead_after=0)
