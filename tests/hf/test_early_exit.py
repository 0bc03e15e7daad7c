import copy
import io
import json
import math
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from flowroute import Cascade, FlowError, calibrate, hf, patterns, record, summary
from flowroute.calibration import heads
from flowroute.routers import ThresholdHalting

from .classifiers import FAMILIES, batch_of, classifier, with_exits
from .models import tiny

each_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@each_family
def test_new_rows_keep_the_models_predictions_and_the_model_stays_as_it_was(family):
    model, new = classifier(family), batch_of(family, 3000)
    weights, own = copy.deepcopy(model.state_dict()), model(**new)
    fast = with_exits(family, model.train(), confidence=0.999)  # or one seed in 20 may fall short
    with record(fast) as rec:
        out = fast(**new)
    assert type(out) is type(own)
    assert 0.95 <= (out.logits.argmax(1) == own.logits.argmax(1)).float().mean() < 1
    depth = rec["cascade"].steps.float().mean().item() + 1
    assert depth == pytest.approx(fast.report.mean_depth, abs=0.15)
    assert depth < 2.7
    assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert_close(model(**new).logits, own.logits, rtol=0, atol=0)
    last = rec["cascade"].steps == 2
    assert_close(out.logits[last], own.logits[last])


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta"])
def test_a_row_gets_in_a_padded_batch_what_it_gets_alone(family, attention):
    model = classifier(family)
    model.set_attn_implementation(attention)
    fast, batch = with_exits(family, model), batch_of(family, 24)
    with record(fast) as rec:
        together = fast(**batch).logits
    assert rec["cascade"].counts.count_nonzero() > 1
    for row, length in enumerate(batch["attention_mask"].sum(1)):
        alone = {k: x[row : row + 1, :length] for k, x in batch.items() if k != "attention_mask"}
        assert_close(fast(**alone).logits[0], together[row], rtol=1e-4, atol=1e-4)


def test_later_layers_get_only_the_rows_that_stay_and_only_the_padding_that_those_need():
    fast, batch, seen = with_exits("bert"), batch_of("bert", 40), []
    with record(fast) as rec:
        fast(**batch)
    lengths, stays = batch["attention_mask"].sum(1), rec["cascade"].steps == 2
    keep = ~stays | (lengths < 10)
    fast.model.bert.encoder.layer[2].register_forward_pre_hook(lambda _, x: seen.append(x[0].shape))
    fast(**{name: x[keep] for name, x in batch.items()})
    assert lengths[keep].max() == 12
    assert seen == [((stays & keep).sum(), lengths[stays & keep].max(), 16)]


@pytest.mark.parametrize("options", [{}, {"chunk_size_feed_forward": 4}])
def test_with_its_exits_closed_it_is_the_model_for_any_mask(options):
    fast, batch = with_exits("bert", classifier("bert", **options)), batch_of("bert", 8)
    batch["attention_mask"] = (torch.rand(8, 12) < 0.7).float() * (torch.arange(12) < 10)
    batch["labels"] = torch.randint(3, (8,))
    fast.cascade.until.threshold = [math.inf] * 2
    assert_close(dict(fast(**batch)), dict(fast.model(**batch)))


@each_family
def test_the_last_layer_runs_its_mlp_on_the_first_token_alone(family):
    fast, batch, flops, logits = with_exits(family, after=[1]), batch_of(family, 8), [], []
    if family != "vit":
        batch["attention_mask"][0] = 1
        batch["attention_mask"][1] = torch.arange(12) > 3  # padded on the left
    fast.cascade.until.threshold = [math.inf]
    for model in (fast, fast.model):
        with FlopCounterMode(display=False) as counter:
            logits.append(model(**batch).logits)
        flops.append(counter.get_flop_counts()["Global"][torch.ops.aten.addmm])
    assert_close(*logits)
    n_others, mlp, exit_head = 4 if family == "vit" else 11, 2 * 2 * 16 * 8, 2 * 32 * 3
    assert flops[1] - flops[0] == 8 * (n_others * mlp - exit_head)


def test_a_last_layer_with_a_hook_is_called_whole():
    model, batch = classifier("distilbert"), batch_of("distilbert", 8)
    model.distilbert.transformer.layer[-1].register_forward_hook(lambda *x: x[-1] + x[-1][:, 1:2])
    fast = hf.early_exit(
        model, [batch_of("distilbert", 200)], agreement=0.5, after=[2], progress=False
    )
    fast.cascade.until.threshold, batch["attention_mask"][0] = [math.inf], 1
    assert_close(fast(**batch).logits, model(**batch).logits)


def test_it_takes_the_mask_by_position_and_may_be_made_in_inference_mode():
    model, batch = classifier("distilbert"), batch_of("distilbert", 20)
    with torch.inference_mode():
        fast = with_exits("distilbert", model)
    with torch.enable_grad():
        logits = fast(batch["input_ids"], batch["attention_mask"]).logits
    assert_close(logits, fast(**batch).logits)
    with pytest.raises(FlowError, match="as for several labels at once"):
        fast(**batch, labels=torch.ones(20, 3))


def test_a_vit_takes_its_input_by_position_and_at_another_size():
    fast, large = with_exits("vit"), torch.randn(5, 3, 6, 6).double()
    fast.cascade.until.threshold = [math.inf] * 2
    assert_close(*(x(large, interpolate_pos_encoding=True).logits for x in (fast, fast.model)))


def test_it_shows_progress_and_the_report_and_draws_no_random_numbers(capsys):
    model, batches = classifier("vit"), torch.randn(600, 3, 4, 4).split(100)
    state = torch.get_rng_state()
    fast = hf.early_exit(model, batches, agreement=0.9, after=[2])
    shown = capsys.readouterr().err
    assert "running the model" in shown
    assert str(fast.report) in shown
    assert (fast.report.depths, fast.report.n_rows) == ((2, 3), 300)
    assert fast.cascade.heads[0] is None
    labelled = [{"pixel_values": x, "labels": ["not read"]} for x in batches]
    again = hf.early_exit(model, labelled, agreement=0.9, after=[2], progress=False)
    assert again.report == fast.report
    assert capsys.readouterr().err == ""
    assert torch.equal(torch.get_rng_state(), state)


def test_the_report_follows_the_thresholds_or_goes():
    fast = with_exits("distilbert")
    strict = fast.report
    assert fast.set_agreement(0.8) == fast.report
    assert fast.report.mean_depth < strict.mean_depth
    assert fast.set_agreement(0.95) == strict
    report = calibrate(fast, [batch_of("distilbert", 600)], agreement=0.9)
    assert tuple(fast.cascade.until.threshold.tolist()) == report.thresholds
    assert fast.report == report
    fast.cascade.until.threshold = [0.5, 0.5]
    assert fast.report is None
    with pytest.raises(FlowError, match="thresholds have been changed"):
        fast.set_agreement(0.9)


def test_a_repeated_data_set_shows_no_more_than_one_copy_of_it():
    model, images = classifier("vit"), torch.randn(100, 3, 4, 4)
    with pytest.raises(FlowError, match="118 different rows, and there are 100"):
        hf.early_exit(model, [images] * 9, agreement=0.95, progress=False)
    report = hf.early_exit(model, [images] * 9, agreement=0.8, progress=False).report
    assert report.n_rows == 450
    with pytest.raises(FlowError, match="there were 5[01] different ones"):
        report.at(0.95)


def test_too_few_rows_are_refused_however_often_they_come():
    model, batch = classifier("bert"), batch_of("bert", 300)
    wider = {name: nn.functional.pad(x, (0, 2)) for name, x in batch.items()}
    for batches in ([batch], [batch, wider, batch]):
        with pytest.raises(FlowError, match="at least 598 different rows, and there are 300"):
            hf.early_exit(model, batches, progress=False)


@each_family
def test_a_saved_folder_gives_the_same_exits_and_the_stock_loader_refuses_it(family, tmp_path):
    fast, batch = with_exits(family, after=[2]), batch_of(family, 50)
    fast.save_pretrained(tmp_path)
    loaded = hf.from_pretrained(tmp_path)
    assert_close(loaded(**batch).logits, fast(**batch).logits)
    assert loaded.report == fast.report
    assert loaded.set_agreement(0.8) == fast.set_agreement(0.8)
    with pytest.raises(ValueError, match="flowroute.hf.from_pretrained"):
        type(fast.model).from_pretrained(tmp_path)
    loaded.model.save_pretrained(tmp_path)  # over it, with no exits
    assert type(hf.from_pretrained(tmp_path)) is type(fast.model)


def test_an_upcycled_model_keeps_its_mixtures_and_its_exits(tmp_path):
    model, batch = classifier("distilbert"), batch_of("distilbert", 20)
    assert patterns.upcycle(model, 2, k=1) == 3
    fast = with_exits("distilbert", model)
    fast.cascade.until.threshold = 0.4
    fast.save_pretrained(tmp_path)
    loaded = hf.from_pretrained(tmp_path)
    assert_close(loaded(**batch).logits, fast(**batch).logits)
    assert loaded.report is None


def test_state_dicts_copies_and_pickles_are_whole():
    fast, other, batch = with_exits("bert"), with_exits("bert"), batch_of("bert", 30)
    other.load_state_dict(fast.state_dict())
    assert len(fast.state_dict()) == len(fast.model.state_dict()) + 2 * 2 + 2
    for twin in (other, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert_close(twin(**batch).logits, fast(**batch).logits)
        assert twin.model.bert.embeddings is twin.embeddings is not fast.embeddings


def test_a_model_in_bfloat16_is_calibrated_as_it_will_run(tmp_path):
    fast, new = with_exits("bert", classifier("bert").bfloat16()), batch_of("bert", 1000)
    logits = fast(**new).logits
    assert logits.dtype == fast.dtype == torch.bfloat16
    assert (logits.argmax(1) == fast.model(**new).logits.argmax(1)).float().mean() >= 0.95
    fast.save_pretrained(tmp_path)
    assert_close(hf.from_pretrained(tmp_path)(**new).logits, logits)


@pytest.mark.parametrize("with_gradients", [True, False])
def test_an_exported_graph_goes_on_after_the_last_row_has_left(with_gradients):
    fast, batch = with_exits("distilbert", after=[2]), dict(batch_of("distilbert", 16))
    with torch.set_grad_enabled(with_gradients):
        program = torch.export.export(fast, (), batch)
    torch.export.save(program, file := io.BytesIO())
    exported = torch.export.load(file).module()
    assert_close(exported(**batch).logits, fast(**batch).logits)
    for model in (fast, exported):
        model.cascade.until.threshold.zero_()
    assert_close(exported(**batch).logits, fast(**batch).logits)


def test_a_trainer_can_evaluate_it(tmp_path):
    fast, batch = with_exits("vit"), batch_of("vit", 8)
    rows = [{"pixel_values": x, "labels": 1, "name": "unused"} for x in batch["pixel_values"]]
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    loss = fast(**batch, labels=torch.ones(8, dtype=torch.int64)).loss.item()
    assert transformers.Trainer(fast, arguments).evaluate(rows)["eval_loss"] == pytest.approx(loss)


def test_a_summary_has_the_range_of_its_cost():
    report = summary(with_exits("distilbert"), **batch_of("distilbert", 20))
    assert report.cheapest_flops < report.observed_flops < report.costliest_flops


def test_a_damaged_folder_or_a_replaced_module_is_refused(tmp_path):
    fast = with_exits("distilbert")
    fast.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    for change, message in [
        ({"format": 3}, "Upgrade flowroute"),
        ({"after": [1]}, "another shape"),
    ]:
        entry = {"flowroute_early_exit": config["flowroute_early_exit"] | change}
        (tmp_path / "config.json").write_text(json.dumps(config | entry))
        with pytest.raises(FlowError, match=message):
            hf.from_pretrained(tmp_path)
    (tmp_path / "early_exit.safetensors").unlink()
    with pytest.raises(FlowError, match="early_exit.safetensors of .* is missing"):
        hf.from_pretrained(tmp_path)
    fast.model.classifier = nn.Linear(16, 3)
    with pytest.raises(FlowError, match="A module has been replaced"):
        fast.save_pretrained(tmp_path)


class WithCascade(transformers.PreTrainedModel):
    config_class = transformers.BertConfig

    def __init__(self, config):
        super().__init__(config)
        self.cascade = Cascade([nn.Linear(2, 2), abs], [abs, abs], ThresholdHalting([0.5]))
        self.post_init()


def test_the_thresholds_of_your_own_model_load_unrounded(tmp_path):
    model = WithCascade(transformers.BertConfig())
    model.cascade.until.threshold = [0.997]
    model.save_pretrained(tmp_path)
    loaded = WithCascade.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert_close(loaded.cascade.until.threshold, torch.tensor([0.997]), rtol=0, atol=0)


@pytest.mark.parametrize("n_features", [4, 30])
def test_the_ridge_fit_and_its_predictions_for_rows_left_out_are_the_plain_ones(
    n_features, monkeypatch
):
    monkeypatch.setattr(heads, "_PENALTIES", [3.0])
    x, y = torch.randn(12, n_features).double() * 2 + 1, torch.randn(12, 2).double()
    z = torch.cat([x / x.std(0), torch.ones(12, 1)], 1)
    penalty = torch.diag(torch.tensor([3.0] * n_features + [0]))

    def predictions(rows):
        return z @ torch.linalg.solve(z[rows].T @ z[rows] + penalty, z[rows].T @ y[rows])

    fit = heads.ridge_fit(x, y)
    assert_close(x @ fit.weight.T + fit.bias, predictions(torch.arange(12)))
    left_out = [predictions(torch.arange(12) != row)[row] for row in range(12)]
    assert_close(fit.left_out, torch.stack(left_out))


def hooked():
    model = classifier("bert")
    model.bert.encoder.register_forward_pre_hook(lambda _, args: (args[0].flip(-1), *args[1:]))
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: tiny("llama"), "does not serve a LlamaForCausalLM. Pass a classifier"),
        (lambda: classifier("bert").bert, "does not serve a BertModel"),
        (lambda: classifier("bert", num_labels=1), "num_labels is 1"),
        (lambda: classifier("bert", problem_type="multi_label_classification"), "'multi_label"),
        (lambda: classifier("bert", is_decoder=True), "is_decoder=True"),
        (lambda: classifier("bert", num_hidden_layers=1), "no layer that a row could skip"),
        (lambda: classifier("bert").to("meta"), "has its weights on meta"),
        (hooked, "gives other logits"),
    ],
)
def test_a_model_that_it_does_not_serve_is_named(model, message):
    with pytest.raises(FlowError, match=message):
        with_exits("bert", model(), n_rows=8)


IDS = torch.ones(2, 3, dtype=torch.int64)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"after": [3]}, "layers from 1 to 2"),
        ({"after": 1}, "`after` is 1"),
        ({"agreement": 1.0}, "agreement is 1.0"),
        ({"batches": {"input_ids": IDS}}, "`batches` is a dict"),
        ({"batches": []}, "`batches` is empty"),
        ({"batches": ["a sentence"]}, "In batch 0: It is a str"),
        ({"batches": [{"input_ids": [[1, 2]]}]}, "`input_ids` is a list.*return_tensors='pt'"),
        ({"batches": [IDS, IDS[0]]}, r"In batch 1: `input_ids` is shape \(3,\)"),
        ({"batches": [{"input_ids": IDS, "labels": IDS.float()}]}, "several labels at once"),
        ({"batches": [{"attention_mask": IDS}]}, "`input_ids` is None"),
        ({"batches": [{"input_ids": IDS, "attention_mask": IDS.T}]}, "one number for each token"),
        ({"batches": [{"input_ids": IDS, "output_attentions": True}]}, "not 'output_attentions'"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(FlowError, match=message):
        hf.early_exit(classifier("bert"), **{"batches": [IDS], "progress": False} | options)
