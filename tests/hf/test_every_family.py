"""Each step on each family of mixtures in the installed `transformers`.

`UNSERVED` names the families that a step refuses, with the reason that it must give.
"""

import copy
import functools

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from flowroute import FlowError, Switch, hf, patterns, record, replay

from .every_family import FAMILIES, IDS, N, output, tiny


def because(why, families):
    return dict.fromkeys(families.split(), why)


_NO_SLOTS = because("hands no", "doge jetmoe llama4 nllb_moe switch_transformers")
UNSERVED = {
    "record": _NO_SLOTS,
    "replay": _NO_SLOTS | because("other experts ran", "deepseek_v4 phimoe"),
    "prune_experts": _NO_SLOTS | because("in the table", "deepseek_v4"),
    "convert": _NO_SLOTS
    | because("further inputs", "deepseek_v4 diffusion_gemma gemma4 zaya")
    | because("no place for", "axk1 inkling longcat_flash muse_spark")
    | because("no TopKRouter", "kolibri1 kolibri1_1 phimoe")
    | because("returns something else", "ernie4_5_vl_moe")
    | because("transposed", "aria")
    | because(
        "gate function",
        """bailing_hybrid beam dbrx ergo glm5_next gpt_oss hy_v4 hy_v4_vl inkling2 inkling2_loop
        minimax_m3_vl nemotron_h openai_privacy_filter step3p7""",
    ),
}
CLOSE = {"rtol": 1e-3, "atol": 1e-4}
BATCH = {"input_ids": IDS, "use_cache": False}


def served(step):
    return pytest.mark.parametrize("family", [x for x in FAMILIES if x not in UNSERVED[step]])


def blocks_of(model):
    return {path: x for path, x in model.named_modules() if hasattr(x, "experts")}


def router_of(block):
    return block.gate if hasattr(block, "gate") else block.router


def attributes(model):
    return [sorted(vars(x)) for x in model.modules()]


def handed_to_experts(model, run):
    """`{path: (index, weights)}`, by plain hooks."""
    seen, hooks = {}, []
    for path, block in blocks_of(model).items():
        hook = lambda _, args, path=path: seen.update({path: args[1:]})  # noqa: E731
        hooks.append(block.experts.register_forward_pre_hook(hook))
    run()
    for hook in hooks:
        hook.remove()
    return seen


def choices_on(model, ids):
    with record(model) as rec, torch.no_grad():
        output(model, ids)
    return rec.choices()


def replay_others(model):
    with replay(model, choices_on(model, IDS.flip(1))):
        output(model)


STEPS = {
    "record": lambda model: choices_on(model, IDS),
    "replay": replay_others,
    "prune_experts": lambda model: patterns.prune_experts(model, [BATCH], 6),
    "convert": hf.convert,
}


@pytest.mark.parametrize(
    ("step", "family"), [(x, y) for x in UNSERVED for y in UNSERVED[x] if y in FAMILIES]
)
def test_a_family_that_is_not_served_is_told_the_step_and_why(step, family):
    model = tiny(family)
    expected, before = copy.deepcopy(model.state_dict()), attributes(model)
    first = "record" if step == "replay" and family in _NO_SLOTS else step
    with pytest.raises(FlowError, match=f"`{first}` can't .*because.*{UNSERVED[step][family]}"):
        STEPS[step](model)
    assert attributes(model) == before
    assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.skipif(not transformers.__version__.startswith("5.27."), reason="another release")
def test_the_manual_has_the_number_of_families_that_each_step_serves(request):
    page = (request.config.rootpath / "docs/reference/transformers.md").read_text()
    for step, unserved in UNSERVED.items():
        assert f"| `{step}` | {len(FAMILIES) - len(unserved)} |" in page


@served("record")
def test_a_record_has_what_the_experts_were_handed(family):
    model, mask = tiny(family), torch.ones_like(IDS)
    mask[0, :3] = 0
    expected, before = output(model), attributes(model)
    with record(model, valid=mask) as rec:
        handed = handed_to_experts(
            model, lambda: assert_close(output(model), expected, rtol=0, atol=0)
        )
    assert attributes(model) == before
    assert list(rec) == list(blocks_of(model))
    assert rec.choices().keys() == handed.keys() != set()
    for path, choices in rec.choices().items():
        index, weights = (x.reshape(choices.shape)[mask.bool()] for x in handed[path])
        real, runs = choices[mask.bool()].long(), weights != 0
        assert (choices[0, :3] == -1).all()
        assert torch.equal(real[runs], index[runs])
        assert (real[~runs] >= N).all()  # a choice that runs no expert
        assert rec[path].counts[:N].tolist() == index[runs].bincount(minlength=N).tolist()
        assert 0 < rec[path].entropy < torch.tensor(len(rec[path].counts)).log()
    assert rec.aux_loss == 0


@served("record")
def test_the_choices_of_a_rollout_are_those_of_one_pass_over_its_tokens(family):
    model, mask = tiny(family), torch.ones_like(IDS)
    if not model.can_generate():
        pytest.skip("it has no language head")
    with record(model, valid=mask) as rec:
        tokens = model.generate(IDS, attention_mask=mask, min_new_tokens=3, max_new_tokens=3)
    for path, expected in choices_on(model, tokens[:, :-1]).items():
        # A cache may round otherwise, and a sparse attention may then pick other keys.
        agrees = rec.choices()[path].sort().values == expected.sort().values
        assert agrees.float().mean() > 0.7


@served("replay")
def test_a_replay_runs_the_forced_experts_and_trains_the_routers(family):
    model = tiny(family)
    expected, before = output(model), attributes(model)
    with replay(model, choices_on(model, IDS)):
        assert_close(output(model), expected, rtol=0, atol=0)
    forced = choices_on(model, IDS.flip(1))
    with replay(model, forced):
        handed = handed_to_experts(model, lambda: output(model).square().sum().backward())
    assert attributes(model) == before
    for path, (index, weights) in handed.items():
        codes = forced[path].reshape(index.shape).long()
        assert torch.equal(index[codes < N], codes[codes < N])
        assert (weights[codes < N] > 0).all()
        grads = [x.grad for x in router_of(blocks_of(model)[path]).parameters()]
        assert any(x is not None and x.any() for x in grads)


class Masking(TorchFunctionMode):
    """The logits of the experts that are gone are -inf, and so are their biased scores."""

    def __init__(self, gone, router):
        super().__init__()
        self.gone, self.weights = (
            gone,
            [x for x in router.parameters() if x.ndim == 2 and len(x) > 1],
        )

    def __torch_function__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        if function is torch.nn.functional.linear and args[1].equal(self.weights[-1]):
            out[..., self.gone] = -1e4
        return out


def masked(model, kept):
    for path, block in blocks_of(model).items():
        gone, router = sorted(set(range(N)) - set(kept[path])), router_of(block)
        for key, bias in block.state_dict().items():
            if key.endswith(("correction_bias", "expert_bias", "balancing_biases")):
                bias[..., gone] = -1e4
        router.forward = functools.partial(_in, Masking(gone, router), router.forward)
    return model


def _in(mode, run, *args, **kwargs):
    with mode:
        return run(*args, **kwargs)


@served("prune_experts")
@torch.no_grad()
def test_a_pruned_model_is_the_original_without_those_experts_and_loads(family, tmp_path):
    model = tiny(family)
    original, reached = copy.deepcopy(model), choices_on(model, IDS)
    keep = {path: 6 if path in reached else [0, 1, 3, 4, 6, 7] for path in blocks_of(model)}
    with pytest.raises(FlowError, match="keep is 1"):
        patterns.prune_experts(model, [BATCH], 1)
    kept = patterns.prune_experts(model, [BATCH], keep)
    assert attributes(model) == attributes(original)
    assert model.num_parameters() < original.num_parameters()
    expected = output(masked(original, kept))
    assert_close(output(model), expected, **CLOSE)
    model.save_pretrained(tmp_path)
    loaded, info = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert_close(output(loaded), expected, **CLOSE)
    if hasattr(model, "router_aux_loss_coef"):
        losses = [x(**BATCH, output_router_logits=True).aux_loss for x in (model, loaded)]
        assert_close(*losses)


@served("convert")
@torch.no_grad()
def test_the_entropy_is_the_one_that_a_converted_model_reports(family):
    stock, converted = tiny(family), tiny(family)
    hf.convert(converted)
    with record(stock) as actual, record(converted) as expected:
        output(stock), output(converted)
    for path, entry in expected.items():
        assert actual[path].entropy == pytest.approx(entry.entropy, rel=1e-4)


@served("convert")
@torch.no_grad()
def test_a_converted_model_is_equal_has_the_same_paths_and_goes_back(family, tmp_path):
    model = tiny(family)
    expected, choices = model(**BATCH, output_router_logits=True), choices_on(model, IDS)
    assert hf.convert(model) == len(choices)
    assert all(isinstance(model.get_submodule(path), Switch) for path in choices)
    assert_close(dict(model(**BATCH, output_router_logits=True)), dict(expected), **CLOSE)
    for path, own in choices_on(model, IDS).items():
        assert torch.equal(own.sort().values, choices[path].sort().values)

    stock = tiny(family)
    assert patterns.prune_experts(model, [BATCH], 6) == patterns.prune_experts(stock, [BATCH], 6)
    model.save_pretrained(tmp_path)
    loaded = hf.from_pretrained(tmp_path, model_class=type(model))
    assert_close(output(loaded), output(stock), **CLOSE)
    assert_close(dict(hf.to_native(loaded).state_dict()), dict(stock.state_dict()), rtol=0, atol=0)
