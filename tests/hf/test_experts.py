"""Against transformers itself, on tiny random configurations."""

import subprocess
import sys
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.integrations.moe import use_experts_implementation

import flowroute
from flowroute import FlowError
from flowroute.experts import stacked

from ..helpers import gradients
from .models import FAMILIES, block_of, tiny


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_gives_the_same_logits_and_gradients_with_our_experts(device, monkeypatch, family):
    model, ids = tiny(family).to(device), torch.randint(1, 32, (2, 9), device=device)
    if not any(hasattr(module, "is_transposed") for module in model.modules()):
        pytest.skip("in this version of transformers the family does not use the interface")
    parameters, expected, calls = list(model.parameters()), model(ids).logits, []
    addresses, run = [p.data_ptr() for p in parameters], flowroute.experts.stock.run_experts
    monkeypatch.setattr(
        flowroute.experts.stock, "run_experts", lambda *a: calls.append(a[2]) or run(*a)
    )
    flowroute.hf.register()
    model.set_experts_implementation("flowroute")
    actual = model(ids).logits
    assert {w.data_ptr() for w in calls[0] if w is not None} <= set(addresses)
    close = {"rtol": 1e-3, "atol": 1e-4}
    assert_close(actual, expected, **close)
    assert_close(gradients(actual, parameters), gradients(expected, parameters), **close)


@pytest.mark.parametrize("path", ["compiled", "grouped_mm"])
@pytest.mark.parametrize("family", ["gpt_oss", "aria_text"])
def test_transposed_experts_are_right_on_the_other_paths(device, monkeypatch, family, path):
    model = tiny(family, intermediate_size=8).to(device)
    experts = block_of(model).experts
    if not hasattr(experts, "is_transposed"):
        pytest.skip("in this version of transformers the family does not use the interface")
    x, weight = (torch.randn(9, n, device=device, requires_grad=True) for n in (16, 2))
    index, sources = torch.rand(9, 5, device=device).topk(2).indices, [x, weight]
    expected, run = experts(x, index, weight), experts
    flowroute.hf.register(backend="torch")
    model.set_experts_implementation("flowroute")
    if path == "compiled":
        run = torch.compile(experts, backend="aot_eager", fullgraph=True)
    else:
        monkeypatch.setattr(stacked, "has_kernel", lambda device, dtype: True)
    actual, sources = run(x, index, weight), [*sources, *experts.parameters()]
    close = {"rtol": 1e-3, "atol": 1e-4}
    assert_close(actual, expected, **close)
    assert_close(gradients(actual, sources), gradients(expected, sources), **close)


def test_the_registered_backend_reaches_the_experts():
    model = tiny("mixtral", hidden_act="tanh")
    flowroute.hf.register(backend="triton")
    model.set_experts_implementation("flowroute")
    with pytest.raises(FlowError, match="no kernel for this activation"):
        model(torch.tensor([[1, 2]]))
    with pytest.raises(FlowError, match="backend is 'cuda'"):
        flowroute.hf.register(backend="cuda")


@pytest.mark.parametrize("act_fn", [nn.Tanh, nn.PReLU, lambda: nn.ELU(inplace=True)])
@pytest.mark.parametrize("flag", ["is_concatenated", "has_gate", "has_post_expert_norm"])
def test_every_flag_is_honoured_with_any_activation(device, act_fn, flag):
    normed = flag == "has_post_expert_norm"
    if flag not in use_experts_implementation.__kwdefaults__:
        pytest.skip("this version of transformers has no such flag")

    @use_experts_implementation(**{flag: normed})
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.up_proj = nn.Parameter(torch.randn(3, 5, 4))
            self.gate_up_proj = nn.Parameter(torch.randn(3, 10, 4))
            self.down_proj = nn.Parameter(torch.randn(3, 4, 5))
            self.act_fn = act_fn()

        def _apply_post_expert_norm(self, y, expert_ids):
            return nn.functional.normalize(y, dim=-1) * (expert_ids[..., None] + 1)

        def forward(self, x, index, weight):
            e = index.clamp(max=2)
            pre = torch.einsum(
                "tkfd,td->tkf", (self.gate_up_proj if self.has_gate else self.up_proj)[e], x
            )
            gate, up = pre.chunk(2, -1) if self.is_concatenated else (pre[..., ::2], pre[..., 1::2])
            hidden = self.act_fn(gate.clone()) * up if self.has_gate else self.act_fn(pre)
            y = torch.einsum("tkdh,tkh->tkd", self.down_proj[e], hidden)
            y = self._apply_post_expert_norm(y, e) if normed else y
            return (y * (weight * (index < 3))[..., None]).sum(1)

    flowroute.hf.register()
    experts = Experts(types.SimpleNamespace(_experts_implementation="eager")).to(device).double()
    experts._is_expert_parallel = True  # so that the index 3 is another rank's
    x, weight = (torch.randn(8, n, device=device).double().requires_grad_() for n in (4, 2))
    index, sources = torch.randint(4, (8, 2), device=device), [x, weight, *experts.parameters()]
    expected = experts(x, index, weight)
    experts.config._experts_implementation = "flowroute"
    actual = experts(x, index, weight)
    assert_close(actual, expected)
    assert_close(gradients(actual, sources), gradients(expected, sources))


def test_without_transformers_the_error_names_the_extra():
    script = "import sys; sys.modules['transformers'] = None; import flowroute; flowroute.hf"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install ".[hf]"' in done.stderr
