"""`hf.early_exit` for the classifiers whose family it does not know."""

import copy
import json
import math
import pickle

import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from flowroute import FlowError, calibrate, hf, record, summary

from .classifiers import BY_STRUCTURE, batch_of, classifier, with_exits

pytestmark = pytest.mark.filterwarnings("ignore:At an agreement")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("family", BY_STRUCTURE)
def test_rows_leave_early_and_the_others_get_the_models_own_logits(family, tmp_path):
    model, new = classifier(family), batch_of(family, 1000)
    own = model(**new).logits
    fast = with_exits(family, model, confidence=0.999)
    assert fast._plan == (family != "deberta-v2", True)  # whose convolution reads the embeddings
    with record(fast) as rec:
        logits = fast(**new).logits
    last = rec["cascade"].steps == 2
    assert 0 < last.sum() < 900
    assert (logits.argmax(1) == own.argmax(1)).float().mean() >= 0.95
    assert_close(logits[last], own[last], rtol=1e-4, atol=1e-4)
    assert_close(model(**new).logits, own, rtol=0, atol=0)

    fast.save_pretrained(tmp_path)
    loaded = hf.from_pretrained(tmp_path)
    assert (loaded.report, loaded.report.costs) == (fast.report, fast.report.costs)
    for twin in (loaded, pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast).double()):
        assert_close(twin(**new).logits.float()[:50], logits[:50], rtol=1e-3, atol=1e-3)


def test_each_module_runs_once_on_the_rows_and_the_padding_that_are_left():
    fast, batch, seen = with_exits("electra", after=[2]), batch_of("electra", 90), []
    with record(fast) as rec:
        fast(**batch)
    lengths, stays = batch["attention_mask"].sum(1), rec["cascade"].steps == 1
    keep, base = ~stays | (lengths < 10), fast.model.electra
    for module in (base.embeddings, *base.encoder.layer):
        module.register_forward_hook(lambda *call: seen.append(call[-1].shape[:2]))
    fast(**{name: x[keep] for name, x in batch.items()})
    assert seen == [(keep.sum(), 12)] * 3 + [((stays & keep).sum(), lengths[stays & keep].max())]
    assert fast.report.depths == (2, 3)


class Mine(transformers.BertForSequenceClassification):
    """It reads its embeddings again after the layers, and pools over the padding too."""

    def forward(self, input_ids, attention_mask=None, token_type_ids=None, **kwargs):
        out = self.bert(input_ids, attention_mask).last_hidden_state + self.bert.embeddings(
            input_ids
        )
        return transformers.modeling_outputs.SequenceClassifierOutput(
            logits=self.classifier(out.mean(1))
        )


def test_a_shortcut_that_would_change_the_logits_is_not_taken():
    fast, batch = with_exits("bert", Mine(classifier("bert").config)), batch_of("bert", 9)
    assert fast._plan == (False, False)
    fast.cascade.until.threshold = [math.inf] * 2
    assert_close(fast(**batch).logits, fast.model(**batch).logits)


def test_it_takes_a_labelled_loader_and_works_with_the_other_tools():
    model, images = classifier("resnet", output_hidden_states=True), batch_of("resnet", 300)
    loader = DataLoader(TensorDataset(images["pixel_values"], torch.zeros(300).long()), 64)
    fast = hf.early_exit(model, loader, agreement=0.8, progress=False)
    x = images["pixel_values"][:20]
    out = fast(x, labels=torch.ones(20).long())
    assert out.keys() == {"loss", "logits"}
    assert summary(fast, x).observed_flops < summary(model, x).flops
    torch.compiler.reset()
    assert_close(torch.compile(fast, backend="eager")(x).logits, out.logits)
    model.resnet.embedder.embedder.convolution.weight.add_(1)
    with pytest.warns(UserWarning, match="early exits are closed"):
        assert_close(fast(x).logits, model(x).logits)


def test_what_it_cannot_serve_is_named(tmp_path):
    tagger = transformers.ElectraForTokenClassification(classifier("electra").config)
    with pytest.raises(FlowError, match=r"logits of shape \(4, 12, 3\)"):
        with_exits("electra", tagger)
    fast = with_exits("mpnet")
    with pytest.raises(FlowError, match="but not 'output_attentions'"):
        fast(**batch_of("mpnet", 2), output_attentions=True)
    fast.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["flowroute_early_exit"]["plan"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(FlowError, match="has no plan"):
        hf.from_pretrained(tmp_path)


def test_the_report_for_another_goal_is_saved_too(tmp_path):
    model, batch = classifier("mpnet"), batch_of("mpnet", 500)
    batch["label"] = model(**batch).logits.argmax(1)
    fast = hf.early_exit(model, [batch], agreement=0.9, progress=False)
    new = batch_of("mpnet", 500)
    report = calibrate(fast, [{**new, "labels": model(**new).logits.argmax(1)}], accuracy=0.9)
    fast.save_pretrained(tmp_path)
    assert hf.from_pretrained(tmp_path).report == fast.report == report
