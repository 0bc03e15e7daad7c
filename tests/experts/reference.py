"""The slow twin of the GPU paths, and a comparison that suits 16-bit types."""

import torch
from torch.nn import functional
from torch.testing import assert_close

from flowroute.experts.activations import NAMED

# Of the largest element. A result has been rounded to its type up to four times on its way.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}


def expert_by_expert(x, weight, up, down, up_bias, down_bias, *, index, keep, activation, gated):
    """[rows, dim] -> [rows, dim], with `weight`, `index` and `keep` of [rows, k]."""
    out = torch.zeros_like(x)
    for e, (first, second) in enumerate(zip(up.unbind(), down.unbind(), strict=True)):
        rows, slots = ((index == e) & keep).nonzero(as_tuple=True)
        pre = functional.linear(x[rows], first, None if up_bias is None else up_bias[e])
        width = second.shape[1]
        hidden = NAMED[activation].function(pre[:, :width]) * (pre[:, width:] if gated else 1)
        y = functional.linear(hidden, second, None if down_bias is None else down_bias[e])
        out = out.index_add(0, rows, y * weight[rows, slots, None])
    return out


def expected_results(inputs, grad, precision=torch.float64, **routing):
    """The output, and then the gradient of each of `inputs`, or None for one that is None."""
    wide = [None if t is None else t.detach().to(precision).requires_grad_() for t in inputs]
    out = expert_by_expert(*wide, **routing)
    grads = iter(torch.autograd.grad(out, [t for t in wide if t is not None], grad.to(precision)))
    return [out.detach(), *(None if t is None else next(grads) for t in wide)]


def assert_near(actual, expected, dtype):
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert (ours is None) == (theirs is None), f"result {number}"
        if ours is not None:
            largest = theirs.detach().abs().max().item() if theirs.numel() else 0
            assert_close(
                ours.to(theirs.dtype),
                theirs,
                rtol=0,
                atol=TOLERANCES[dtype] * largest,
                msg=lambda message, number=number: f"result {number}: {message}",
            )
