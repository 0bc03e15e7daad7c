"""Quantized models of `transformers`: in place, as they load, and in a folder."""

import copy
import gc
import json
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from flowroute import FlowError, hf, patterns, record, replay
from flowroute.experts.quantized.weight import QuantizedWeight
from flowroute.hf import quantizing

from ..experts.test_quantized import error, twin
from . import every_family
from .models import IDS, tiny

WIDE = {"hidden_size": 64, "vocab_size": 70}


def converted(**options):
    model = tiny("qwen2_moe", **options)
    hf.convert(model)
    return model


def upcycled(**options):
    model = tiny("llama", **options)
    patterns.upcycle(model, 4, k=2)
    return model


KINDS = {
    "mixtral": lambda **options: tiny("mixtral", **options),
    "tied": lambda **options: tiny("granitemoe", tie_word_embeddings=True, **options),
    "gpt_oss": lambda **options: tiny("gpt_oss", **options),
    "converted": converted,
    "upcycled": upcycled,
}
kinds = pytest.mark.parametrize("kind", KINDS)


def keys_of_codes(model):
    return {key for key, x in model.named_parameters() if isinstance(x, QuantizedWeight)}


def assert_same(actual, expected):
    assert keys_of_codes(actual) == keys_of_codes(expected) != set()
    assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    # Copies, since BLAS may round the float layers differently where a file has them unaligned.
    assert torch.equal(*(copy.deepcopy(model)(IDS).logits for model in (actual, expected)))
    assert error(actual(IDS).logits, expected(IDS).logits) < 0.02


@pytest.mark.parametrize("family", every_family.FAMILIES)
@torch.no_grad()
def test_every_family_is_served_or_refused_by_name(family, tmp_path):
    model = every_family.tiny(family)
    if family in ("dbrx", "doge", "jetmoe", "llama4", "nllb_moe", "switch_transformers"):
        with pytest.raises(FlowError, match=r"can't serve the \w+ at|no stacked experts"):
            patterns.quantize_experts(model)
        return
    floats = copy.deepcopy(model)
    patterns.quantize_experts(model, 4)
    for key in keys_of_codes(model):
        floats.get_parameter(key).copy_(model.get_parameter(key))
    out = every_family.output(model)
    # A row on the edge between two experts may go to the other.
    assert (out - every_family.output(floats)).abs().median() < 0.02 * out.std()
    model.save_pretrained(tmp_path)
    loaded = hf.from_pretrained(tmp_path, model_class=type(model))
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@kinds
@pytest.mark.parametrize("bits", [8, 4])
def test_a_folder_loads_exactly_and_no_stock_loader_takes_it(kind, bits, tmp_path):
    model = patterns.quantize_experts(KINDS[kind](**WIDE).eval(), bits, linear=True)
    assert not any("router" in key or key.endswith("gate.weight") for key in keys_of_codes(model))
    model.save_pretrained(tmp_path / "first", max_shard_size="20KB")
    loaded = hf.from_pretrained(tmp_path / "first")
    assert_same(loaded, model)
    loaded.save_pretrained(tmp_path / "second")
    assert_same(hf.from_pretrained(tmp_path / "second"), model)
    assert_same(pickle.loads(pickle.dumps(loaded)), model)
    with pytest.raises(ValueError, match=r"flowroute\.hf\.from_pretrained"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "first", ignore_mismatched_sizes=True)


@kinds
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_quantizing_as_it_loads_gives_the_same_model(kind, dtype, tmp_path, monkeypatch):
    KINDS[kind](**WIDE).save_pretrained(tmp_path)
    is_ours = kind in ("converted", "upcycled")
    load = hf.from_pretrained if is_ours else AutoModelForCausalLM.from_pretrained
    expected = patterns.quantize_experts(load(tmp_path, dtype=dtype), 4, linear=True)
    real, given = quantizing.quantized, []
    monkeypatch.setattr(quantizing, "quantized", lambda x, *rest: given.append(x) or real(x, *rest))
    model = load(tmp_path, dtype=dtype, quantization_config=hf.QuantizationConfig(4, linear=True))
    assert_same(model, expected)
    assert not any(isinstance(x, torch.nn.Parameter) for x in given)  # never the model's own
    assert model.config.to_dict() == expected.config.to_dict()
    model.save_pretrained(tmp_path / "quantized")
    assert_same(hf.from_pretrained(tmp_path / "quantized"), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_folder_is_mapped_and_not_copied(tmp_path):
    patterns.quantize_experts(tiny("mixtral")).save_pretrained(tmp_path)
    address = hf.from_pretrained(tmp_path).model.layers[0].mlp.experts.down_proj
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if str(tmp_path) in line]
    assert any(int(a, 16) <= address.stored.data_ptr() < int(b, 16) for a, b in spans)


def test_a_folder_takes_another_head_or_type(tmp_path):
    model = patterns.quantize_experts(KINDS["mixtral"](**WIDE).eval(), linear=True)
    model.save_pretrained(tmp_path)
    base = hf.from_pretrained(tmp_path, model_class=transformers.MixtralModel)
    assert torch.equal(copy.deepcopy(base)(IDS)[0], model.model(IDS)[0])
    cls = transformers.MixtralForSequenceClassification
    other = hf.from_pretrained(tmp_path, model_class=cls, dtype=torch.bfloat16)
    assert other(IDS).logits.dtype == torch.bfloat16
    assert error(other.model(IDS)[0][:, 0], base(IDS)[0][:, 0]) < 0.1


def test_the_footprint_is_that_of_the_codes():
    model = patterns.quantize_experts(KINDS["mixtral"](**WIDE), 4, linear=True)
    stored = sum(x.nbytes for x in model.state_dict().values())
    assert model.get_memory_footprint(return_buffers=False) == pytest.approx(stored)


def test_a_new_head_stays_in_float(tmp_path):
    KINDS["mixtral"](**WIDE).save_pretrained(tmp_path)
    model = transformers.MixtralForSequenceClassification.from_pretrained(
        tmp_path, num_labels=64, quantization_config=hf.QuantizationConfig(linear=True)
    )
    model(IDS).logits.sum().backward()
    assert model.score.weight.grad.any()


def test_tied_embeddings_are_resized(tmp_path):
    model = patterns.quantize_experts(KINDS["tied"](**WIDE).eval(), linear=True)
    before = model(IDS).logits
    model.resize_token_embeddings(80)
    assert error(model(IDS).logits[..., :70], before) < 0.05
    assert model(torch.tensor([[79]])).logits.shape == (1, 1, 80)
    model.save_pretrained(tmp_path)
    assert_same(hf.from_pretrained(tmp_path), model)


def test_the_codes_go_with_the_model():
    model = patterns.quantize_experts(tiny("mixtral"))
    model(IDS)
    stored = weakref.ref(model.model.layers[0].mlp.experts.down_proj.stored)
    gc.disable()
    try:
        del model
        assert stored() is None
    finally:
        gc.enable()


def test_a_process_that_never_imports_flowroute_hf_still_marks_the_folder(tmp_path):
    script = f"""
import transformers
from flowroute import patterns
config = transformers.MixtralConfig(hidden_size=32, intermediate_size=8, num_hidden_layers=1)
patterns.quantize_experts(transformers.MixtralForCausalLM(config)).save_pretrained({str(tmp_path)!r})
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert len(keys_of_codes(hf.from_pretrained(tmp_path))) == 2


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda entry: entry.update(format=2), "not of format 1"),
        (lambda entry: entry["bits"].popitem(), "has another shape for"),
        (lambda entry: entry.update(bits=dict.fromkeys(entry["bits"], 4)), "has another shape for"),
    ],
)
def test_a_folder_that_misdescribes_its_codes_is_refused(tmp_path, edit, message):
    patterns.quantize_experts(tiny("mixtral")).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    edit(config["flowroute_quantized"])
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(FlowError, match=message):
        hf.from_pretrained(tmp_path)


def test_what_cant_be_done_with_codes_is_refused(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path / "floats")
    offloaded = {
        "device_map": {"model": "disk", "lm_head": "cpu"},
        "offload_folder": tmp_path / "x",
    }
    config = hf.QuantizationConfig()
    with pytest.raises(FlowError, match="can't be offloaded"):
        hf.from_pretrained(tmp_path / "floats", quantization_config=config, **offloaded)
    with pytest.raises(FlowError, match="is offloaded"):
        patterns.quantize_experts(hf.from_pretrained(tmp_path / "floats", **offloaded))
    model = hf.from_pretrained(tmp_path / "floats", quantization_config=config, device_map="auto")
    model.save_pretrained(tmp_path / "codes")
    for call, message in [
        (lambda: hf.from_pretrained(tmp_path / "codes", **offloaded), "can't be offloaded"),
        (lambda: hf.from_pretrained(tmp_path / "codes", quantization_config=config), "already"),
        (lambda: hf.convert(model), "quantized"),
        (lambda: patterns.prune_experts(model, [IDS], keep=3), "quantized"),
        (lambda: hf.to_native(patterns.quantize_experts(upcycled())), "quantized"),
        (lambda: hf.QuantizationConfig(bits=2), "Pass 8 or 4"),
    ]:
        with pytest.raises(FlowError, match=message):
            call()


@kinds
def test_it_generates_records_and_replays(kind):
    model = patterns.quantize_experts(KINDS[kind](**WIDE).eval(), linear=True)
    with record(model) as rec:
        tokens = model.generate(IDS, max_new_tokens=3, do_sample=False, use_cache=True)
    with replay(model, rec.choices()):
        out = model(tokens[:, :-1]).logits
    with replay(floats := twin(model), rec.choices()):
        assert error(out, floats(tokens[:, :-1]).logits) < 0.1


@pytest.mark.parametrize("bits", [None, 8, 4])
@pytest.mark.parametrize("tokens", [1, 11])
@torch.no_grad()
def test_a_compiled_model_has_no_node_for_each_expert(bits, tokens):
    torch.compiler.reset()
    hf.register()
    model, ids, targets = KINDS["tied"](**WIDE).eval(), IDS[:1, :tokens], []
    model.set_experts_implementation("flowroute")
    if bits:
        patterns.quantize_experts(model, bits, linear=True)

    def backend(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    out = torch.compile(model, backend=backend, fullgraph=True)(ids).logits
    assert error(out, model(ids).logits) < (0.05 if bits else 1e-5)
    operator = "checked_index" if tokens == 1 and bits != 4 else "experts_no_grad"
    assert [x for x in targets if "flowroute" in x] == [f"flowroute.{operator}.default"]
