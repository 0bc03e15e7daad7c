"""`flowroute.early_exit` on modules as people write them."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from flowroute import FlowBuilder, FlowError, MoE, calibrate, early_exit, record

pytestmark = pytest.mark.filterwarnings("ignore:At an agreement", "ignore:.*nested.tensor")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)

    def forward(self, x):
        out = self.norm(self.conv(x))
        out += x
        return out.relu_()


class ResNet(nn.Module):
    after = ("layer2", "layer1.0")

    def __init__(self):
        super().__init__()
        self.stem, self.fc = nn.Conv2d(3, 4, 3), nn.Linear(4, 3)
        self.layer1, self.layer2, self.layer3 = (nn.Sequential(Block(), Block()) for _ in range(3))

    def forward(self, x):
        n = x.size(0)
        x = self.layer3(self.layer2(self.layer1(self.stem(x))))
        return self.fc(x.view(n, 4, -1).mean(2))

    def batch(self, n):
        return {"x": torch.randn(n, 3, 6, 6)}


class Text(nn.Module):
    """Its mask is true for padding, and is made inside. Its positions have no rows."""

    after = ("encoder.layers.0", "encoder.layers.1")

    def __init__(self, batch_first=True):
        super().__init__()
        self.embed, self.fc, self.batch_first = nn.Embedding(20, 8), nn.Linear(8, 3), batch_first
        layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 3, nn.LayerNorm(8), batch_first)

    def forward(self, ids):
        is_padding, x = ids == 0, self.embed(ids) + torch.arange(ids.shape[1])[:, None].sin()
        x = self.encoder(
            x if self.batch_first else x.transpose(0, 1), src_key_padding_mask=is_padding
        )
        x = (x if self.batch_first else x.transpose(0, 1)).masked_fill(is_padding[..., None], 0)
        return {"logits": self.fc(x.sum(1) / (~is_padding).sum(1, keepdim=True))}

    def batch(self, n):
        return {
            "ids": torch.randint(1, 20, (n, 7)) * (torch.arange(7) < torch.randint(2, 8, (n, 1)))
        }


class Skips(nn.Module):
    """A second input and an early value go around the exits, and a layer returns a tuple."""

    after = ("conv", "rnn")

    def __init__(self):
        super().__init__()
        self.conv, self.rnn = nn.Conv1d(2, 5, 3), nn.LSTM(5, 6, batch_first=True)
        self.experts, self.fc = MoE(6, 4, 2), nn.Linear(6, 3)

    def forward(self, signal, age, scale=1.0):
        x = self.conv(signal)
        out, (state, _) = self.rnn(x.transpose(1, 2))
        x = self.experts(out[:, -1] + state[0]) + x.mean((1, 2))[:, None] + 0.1 * age[:, None]
        return self.fc(x * scale)

    def batch(self, n):
        return {"signal": torch.randn(n, 2, 9), "age": torch.rand(n)}


def logits_of(out):
    return out["logits"] if isinstance(out, dict) else out


def with_exits(model, **options):
    with torch.no_grad():  # so that its classes are about equally common
        model.fc.bias -= logits_of(model.eval()(**model.batch(99))).mean(0)
    batches = [model.batch(250) for _ in range(4)]
    options = {"after": model.after, "agreement": 0.9, "progress": False} | options
    return early_exit(model.train(), batches, **options)


@pytest.mark.parametrize("make", [ResNet, Text, lambda: Text(False), Skips])
@torch.no_grad()
def test_rows_leave_early_and_the_others_get_the_models_own_output(make):
    model = make()
    fast, new = with_exits(model, confidence=0.999), model.batch(2000)
    with record(fast) as rec:
        out = fast(**new)
    own = model(**new)
    assert type(out) is type(own)
    ours, own, last = logits_of(out), logits_of(own), rec["cascade"].steps == 2
    assert last.float().mean() < 0.7
    assert (ours.argmax(1) == own.argmax(1)).float().mean() >= 0.9
    assert_close(ours[last], own[last], rtol=1e-4, atol=1e-4)
    assert fast.report.costs[0] < fast.report.costs[1] < fast.report.costs[2]
    fast.set_agreement(0.98)
    few = [x[:30] for x in new.values()]
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert_close(twin(*few), fast(*few))
    for row in range(4):
        assert_close(
            logits_of(fast(*[x[row : row + 1] for x in few]))[0], logits_of(fast(*few))[row]
        )
    fast.cascade.until.threshold = [math.inf] * 2
    assert_close(fast(**new), model(**new))


@torch.no_grad()
def test_an_early_answer_does_not_depend_on_the_padding():
    fast, ids = with_exits(Text()), torch.tensor([[3, 4, 5]])
    fast.cascade.until.threshold = [0, 0]
    assert_close(fast(ids), fast(nn.functional.pad(ids, (0, 4))))


@torch.no_grad()
def test_later_layers_get_only_the_rows_that_stay_and_the_model_is_not_changed():
    model, seen = ResNet(), []
    fast, x = with_exits(model), model.batch(50)["x"]
    before = copy.deepcopy(model.state_dict())
    model.layer3.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    fast.cascade.until.threshold = [
        math.inf,
        fast.cascade(*[(x,)], shared={}, all_exits=True)[1].softmax(1).amax(1).median(),
    ]
    with record(fast) as rec:
        fast(x)
    assert seen == [50, rec["cascade"].counts[2]] == [50, 24]
    assert_close(model.state_dict(), before)
    assert len(list(fast.parameters())) == len(list(model.parameters())) + 4
    model.stem.weight.add_(1)
    with pytest.warns(UserWarning, match="early exits are closed"):
        assert_close(fast(x), model(x))


@torch.no_grad()
def test_it_loads_a_state_dict_compiles_and_takes_a_budget():
    fast, other, x = with_exits(ResNet()), with_exits(ResNet()), torch.randn(40, 3, 6, 6)
    other.load_state_dict(fast.state_dict())
    assert_close(other(x), fast(x))
    torch.compiler.reset()
    assert_close(torch.compile(fast, backend="eager")(x), fast(x))
    assert_close(torch.export.export(fast, (x,)).module()(x), fast(x))
    report = calibrate(fast, [torch.randn(300, 3, 6, 6)], budget=0.5)
    assert report.cost_share < 0.5
    assert fast.report == report


@pytest.mark.parametrize(
    ("last", "n_outputs"),
    [
        (nn.Softmax(1), 3),
        (nn.LogSoftmax(1), 3),
        (nn.Identity(), 1),
        (nn.Sequential(nn.Sigmoid(), nn.Flatten(0)), 1),
    ],
)
@torch.no_grad()
def test_early_answers_have_the_models_form(last, n_outputs):
    layers = nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, n_outputs)
    model, x = nn.Sequential(*layers, last), 2 * torch.randn(2000, 4)
    layers[-1].bias -= model[:-1](x).mean(0)
    loader = DataLoader(TensorDataset(x, torch.zeros(2000).long()), 100)
    fast = early_exit(model, loader, after=["1"], agreement=0.95, progress=False)
    assert fast.report.mean_depth < 1.2
    assert_close(fast(x), model(x), rtol=0, atol=0.1)
    own = model(x).reshape(2000, -1)
    labels = own.argmax(1) if n_outputs > 1 else own[:, 0] > last(torch.zeros(1, 1)).item()
    assert calibrate(fast, [x], labels=[labels], accuracy=0.95).mean_depth < 1.2


class Small(nn.Module):
    """`ending` gets the logits and the labels."""

    def __init__(self, ending=lambda out, labels: out):
        super().__init__()
        self.first, self.fc, self.ending = nn.Linear(4, 16), nn.Linear(16, 3), ending
        self.register_buffer("mean", torch.ones(4))

    def forward(self, x, labels=None):
        return self.ending(self.fc(self.first(x - self.mean)), labels)


def small_with_exits(model, batches=None):
    batches = batches or [torch.randn(200, 4)]
    return early_exit(model, batches, after=["first"], agreement=0.9, progress=False)


@pytest.mark.parametrize("as_dict", [False, True])
@torch.no_grad()
def test_a_model_that_could_take_the_labels_of_a_loader_does_not_get_them(as_dict):
    model = Small(lambda out, labels: out if labels is None else out + 9 * torch.eye(3)[labels])
    rows = [{"x": x, "labels": 2} if as_dict else (x, 2) for x in torch.randn(200, 4)]
    fast, x = small_with_exits(model, DataLoader(rows, 50)), torch.randn(50, 4)
    assert_close(fast(x), model(x), rtol=0, atol=0.02)


@torch.no_grad()
def test_a_loaders_last_item_that_may_be_labels_or_an_optional_input_is_not_guessed():
    class Aged(Small):
        def forward(self, x, age=None):
            return super().forward(x if age is None else x + age[:, None])

    model, x, age = Aged(), torch.randn(200, 4), torch.randint(3, (200,))
    with pytest.raises(FlowError, match="may be labels or an input"):
        small_with_exits(model, DataLoader(TensorDataset(x, age), 50))
    for batch in ((x, age), {"x": x, "age": age}):
        assert_close(small_with_exits(model, [batch])(x, age), model(x, age), rtol=0, atol=0.02)


@torch.no_grad()
def test_a_model_may_end_with_squeeze_and_is_cast_with_the_result():
    model, x = Small(lambda out, _: out.squeeze()), torch.randn(5, 4)
    fast = small_with_exits(model).bfloat16()
    fast.cascade.until.threshold = [math.inf]
    assert_close(fast(x.bfloat16()), model(x.bfloat16()))
    assert fast(x[:1].bfloat16()).shape == (1, 3)


def test_the_number_of_rows_as_a_plain_number_is_named():
    with pytest.raises(FlowError, match=r"write `x.shape\[0\]` in place of `len\(x\)`"):
        small_with_exits(Small(lambda out, _: out.view(len(out), -1)))


@pytest.mark.parametrize("pads_left", [False, True])
@torch.no_grad()
def test_a_mean_over_the_padding_of_torchs_encoder_stays_the_same(pads_left):
    class Naive(Text):
        def forward(self, ids):
            ids = ids.flip(1) if pads_left else ids
            return self.fc(self.encoder(self.embed(ids), src_key_padding_mask=ids == 0).mean(1))

    fast = with_exits(model := Naive())
    fast.cascade.until.threshold = [math.inf] * 2
    assert_close(fast(**(new := model.batch(9))), model(**new))


@torch.no_grad()
def test_a_mask_that_is_none_for_the_first_batch_follows_the_rows_of_later_ones():
    classifiers = pytest.importorskip("tests.hf.classifiers")
    model = classifiers.classifier("bert")
    *batches, new = [classifiers.batch_of("bert", 300) for _ in range(3)]
    batches[0]["attention_mask"][:] = 1
    fast = early_exit(model, batches, after=["bert.encoder.layer.1"], agreement=0.9, progress=False)
    with record(fast) as rec:
        logits = fast(**new).logits
    last = rec["cascade"].steps == 1
    assert 0 < last.sum() < 300
    assert_close(logits[last], model(**new).logits[last], rtol=1e-4, atol=1e-4)


def test_it_takes_a_flow_and_batches_of_one_row_and_shows_its_progress(capsys):
    flow = FlowBuilder(nn.Linear(4, 8)).tag("wide").also(nn.Linear(8, 8)).through(nn.Linear(8, 2))
    rows = torch.randn(40, 4).split(1)
    fast = early_exit(flow.build(), rows, after=["linear"], agreement=0.8)
    shown = capsys.readouterr().err
    assert "batch 40 of 40" in shown
    assert str(fast.report) in shown


class Mixing(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize(
    ("model", "after", "words"),
    [
        (ResNet(), "layer2", "`after` is 'layer2'. Pass a list"),
        (ResNet(), ["layer4"], "no submodule 'layer4'. Did you mean 'layer"),
        (ResNet(), ["fc"], "would skip all or nothing"),
        (Text(), ["encoder.layers.0.linear1"], "inside 'encoder.layers.0', which can't be traced"),
        (nn.Sequential(nn.Linear(3, 3), Mixing()), ["0"], "must not depend on each other"),
        (nn.Sequential(nn.Linear(3, 3), nn.RNN(3, 3)), ["0"], "returns its logits alone"),
        (abs, ["0"], "Pass an nn.Module"),
    ],
)
def test_a_mistake_is_named(model, after, words):
    batch = model.batch(9) if hasattr(model, "batch") else torch.randn(9, 3)
    with pytest.raises(FlowError, match=words):
        early_exit(model, [batch], after=after, progress=False)
