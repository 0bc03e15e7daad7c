"""Running a user's model without drawing from torch's global generator, which others share."""

import functools
from typing import Any

import torch

from ._torch import TorchDispatchMode, arguments_of_operator, is_fake


class OwnGenerator(TorchDispatchMode):
    """In this block and thread, torch draws from generators that start at `seed`.

    An operator that takes no generator, such as fused attention with dropout on CUDA, still draws
    from the global one, as in any call of the model. No state is ever set back.
    """

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self.draws = 0  # how many operators have drawn
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        like = next((x for x in args if isinstance(x, torch.Tensor)), None)
        device = torch.device(kwargs.get("device") or ("cpu" if like is None else like.device))
        if device.type == "meta" or is_fake(like):
            return func(*args, **kwargs)
        if func is torch.ops.aten.native_dropout.default and args[2] is not False:
            keep = torch.empty_like(args[0]).bernoulli_(1 - args[1], generator=self._for(device))
            return args[0] * keep / ((1 - args[1]) or 1), keep.bool()
        overload = _with_generator(func)
        if overload is None or any(isinstance(x, torch.Generator) for x in args):
            return func(*args, **kwargs)
        return overload(
            *args, **kwargs | {"generator": kwargs.get("generator") or self._for(device)}
        )

    def _for(self, device: torch.device) -> torch.Generator:
        self.draws += 1
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[device]


@functools.cache
def _with_generator(operator: Any) -> Any:
    """The overload that takes the same arguments and a generator, or None."""
    wanted = arguments_of_operator(operator) | {"generator": "Optional[Generator]"}
    overloads = (getattr(operator.overloadpacket, x) for x in operator.overloadpacket.overloads())
    return next((x for x in overloads if arguments_of_operator(x) == wanted), None)
