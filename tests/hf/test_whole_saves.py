"""Every model with our layers is saved by one writer, which finishes or changes nothing."""

import contextlib
import gc
import json
import pickle
import resource
import shutil
import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from flowroute import Cascade, FlowError, MoE, Switch, calibrate, hf, record
from flowroute.routers import ThresholdHalting, TopKRouter

from .classifiers import batch_of, with_exits
from .models import IDS, SMALL, shaken, two_layers, upcycled
from .test_saving import assert_stock_loading_fails, converted


def contents(folder):
    return {x.relative_to(folder): x.is_file() and x.read_bytes() for x in folder.rglob("*")}


@contextlib.contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("make", [lambda: upcycled("llama"), lambda: with_exits("bert")])
def test_a_full_disk_changes_nothing(make, tmp_path):
    first, second = make(), make()
    first.save_pretrained(tmp_path)
    before = contents(tmp_path)
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(Exception, match="File too large"), full_disk():
            second.save_pretrained(folder)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("sizes", [("50GB", "9KB"), ("9KB", "50GB"), ("9KB", "9KB")])
def test_at_every_moment_the_folder_holds_the_old_model_or_the_new(sizes, tmp_path, monkeypatch):
    old, new, folder, moments = upcycled("llama"), upcycled("llama", 3), tmp_path / "model", []
    old.save_pretrained(folder, max_shard_size=sizes[0])
    (folder / "tokenizer.json").write_text("kept")

    def after_a_copy(method):
        def step(*args, **kwargs):
            moments.append(
                shutil.copytree(folder, tmp_path / str(len(moments)))
            )  # what a kill leaves
            return method(*args, **kwargs)

        return step

    with monkeypatch.context() as patched:
        for name in ("rename", "replace", "unlink", "write_text"):
            patched.setattr(Path, name, after_a_copy(getattr(Path, name)))
        new.save_pretrained(folder, max_shard_size=sizes[1])
    are_new = []
    for moment in (*moments, folder):
        assert_stock_loading_fails(moment)
        logits = hf.from_pretrained(moment)(IDS).logits
        are_new.append(logits.allclose(new(IDS).logits, atol=1e-5))
        assert are_new[-1] or logits.allclose(old(IDS).logits, atol=1e-5)
    assert are_new == sorted(are_new)
    assert are_new.count(False) > 1 < are_new.count(True)
    new.save_pretrained(fresh := tmp_path / "fresh", max_shard_size=sizes[1])
    new.save_pretrained(moments[0], max_shard_size=sizes[1])  # over what a kill has left
    expected = contents(fresh) | {Path("tokenizer.json"): b"kept"}
    assert contents(folder) == contents(moments[0]) == expected


def test_a_variant_leaves_the_other_weights(tmp_path):
    model = upcycled("llama")
    model.save_pretrained(tmp_path, max_shard_size="9KB")
    model.save_pretrained(tmp_path, variant="other")
    for variant in (None, "other"):
        assert_close(hf.from_pretrained(tmp_path, variant=variant)(IDS).logits, model(IDS).logits)


def test_a_push_uploads_just_what_was_saved(tmp_path, monkeypatch):
    model, api = upcycled("llama"), mock.MagicMock()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for module in (transformers.modeling_utils, transformers.utils.hub):
        monkeypatch.setattr(module, "hf_api", lambda: api)
        monkeypatch.setattr(module, "create_and_tag_model_card", mock.MagicMock())
    folder, averaged = tmp_path / "mixture", {k: x + 1 for k, x in model.state_dict().items()}
    folder.mkdir()
    (folder / "private.txt").write_text("not for the hub")
    model.save_pretrained(folder, True, dict(averaged), True, variant="ema", private=True)
    assert api.create_repo.call_args == mock.call("mixture", exist_ok=True, private=True)
    operations = api.create_commit.call_args.kwargs["operations"]
    files = {x.path_in_repo: Path(x.path_or_fileobj) for x in operations}
    names = {"config.json", "flowroute.json", "generation_config.json", "model.ema.safetensors"}
    assert files.keys() == names
    assert_close(load_file(files["model.ema.safetensors"]), averaged)
    assert "flowroute" in json.loads(files["config.json"].read_text())


def assigned():
    model = two_layers("llama")
    model.model.layers[0].mlp = MoE(16, 8, 4)
    return shaken(model).eval()


def with_a_new_head():
    model = transformers.LlamaForSequenceClassification(two_layers("llama").config)
    model.model = upcycled("llama").model
    return model.eval()


@pytest.mark.parametrize("make", [assigned, with_a_new_head, lambda: converted("mixtral").model])
def test_no_model_that_holds_our_layers_loads_as_random(make, tmp_path):
    model = make()
    model.save_pretrained(tmp_path)
    assert_stock_loading_fails(tmp_path, type(model))
    loaded = hf.from_pretrained(tmp_path, experts_implementation="eager")
    assert_close(loaded(IDS)[0], model(IDS)[0])


def test_an_assigned_layer_needs_no_import_of_the_adapter_even_after_a_pickle(tmp_path):
    made = f"""
import flowroute, sys, torch, transformers
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**{SMALL}))
model.model.layers[0].mlp = flowroute.MoE(16, 8, 4)
model.save_pretrained("made")
torch.save(model, "pickle")
assert "flowroute.hf" not in sys.modules
"""
    opened = "import torch; torch.load('pickle', weights_only=False).save_pretrained('opened')"
    for script, name in ((made, "made"), (opened, "opened")):
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
        assert_stock_loading_fails(tmp_path / name)


def test_a_stock_model_passes_straight_through(tmp_path):
    model = two_layers("mixtral")
    model.save_pretrained(tmp_path / "ours")
    type(model).save_pretrained.__wrapped__(model, tmp_path / "theirs")
    assert contents(tmp_path / "ours") == contents(tmp_path / "theirs")


def test_a_dropped_model_is_freed_at_once(tmp_path):
    model = upcycled("llama")
    model.save_pretrained(tmp_path)
    gc.collect()
    weight = weakref.ref(model.lm_head.weight)
    del model
    assert weight() is None


class Beside(transformers.BertPreTrainedModel):
    """Its layers are beside those of `transformers`, so its own loader serves."""

    names = "ab"

    def __init__(self, config):
        super().__init__(config)
        self.switch = Switch(TopKRouter(3, 2), {name: nn.Linear(3, 3) for name in self.names})
        self.cascade = Cascade([nn.Linear(3, 3), nn.Tanh()], [abs, abs], ThresholdHalting(0.9))
        self.post_init()


@pytest.mark.parametrize("load", [Beside.from_pretrained, hf.from_pretrained])
def test_from_pretrained_gets_the_thresholds_and_checks_the_order(load, tmp_path, monkeypatch):
    model = Beside(transformers.BertConfig())
    report = calibrate(model.cascade, [torch.randn(900, 3)])
    model.save_pretrained(tmp_path)
    options = {"model_class": Beside} if load is hf.from_pretrained else {}
    loaded = load(tmp_path, **options)
    assert tuple(loaded.cascade.until.threshold.tolist()) == report.thresholds
    assert_close(loaded.state_dict(), model.state_dict())
    monkeypatch.setattr(Beside, "names", "ba")
    with pytest.raises(FlowError, match="Build it in the saved order"):
        load(tmp_path, **options)


def test_a_class_that_loads_by_itself_never_gets_a_mix_of_shards(tmp_path, monkeypatch):
    old, new = (shaken(Beside(transformers.BertConfig())) for _ in range(2))
    old.save_pretrained(folder := tmp_path / "model", max_shard_size=100)
    moments, replace = [], Path.replace

    def after_a_copy(*args):
        moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
        return replace(*args)

    with monkeypatch.context() as patched:
        patched.setattr(Path, "replace", after_a_copy)
        new.save_pretrained(folder, max_shard_size=100)
    assert len(moments) > 4
    for moment in moments[1:]:
        with pytest.raises(KeyError):
            Beside.from_pretrained(moment)
    for moment, model in ((moments[0], old), (folder, new)):
        assert_close(Beside.from_pretrained(moment).state_dict(), model.state_dict())


def test_the_record_of_a_model_with_exits_holds_no_weights():
    with record(fast := with_exits("bert")) as rec:
        fast(**batch_of("bert", 2))
    for stored in (pickle.dumps(rec), pickle.dumps(rec["cascade"])):
        for weight in fast.parameters():
            assert len(weight.unique()) < 9 or weight.detach().numpy().tobytes() not in stored


@pytest.mark.filterwarnings("ignore:The cascade's weights have changed")
@pytest.mark.parametrize("part", ["embeddings", "encoder.layer.1.output"])
def test_exits_close_once_their_model_is_trained_and_are_saved_so(part, tmp_path):
    fast, batch = with_exits("bert"), batch_of("bert", 50)
    assert not fast(**batch).logits.allclose(fast.model(**batch).logits, atol=1e-4)
    optimizer = torch.optim.AdamW(fast.model.bert.get_submodule(part).parameters(), fused=True)
    fast.model(**batch).logits.square().sum().backward()
    optimizer.step()
    fast.save_pretrained(tmp_path)
    for model in (fast, hf.from_pretrained(tmp_path)):
        assert model.report is None
        assert_close(model(**batch).logits, fast.model(**batch).logits)
