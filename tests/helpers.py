import contextlib
import sys
import threading
from collections import Counter

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from flowroute import FlowBuilder, Switch


def routed(routing, branches, **options):
    """A switch whose router always returns `routing`."""
    return Switch(lambda stream: routing, branches, **options)


def linears(n, width=4, device=None):
    return [nn.Linear(width, width, device=device) for _ in range(n)]


class Spy(nn.Module):
    """Returns its stream, and remembers it."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, stream):
        self.seen.append(stream)
        return stream


class Operators(TorchDispatchMode):
    """Counts the ATen operators that run, by name."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def python_calls():
    """Counts the Python calls in this block and in the threads that it starts, by code object."""
    calls, own, others = Counter(), sys.getprofile(), threading.getprofile()

    def count(frame, event, _):
        if event == "call":
            calls[frame.f_code] += 1

    threading.setprofile(count)
    sys.setprofile(count)
    try:
        yield calls
    finally:
        sys.setprofile(own)
        threading.setprofile(others)


def gradients(output, sources):
    """The gradients of a fixed random projection of `output`, with zeros in place of None."""
    generator = torch.Generator().manual_seed(0)
    projection = torch.randn(output.shape, generator=generator).to(output)
    if not output.requires_grad:
        return [torch.zeros_like(source) for source in sources]
    return list(torch.autograd.grad(output, sources, projection, materialize_grads=True))


def chain(*layers, shape=None, **build):
    """A flow of these layers. With `shape`, its input declares one."""
    builder = FlowBuilder().input("x", shape=shape)
    for layer in layers:
        builder.through(layer)
    return builder.build(**build)


def model_of(forward, **members):
    """A module of its own class with this forward. Plain tensors become buffers."""
    model = type("Model", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        is_buffer = isinstance(member, torch.Tensor) and not isinstance(member, nn.Parameter)
        model.register_buffer(name, member) if is_buffer else setattr(model, name, member)
    return model
