import importlib.util
import re

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from flowroute import record

from .running import ROOT, run_here

spec = importlib.util.spec_from_file_location("example", ROOT / "examples" / "byte_transformer.py")
example = importlib.util.module_from_spec(spec)
spec.loader.exec_module(example)

every_variant = pytest.mark.parametrize("variant", example.VARIANTS)


@pytest.fixture(scope="module")
def printed():
    return run_here("byte_transformer.py", "--quick")


@pytest.fixture(scope="module")
def table(printed):
    """The rows that a quick run prints, by variant."""
    pattern = r"^([a-z-]+) +[\d,]+ +([\d,]+) +[\d,]+ +([\d.]+) +-$"
    rows = re.findall(pattern, printed, re.MULTILINE)
    assert tuple(row[0] for row in rows) == example.VARIANTS
    return {
        name: {"flops": int(flops.replace(",", "")), "bits": float(bits)}
        for name, flops, bits in rows
    }


@pytest.fixture(scope="module")
def texts():
    return example.load_text()


@pytest.fixture
def ids(texts):
    return example.make_batches(texts[1], 1, seed=0)[0, :, :-1]


@every_variant
def test_the_printed_flops_are_torchs_count_and_within_two_percent_of_dense(variant, table, ids):
    # The counter knows only this kernel of attention on the CPU.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        example.Transformer(variant)(ids)
    assert table[variant]["flops"] == counter.get_total_flops() // ids.numel()
    assert table[variant]["flops"] == pytest.approx(table["dense"]["flops"], rel=0.02)


@every_variant
def test_a_quick_run_beats_every_model_that_ignores_the_context(variant, table, texts):
    targets = example.make_batches(texts[1], example.QUICK_BATCHES, seed=0)[..., 1:].flatten()
    shares = targets.unique(return_counts=True)[1] / len(targets)
    assert table[variant]["bits"] < -(shares * shares.log2()).sum()


@every_variant
@torch.no_grad()
def test_no_variant_sees_later_bytes_or_other_windows_in_evaluation(variant, ids):
    model, half = example.Transformer(variant), example.CONTEXT // 2
    model(ids)  # in training mode, for the routers that learn cutoffs
    changed = torch.randint_like(ids, 256)
    changed[0, :half] = ids[0, :half]
    difference = (model.eval()(ids) - model(changed))[0, :half].abs().max()
    assert difference < 1e-5  # groups of another size may round differently


def test_the_mixture_of_depths_writes_past_its_context_and_skips_bytes(printed, ids):
    assert f"mixture-of-depths, seed 0 writes {example.PROMPT!r}"[:-1] in printed
    model, prompt = example.Transformer("mixture-of-depths"), bytes(ids[0, :-2].tolist())
    model(ids)  # in training mode, for the cutoffs
    with record(model) as rec:
        text = example.sample(model, prompt, 5, seed=0)
    assert text[:-5] == prompt
    assert text == example.sample(model, prompt, 5, seed=0)
    assert all(rec[path].counts.min() > 0 for path in rec)


def test_no_long_line_is_on_both_sides_of_the_split(texts):
    train, held_out = ({line.strip() for line in text.splitlines()} for text in texts)
    assert len(train) > len(held_out) > 1000
    assert max(map(len, train & held_out)) < 30


def test_the_order_of_the_text_depends_on_the_seed_alone(texts):
    first, again, other = (example.make_batches(texts[0], 2, seed) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert all(bytes(window.tolist()) in texts[0] for window in first[0])


def test_hash_routing_follows_the_byte_and_differs_between_layers():
    model, ids = example.Transformer("hash"), torch.randint(256, (4, example.CONTEXT))
    with record(model) as rec:
        model(ids)
    choices = [rec[path].routings[0].index.flatten() for path in rec]
    same_byte = ids.flatten()[:, None] == ids.flatten()
    assert all((choice[:, None] == choice)[same_byte].all() for choice in choices)
    assert len({tuple(choice.tolist()) for choice in choices}) == example.LAYERS


def test_loss_free_has_no_auxiliary_loss_and_moves_its_biases_once_a_step(texts):
    model, batches = example.Transformer("loss-free"), example.make_batches(texts[0], 1, seed=0)
    example.train(model, batches, "one step")
    with record(model) as rec:
        example.bits_per_byte(model, batches)
    assert rec.aux_loss == 0
    for block in model.blocks:
        assert block.mlp.router.balance_bias.abs().max().item() == pytest.approx(1e-3)
