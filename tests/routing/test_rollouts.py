"""Masks and choices on tiny transformers models, with left padding and the cache."""

import copy

import pytest
import torch
from torch.nn.functional import pad
from torch.testing import assert_close

from flowroute import FlowError, MoE, hf, record, replay

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
PROMPTS = torch.tensor([[5, 6, 7, 8], [0, 0, 9, 10], [0, 11, 12, 13]])
MASK = (PROMPTS != 0).long()


def mixtral():
    config = transformers.MixtralConfig(
        **SIZES, **TOKENS, intermediate_size=8, num_key_value_heads=2, initializer_range=0.3
    )
    model = transformers.MixtralForCausalLM(config)
    for layer in model.model.layers:
        layer.mlp = hf.from_block(layer.mlp)
    return model


def opt():
    """Its MLPs get [B * T, d]."""
    config = transformers.OPTConfig(**SIZES, **TOKENS, ffn_dim=16, dropout=0.0, init_std=0.3)
    model = transformers.OPTForCausalLM(config)
    for layer in model.model.decoder.layers:
        layer.fc2 = MoE(16, 8, 8)
    return model


@pytest.fixture(params=[mixtral, opt])
def model(request):
    torch.manual_seed(0)
    return request.param().eval()


def generate(model, prompts=PROMPTS, **options):
    options |= {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(prompts, attention_mask=(prompts != 0).long(), **options)


def with_other_routers(model):
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, MoE):
            layer.router.reset_parameters()
    return model


def test_a_padded_rollout_counts_what_its_prompts_do_one_by_one(model):
    with record(model, valid=MASK) as rec:
        generate(model)
    with record(model) as expected:
        for prompt in PROMPTS:
            generate(model, prompt[prompt != 0][None])
    for path in rec:
        assert rec[path].counts.sum() == 2 * (9 + 3 * 3)
        assert rec[path].counts.tolist() == expected[path].counts.tolist()


def test_a_rollouts_choices_are_those_of_one_pass_without_its_last_token(model):
    with record(model, valid=MASK) as rollout:
        tokens = generate(model).sequences[:, :-1]
    mask = pad(MASK, (0, 3), value=1)
    with record(model, valid=mask) as one_pass:
        model(tokens, attention_mask=mask)
    assert_close(rollout.choices(), one_pass.choices())
    for routes in rollout.choices().values():
        assert torch.equal(routes == -1, (mask == 0)[..., None].expand(3, 7, 2))


def test_a_checkpointed_minibatch_follows_the_rollouts_routes(model):
    with record(model, valid=MASK) as rollout:
        tokens = generate(model).sequences
    learner, rows = with_other_routers(model).train(), torch.tensor([2, 1])
    mask = pad(MASK, (0, 4), value=1)[rows]
    routes = {k: pad(x[rows], (0, 0, 0, 1), value=-1) for k, x in rollout.choices().items()}

    def train(model):
        with replay(model, routes), record(model, valid=mask) as rec:
            logits = model(tokens[rows], attention_mask=mask, use_cache=False).logits
            (logits[mask.bool()].square().mean() + rec.aux_loss).backward()
        for path, taken in rec.choices().items():
            assert torch.equal(taken[:, :-1], routes[path][:, :-1])
            assert (taken[:, -1] >= 0).all()
        return [weight.grad for weight in model.parameters()]

    checkpointed = copy.deepcopy(learner)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": False})
    assert_close(train(checkpointed), train(learner))


def test_generate_replays_joined_choices_as_one_pass_does(model):
    with record(model, valid=MASK) as rollout:
        generate(model)
    other, choices = with_other_routers(model), rollout.choices()
    with replay(other, choices), record(other, valid=MASK) as again:
        out = generate(other)
    assert_close(again.choices(), choices)
    with replay(other, choices):
        logits = other(out.sequences[:, :-1], attention_mask=pad(MASK, (0, 3), value=1)).logits
    assert_close(torch.stack(out.logits, 1), logits[:, 3:], atol=1e-4, rtol=1e-4)


def test_a_rollout_that_the_prompts_mask_does_not_describe_is_refused(model):
    with record(model, valid=MASK) as rec:
        generate(model, use_cache=False)
    with pytest.raises(FlowError, match=r"`valid` has shape \(3, 4\)"):
        rec.choices()


def test_an_encoder_and_a_decoder_each_get_their_own_mask():
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=8, num_layers=1)
    model = transformers.T5Model(config)
    for stack in (model.encoder, model.decoder):
        stack.block[0].layer[-1].DenseReluDense = MoE(16, 8, 4)
    with record(model, valid={"encoder": MASK, "decoder": MASK * MASK.flip(1)}) as rec:
        model(PROMPTS, attention_mask=MASK, decoder_input_ids=PROMPTS)
    assert [int(entry.counts.sum()) for entry in rec.values()] == [18, 12]


@pytest.mark.parametrize("has_mask", [True, False])
@pytest.mark.parametrize("chunk", [None, 1, 2, 3, 9])
@pytest.mark.parametrize("copies", [1, 2, 4])
def test_choices_belong_to_the_returned_tokens(model, copies, chunk, has_mask):
    options = {"do_sample": True, "num_return_sequences": copies, "prefill_chunk_size": chunk}
    is_flat = model.config.model_type == "opt"  # only the mask shows its sequences
    mask = pad(MASK, (0, 3), value=1).repeat_interleave(copies, 0)
    with record(model, valid=MASK if has_mask or is_flat else None) as rollout:
        tokens = generate(model, **options).sequences
    with record(model, valid=mask) as one_pass:
        model(tokens[:, :-1], attention_mask=mask)
    for path, expected in one_pass.choices().items():
        actual = rollout.choices()[path]
        assert_close(actual[mask.bool()], expected[mask.bool()])
        assert not has_mask or torch.equal(actual, expected)
    with replay(model, one_pass.choices()), record(model, valid=MASK) as again:
        generate(model, **options)
    assert_close(again.choices(), one_pass.choices())


@pytest.mark.parametrize(
    ("options", "method"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"num_beams": 2, "num_return_sequences": 2, "do_sample": True}, "beam sample"),
        ({"generation_config": transformers.GenerationConfig(num_beams=2)}, "beam search"),
        ({"prompt_lookup_num_tokens": 2}, "assisted generation"),
        ({"guidance_scale": 2.0}, "guidance"),
    ],
)
def test_choices_that_are_not_of_the_returned_tokens_are_refused(model, options, method):
    prompt, options = PROMPTS[:1].repeat(1, 2), options | {"max_new_tokens": 3}
    with record(model) as rec:
        tokens = model.generate(prompt, **options)
    assert all(entry.counts.any() for entry in rec.values())
    with pytest.raises(FlowError, match=f"With {method}, `generate` runs other tokens"):
        rec.choices()
    with replay(model, rec):
        assert tokens.shape == model.generate(prompt, **options).shape
    left = {path: torch.full((1, 11, 2), -1) for path in rec}
    with pytest.raises(FlowError, match=f"With {method}"), replay(model, left):
        model.generate(prompt, **options)


def test_a_replay_of_all_the_returned_tokens_leaves_the_last_to_the_routers(model):
    with record(model, valid=MASK) as rec:
        tokens = generate(model).sequences
    forced = {path: x.roll(1, 1).where(x.roll(1, 1) >= 0, x) for path, x in rec.choices().items()}
    padded = {path: pad(x, (0, 0, 0, 1), value=-1) for path, x in forced.items()}
    with replay(model, padded):
        expected = model(tokens).logits
    with replay(model, forced):
        assert torch.equal(model(tokens).logits, expected)
    assert not torch.equal(model(tokens).logits, expected)
    with pytest.raises(FlowError, match="Pad the choices with -1"), replay(model, forced):
        model(pad(tokens, (0, 1)))
