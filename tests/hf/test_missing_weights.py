"""Our layers in a user's `PreTrainedModel`, loaded by stock `from_pretrained`."""

import inspect
import math

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

from flowroute import (
    FlowBuilder,
    FlowError,
    GroupedLinear,
    GroupedMLP,
    Loop,
    MixtureOfDepths,
    MoE,
    SoftMoE,
    Switch,
    from_module,
    hf,
    routers,
)
from flowroute.patterns import upcycle

from .models import SMALL


@pytest.fixture(autouse=True)
def raw_memory_is_nan():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    assert torch.empty(3).isnan().all()
    yield
    torch.use_deterministic_algorithms(before)


class Config(transformers.PreTrainedConfig):
    model_type = "holds_a_layer"


def model_class(build, initialise=lambda module: None):
    class Model(transformers.PreTrainedModel):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            self.stem, self.layer = nn.Linear(16, 16), build()
            self.post_init()

        def _init_weights(self, module):
            super()._init_weights(module)
            initialise(module)

        def forward(self, x):
            return self.layer(self.stem(x))

    return Model


def saved(cls, folder, keeps=lambda key: key.startswith("stem")):
    """Write a checkpoint in which no value is an initial one, and return its tensors."""
    state = {
        k: x + 1 + (torch.rand(x.shape) / 9).to(x) for k, x in cls(Config()).state_dict().items()
    }
    state = {key: x for key, x in state.items() if keeps(key)}
    Config().save_pretrained(folder)
    save_file(state, folder / "model.safetensors")
    return state


def switch_with(router):
    return lambda: Switch(router(16, 4), GroupedMLP(16, 16, 4, gated=False), row_dims=-1)


LAYERS = {
    "moe": lambda: MoE(16, 16, 4, bias=True, bias_rate=1e-3),
    "linear": lambda: Switch(
        routers.TopKRouter(16, 4), GroupedLinear(16, 16, 4, bias=True), row_dims=-1
    ),
    "gumbel": switch_with(routers.GumbelRouter),
    "sinkhorn": switch_with(routers.SinkhornRouter),
    "threshold": switch_with(routers.ThresholdRouter),
    "choice": switch_with(routers.ExpertChoiceRouter),
    "soft": lambda: SoftMoE(16, GroupedMLP(16, 16, 4)),
    "depths": lambda: MixtureOfDepths(16, nn.Tanh()),
    "loop": lambda: Loop(nn.Tanh(), until=routers.LearnedHalting(16), max_steps=3, row_dims=2),
    "gate": lambda: FlowBuilder().gate(routers.SigmoidGate(16, 2), [nn.Tanh(), nn.GELU()]).build(),
}


def assert_initial(actual, fresh, key):
    """`fresh` is the same tensor of a new layer. Its weights all have 16 inputs."""
    if "weight" in key or "_proj" in key or key == "branches.bias":
        assert 0.7 / math.sqrt(16) < actual.abs().max() <= 1 / math.sqrt(16), key
    else:
        assert_close(actual, fresh, msg=key)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_without_weights_starts_like_a_new_one(kind, tmp_path):
    cls = model_class(LAYERS[kind])
    saved(cls, tmp_path)
    fresh = LAYERS[kind]().state_dict()
    for model in (cls.from_pretrained(tmp_path), cls(Config())):
        for key, tensor in model.layer.state_dict().items():
            assert_initial(tensor, fresh[key], key)
        assert model.eval()(torch.randn(2, 5, 16)).isfinite().all()


@pytest.mark.parametrize("kind", ["moe", "loop", "choice"])
def test_one_missing_tensor_leaves_the_loaded_ones_alone(kind, tmp_path):
    cls, fresh = model_class(LAYERS[kind]), LAYERS[kind]().state_dict()
    for missing in (key for key in fresh if "cutoffs" not in key):
        state = saved(cls, tmp_path, lambda key, missing=missing: key != f"layer.{missing}")
        loaded = cls.from_pretrained(tmp_path).state_dict()
        assert_initial(loaded.pop(f"layer.{missing}"), fresh[missing], missing)
        assert_close(dict(loaded), state, rtol=0, atol=0)


def test_a_loaded_router_without_its_cutoffs_refuses_causal_evaluation(tmp_path):
    cls, x = model_class(LAYERS["depths"]), torch.randn(2, 5, 16)
    saved(cls, tmp_path, lambda key: "cutoffs" not in key)
    model = cls.from_pretrained(tmp_path)
    with pytest.raises(FlowError, match="saved without the cutoffs"):
        model(x)
    model.train()(x)
    assert model.eval()(x).isfinite().all()


@pytest.mark.parametrize("kind", ["moe", "choice"])
def test_float32_buffers_load_exactly_into_a_bfloat16_model(kind, tmp_path):
    cls = model_class(LAYERS[kind])
    state = saved(cls, tmp_path, lambda key: True)
    model = cls.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert {x.dtype for x in model.parameters()} == {torch.bfloat16}
    buffers = dict(model.named_buffers())
    assert buffers
    assert_close(buffers, {key: state[key] for key in buffers}, rtol=0, atol=0)


def test_the_models_own_initialiser_has_the_last_word(tmp_path):
    def initialise(module):
        if isinstance(module, GroupedMLP):
            module.down_proj.data.zero_()

    cls = model_class(LAYERS["moe"], initialise)
    saved(cls, tmp_path)
    experts = cls.from_pretrained(tmp_path).layer.branches
    assert not experts.down_proj.any()
    assert_initial(experts.gate_up_proj, None, "gate_up_proj")


def test_a_subclass_of_a_router_is_initialised_by_its_own_method(tmp_path):
    class Tempered(routers.TopKRouter):
        def __init__(self, *args):
            super().__init__(*args)
            self.heat = nn.Parameter(torch.full((), 3.0))

        def reset_parameters(self):
            self.weight.data.zero_()
            self.heat.data.fill_(3)

    cls = model_class(switch_with(Tempered))
    state = saved(cls, tmp_path, lambda key: "heat" not in key)
    router = cls.from_pretrained(tmp_path).layer.router
    assert router.heat == 3
    assert torch.equal(router.weight, state["layer.router.weight"])


class Upcycled(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        upcycle(self, 4, k=2)


def test_a_model_that_upcycles_itself_loads_a_dense_checkpoint_and_its_own(tmp_path):
    dense = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL))
    dense.save_pretrained(tmp_path / "dense")
    model, ids = Upcycled.from_pretrained(tmp_path / "dense"), torch.randint(1, 32, (2, 5))
    moe = next(module for module in model.modules() if isinstance(module, MoE))
    assert_initial(moe.router.weight, None, "weight")
    assert_initial(moe.branches.gate_up_proj, None, "gate_up_proj")
    model.save_pretrained(tmp_path / "own")
    loaded = hf.from_pretrained(tmp_path / "own", model_class=Upcycled)
    assert_close(loaded(ids).logits, model(ids).logits)


@pytest.mark.parametrize("how", ["upcycled", "assigned"])
def test_post_init_keeps_the_weights_that_a_layer_already_has(how):
    if how == "upcycled":
        layer = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL))
        upcycle(layer, 4, k=2)
    else:
        with torch.device("meta"):
            layer = LAYERS["moe"]()
        layer.load_state_dict(LAYERS["moe"]().state_dict(), assign=True)
    before = {key: x.clone() for key, x in layer.state_dict().items()}
    assert_close(dict(model_class(lambda: layer)(Config()).layer.state_dict()), before)


def test_init_weights_fills_a_model_that_came_off_the_meta_device():
    with torch.device("meta"):
        model = model_class(LAYERS["moe"])(Config())
    experts = model.to_empty(device="cpu").layer.branches
    inspect.getmembers(experts)  # as a debugger does
    assert experts.down_proj.isnan().all()
    model.init_weights()
    assert_initial(experts.down_proj, None, "down_proj")


def flow_with_values(device):
    builder = FlowBuilder(nn.Tanh()).parameter("gain", torch.full((16,), 2.0, device=device))
    builder.constant("order", torch.arange(16, device=device).flip(0))
    builder.constant("table", {"a": torch.full((16,), 3.0, device="cpu")})
    builder.through(lambda x, gain, order, table: x[..., order] * gain + table["a"])
    return builder.using("gain", "order", "table").build()


class Shifted(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.gain = nn.Parameter(torch.full((16,), 2.0, device=device))
        self.register_buffer("shift", torch.full((16,), 3.0, device=device), persistent=False)

    def forward(self, x):
        return x * self.gain + self.shift


FLOWS = {
    "built": flow_with_values,
    "traced": lambda device: from_module(
        nn.Sequential(Shifted(device)), example=torch.ones(16, device=device)
    ),
}


@pytest.mark.parametrize("kind", FLOWS)
def test_a_flow_gets_back_the_values_that_it_was_given(kind, tmp_path):
    cls, x = model_class(lambda: FLOWS[kind]("cpu")), torch.randn(3, 16)
    saved(cls, tmp_path)
    assert_close(cls.from_pretrained(tmp_path).layer(x), FLOWS[kind]("cpu")(x))
    assert_close(cls(Config()).layer(x), FLOWS[kind]("cpu")(x))
    state = saved(cls, tmp_path, lambda key: True)
    assert_close(dict(cls.from_pretrained(tmp_path).state_dict()), state)


@pytest.mark.parametrize(
    ("kind", "name"), [("built", "gain"), ("built", "order"), ("traced", "gain")]
)
def test_a_missing_value_of_a_flow_that_was_made_on_meta_is_refused(kind, name, tmp_path):
    cls = model_class(lambda: FLOWS[kind](None))
    saved(cls, tmp_path, lambda key: not key.endswith(name))
    with pytest.raises(FlowError, match=f"lacks a flow's tensor '{name}'.*device='cpu'"):
        cls.from_pretrained(tmp_path)


def test_the_models_initialiser_may_set_the_values_of_a_flow(tmp_path):
    def initialise(module):
        if hasattr(module, "gain"):
            module.gain.data.fill_(2)
            module.order.copy_(torch.arange(16).flip(0))

    cls, x = model_class(lambda: flow_with_values(None), initialise), torch.randn(3, 16)
    saved(cls, tmp_path)
    assert_close(cls.from_pretrained(tmp_path).layer(x), flow_with_values("cpu")(x))
