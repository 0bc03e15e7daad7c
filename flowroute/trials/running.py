"""Running a copy of a model on real data, with a private generator and a guard against writes."""

import functools
from collections.abc import Callable, Container
from copy import deepcopy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..errors import FlowError
from ..interop.modes import TorchDispatchMode, arguments_of_operator, tensors_written_by
from ..interop.pytorch import as_parameter_like, handles_operators, is_dtensor, is_fake, is_lazy
from ..routing.streams import tensors_in
from .interrupts import deferring_interrupts, deliver_interrupt
from .model_copy import ModelCopy

Example = tuple[tuple[Any, ...], dict[str, Any]]  # the arguments and the keywords of a call

T = TypeVar("T")
_MOST_BYTES_CLONED = 1 << 30  # for the timed calls, which then need no guard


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
        if overload is None and torch.is_inference_mode_enabled():  # where `dropout` comes whole
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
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


def why_not_real(model: nn.Module, example: Example | None) -> str | None:
    """What stands in the way of a real pass, and the remedy."""
    if example is None:
        return "there is no example. Pass one, as you would call the flow"
    weights = [*model.parameters(), *model.buffers()]
    if any(map(is_lazy, weights)):
        return "a lazy module has no weights yet. Call the flow once"
    if any(x.is_meta or is_fake(x) or is_dtensor(x) for x in (*weights, *tensors_in(example))):
        return "some tensors have no data here. Use a flow and an example that are whole"
    return None


def run_copy(
    model: nn.Module,
    example: Example,
    *,
    training: bool | None = None,
    gradients: bool = False,
    seed: int = 0,
) -> Any:
    """What a copy of the model returns. The model, the example and torch's random state stay.

    `training` is passed to the copy's `train`. With None, each module keeps its mode.
    """

    def job(copy: GuardedCopy) -> Any:
        args, kwargs = own_example(example)
        with torch.set_grad_enabled(gradients), OwnGenerator(seed), copy:
            if training is not None:
                copy.model.train(training)
            return copy.model(*args, **kwargs)

    return on_copy(model, job)


def on_copy(model: nn.Module, job: Callable[["GuardedCopy"], T], timed: bool = False) -> T:
    """Do a job on a copy of a model. If it writes to borrowed memory, start again with clones."""
    cloned = {"buffer"}  # a norm's operator overwrites these without saying so
    while True:
        try:
            with deferring_interrupts(), torch.inference_mode(False):
                copy = GuardedCopy(model, cloned)
                if timed and 0 < copy.borrowed_bytes() <= _MOST_BYTES_CLONED:
                    cloned |= {"parameter", "in an object"}
                    copy = GuardedCopy(model, cloned)
                return job(copy)
        except _WriteError as error:
            if error.args[0] in cloned:
                raise FlowError(
                    "The model overwrites one of its own tensors through a closure or a global, so "
                    "a trial run would change it. Reach that tensor through `self`."
                ) from None
            cloned.add(error.args[0])


def own_example(example: Any) -> Any:
    return ModelCopy(lambda x, _: x.detach().clone()).example(example)


class _WriteError(BaseException):  # so that the model's own `except Exception` lets it pass
    """Its argument is the kind of tensor that the model was about to overwrite."""


class GuardedCopy(TorchDispatchMode):
    """A copy of a model, which borrows the memory of the kinds of tensor that are not `cloned`.

    Inside `with`, no operator overwrites a tensor of the original.
    """

    def __init__(self, model: nn.Module, cloned: Container[str]) -> None:
        super().__init__()
        self.redirects = 0  # how many operators got a clone in place of its original
        self._cloned = cloned
        self._kinds: dict[Any, str] = {}  # of the originals, by storage
        self._clones: dict[int, Tensor] = {}  # by the id of the original
        self.copier = ModelCopy(self._copy_of)
        self.model = self.copier.module(model)

    def borrowed_bytes(self) -> int:
        return sum(x.nbytes() for x, kind in self._kinds.items() if kind not in self._cloned)

    def _copy_of(self, tensor: Tensor, is_in_object: bool) -> Tensor:
        if is_lazy(tensor):
            return deepcopy(tensor)
        is_parameter = isinstance(tensor, nn.Parameter)
        kind = "parameter" if is_parameter else "in an object" if is_in_object else "buffer"
        # A subclass that handles operators itself, as a quantized weight does, wraps its memory.
        is_dense = tensor.layout == torch.strided and not handles_operators(tensor)
        if is_dense:
            self._kinds[tensor.untyped_storage()] = kind
        copy = tensor.data
        if kind in self._cloned or not is_dense:
            copy = self._clones[id(tensor)] = copy.clone()
        if is_parameter and handles_operators(tensor):
            copy = nn.Parameter(copy, tensor.requires_grad)
        elif is_parameter:
            copy = as_parameter_like(tensor, copy)
        vars(copy).update(vars(tensor) | vars(copy))
        return copy

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        deliver_interrupt()
        if any(id(x) in self._clones for x in args):  # a closure has reached the original model
            args = [self._clones.get(id(x), x) for x in args]
            self.redirects += 1
        for x in tensors_written_by(func, args, kwargs or {}):
            if x.untyped_storage() in self._kinds:
                raise _WriteError(self._kinds[x.untyped_storage()])
        return func(*args, **(kwargs or {}))
