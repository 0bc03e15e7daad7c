"""`MixtureOfDepths` with a router of your own, and around a layer of a real model."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import FlowBuilder, FlowError, MixtureOfDepths, Routing, record, replay, shapes
from flowroute.routers import FixedRouter, InputRouter, TopKRouter

SKIPS = torch.tensor([[0, 1, 0], [1, 1, 0]])


def test_a_learned_router_weighs_the_block_and_is_trained_recorded_and_replayed():
    router, block, x = TopKRouter(4, 2, k=1), nn.Linear(4, 4), torch.randn(3, 5, 4)
    layer, routing = MixtureOfDepths(4, block, router=router), router(x)
    with record(layer) as rec:
        out = layer(x)
    assert_close(out, x + (routing.index == 0) * routing.weight * block(x))
    assert torch.autograd.grad(out.sum(), router.weight)[0].any()
    assert rec.aux_loss > 0
    for recorded in (rec, rec.choices()):
        with replay(layer, recorded):
            assert_close(layer(x), out)
    assert shapes(FlowBuilder().through(layer, name="m").build(), x)["m"].shape == (None, 5, 4)


@pytest.mark.parametrize("to", [SKIPS, SKIPS.bool(), SKIPS.tolist(), Routing(SKIPS)], ids=type)
def test_a_choice_without_weights_adds_the_blocks_output(to):
    layer, x = MixtureOfDepths(4, torch.sin, router=InputRouter("to")), torch.randn(2, 3, 4)
    assert_close(layer(x, to=to), x + (SKIPS == 0)[..., None] * x.sin())


def test_a_router_may_choose_for_the_whole_batch():
    x = torch.randn(2, 3, 4)
    assert_close(MixtureOfDepths(4, torch.sin, router=FixedRouter("block"))(x), x + x.sin())
    assert_close(MixtureOfDepths(4, torch.sin, router=FixedRouter("skip"))(x), x)


def test_the_block_gets_the_chosen_tokens_entries_of_an_array():
    np, seen = pytest.importorskip("numpy"), []

    def block(x, words):
        seen.append(words.tolist())
        return x

    layer = MixtureOfDepths(1, block, router=lambda x: SKIPS, per_row="words")
    layer(torch.ones(2, 3, 1), words=np.array([list("abc"), list("def")]))
    assert seen == [[["f"]], [["a", "c"]]]


def own(**options):
    return MixtureOfDepths(4, lambda x, m=None: x, **{"router": FixedRouter(0)} | options)


X = torch.ones(2, 3, 4)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: own(share=0.125), "'share' is an option of the default router"),
        (lambda: own(causal=True), "'causal' is an option of the default router"),
        (lambda: own(dtype=torch.float64), "'dtype' is an option of the default router"),
        (lambda: setattr(own(), "share", 0.5), "this layer was given a `router`"),
        (lambda: own()(torch.ones(2, 3, 5)), r"Pass \[B, T, 4\]"),
        (lambda: own(router=TopKRouter(4, 2, k=2))(X), "Give the router k=1"),
        (lambda: own(per_row="m")(X, m=torch.ones(1, 2)), r"rows disagree.* m has shape"),
        (lambda: own(per_pair="m", whole="m"), "both `per_pair` and `whole`"),
        (lambda: own(per_pair="m")(X, m=torch.ones(2, 1, 3, 7)), "turn the cache off"),
        (lambda: own(per_pair="m")(X, m=torch.ones(8, 3, 3)), r"\[2 or 1, ..., 3, 3\]"),
    ],
)
def test_a_mistake_is_named(mistake, words):
    with pytest.raises(FlowError, match=words):
        mistake()


def llama(attention, at=1):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=20, num_hidden_layers=2, use_cache=False, initializer_range=0.5, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    model.model.layers[at] = MixtureOfDepths(
        16,
        model.model.layers[at],
        0.5,
        residual=True,
        per_row=["position_embeddings", "position_ids"],
        per_pair=["attention_mask"],
        whole=["use_cache", "cache", "past_key_values"],
    )
    return model.double()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("n_sequences", [1, 3])
@pytest.mark.parametrize("is_training", [True, False])
def test_a_llama_layer_attends_among_the_chosen_tokens_at_their_own_positions(
    attention, n_sequences, is_training
):
    model, ids, seen = llama(attention), torch.randint(20, (n_sequences, 9)), []
    layer = model.model.layers[1]
    model(ids)  # for the cutoffs
    layer.register_forward_hook(lambda _, args, out: seen.append((args[0], out)))
    with record(model.train(is_training)) as rec:
        model(ids, labels=ids).loss.backward()
    assert layer.router.weight.grad.any()
    (routing,), ((before, after),) = rec["model.layers.1"].routings, seen
    for x, out, skips, weight in zip(before, after, routing.index, routing.weight, strict=True):
        (places,) = torch.where(skips == 0)
        chosen, later = x[None, places], torch.full((len(places),) * 2, -torch.inf).triu(1)
        ran = layer.branches["block"](
            chosen,
            attention_mask=later[None, None].double(),
            position_embeddings=model.model.rotary_emb(chosen, places[None]),
        )
        assert_close(out, x.index_add(0, places, weight[places, None] * (ran - chosen)[0]))


@torch.no_grad()
def test_a_llama_generates_the_same_for_a_padded_batch_as_for_each_prompt_alone():
    model, ids = llama("sdpa"), torch.randint(3, 20, (2, 6))
    model(ids)
    mask = torch.tensor([[1] * 6, [0] * 2 + [1] * 4])
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "pad_token_id": 0}
    both = model.eval().generate(ids, attention_mask=mask, **options)
    assert_close(both[:1], model.generate(ids[:1], **options))
    assert_close(both[1:, 2:], model.generate(ids[1:, 2:], **options))


@pytest.mark.parametrize("at", [0, 1])
@pytest.mark.parametrize("n_sequences", [1, 2])
def test_a_llamas_cache_is_refused_before_it_can_miscount_the_positions(at, n_sequences):
    with pytest.raises(FlowError, match="is a DynamicCache.* Pass use_cache=False"):
        llama("sdpa", at)(torch.randint(20, (n_sequences, 6)), use_cache=True)


def test_a_llama_hands_valid_on_so_that_padding_takes_none_of_the_share():
    model, ids = llama("sdpa"), torch.randint(3, 20, (2, 8))
    mask = torch.arange(8) < torch.tensor([[8], [4]])
    logits = model(ids, attention_mask=mask, valid=mask).logits
    assert_close(logits[1, :4], model(ids[1:, :4]).logits[0])
