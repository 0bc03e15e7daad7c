"""Torch's dispatch modes, fake tensors and operator schemas. Only trial runs load this file."""

import contextlib
import contextvars
import functools
import logging
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import nn
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree

from ..errors import FlowError
from .pytorch import Intercepting, is_fake

_FAKE_MODE_OPEN = contextvars.ContextVar("fake_mode_open", default=False)  # in this thread
_FAKE_MODE_LOGGERS = (
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.recording",
    "torch.fx.experimental.symbolic_shapes",
)
real_tensors = _python_dispatch._disable_current_modes
without_function_modes = torch._C.DisableTorchFunction


def global_settings() -> tuple[Any, ...]:
    """Those that choose an operator's kernel or its precision."""
    c = torch._C
    return (
        (c._get_flash_sdp_enabled(), c._get_mem_efficient_sdp_enabled()),
        (c._get_math_sdp_enabled(), c._get_cudnn_sdp_enabled(), c._get_sdp_priority_order()),
        (c._get_cudnn_enabled(), c._get_mkldnn_enabled(), c._get_deterministic_algorithms()),
        (c._get_fp32_precision_getter("cuda", "matmul"), torch.get_default_dtype()),
    )


class TorchDispatchMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode that only its own thread notices.

    Torch's class also sets flags for the whole process, and later puts back the values that it
    found. If two threads overlap, the flags stay set, and `torch.compile` goes by them.
    """

    supports_higher_order_operators = True  # such as `torch.cond`, which a mode sees as a whole

    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[contextlib.ExitStack] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as block:
            if not self.is_infra_mode():
                block.enter_context(_without_compiling())
            _python_dispatch._push_mode(self)
            block.callback(_python_dispatch._pop_mode, vars(self).get("_mode_key"))
            self._blocks.append(block.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        self._blocks.pop().close()


@contextlib.contextmanager
def _without_compiling() -> Iterator[None]:
    """In this block and thread, a compiled function is the plain function.

    Dynamo gives up for good on code that it meets under a dispatch mode, which breaks later calls
    of `flex_attention`. Its one switch for a single thread is to seem to be inside a fake kernel.
    """
    in_kernel: Any = SimpleNamespace(in_kernel_invocation=True, shape_env=None)
    with torch._guards.tracing(torch._guards.TracingContext(in_kernel)):
        yield


class FakeMode(torch._subclasses.FakeTensorMode, TorchDispatchMode):  # type: ignore[misc]
    """Makes fake tensors. To use one of them outside of `opened` is an error."""

    # To fake a GPU that is not there, torch would replace the CUDA device guard of the whole
    # process. In torch 2.11 the new guard dies with its thread, and the next use is a segfault.
    avoid_device_init = False

    def __init__(self) -> None:
        super().__init__(
            allow_non_fake_inputs=True,
            allow_fallback_kernels=False,  # or an operator with no fake kernel would run, on zeros
        )
        self._is_open = False

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Enter this mode in place of the caller's, without the traceback logged for each error."""

        def is_not_ours(_: logging.LogRecord) -> bool:
            return not _FAKE_MODE_OPEN.get()

        loggers = list(map(logging.getLogger, _FAKE_MODE_LOGGERS))
        token = _FAKE_MODE_OPEN.set(True)
        try:
            for logger in loggers:
                logger.addFilter(is_not_ours)
            self._is_open = True
            with real_tensors(), self:
                yield
        finally:
            self._is_open = False
            for logger in loggers:
                logger.removeFilter(is_not_ours)
            _FAKE_MODE_OPEN.reset(token)

    def dispatch(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_open:
            raise FlowError(
                "This is a fake tensor, which some code kept when the shapes of a flow were "
                "checked, perhaps in a closure or a global cache. Clear that cache, and pass "
                "check=False to build and edit."
            )
        return super().dispatch(*args, **kwargs)

    def like(self, tensor: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """A fake with the shape, strides and kind of a tensor. `from_tensor` is slower."""
        with torch._C._DisableTorchDispatch(), without_function_modes():
            meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="meta")
            fake = torch._subclasses.FakeTensor(
                self, meta.requires_grad_(tensor.requires_grad), device
            )
        if isinstance(tensor, nn.Parameter):
            vars(fake)["_is_param"] = True
        return fake


def asks_device_of_fake(operator: Any, args: Any) -> torch.device | None:
    """The answer, if this is torch asking a fake tensor for its device. It asks very often."""
    is_asking = operator is torch.ops.prim.device.default and is_fake(args[0])
    return args[0].fake_device if is_asking else None


def is_fake_limitation(error: Exception) -> bool:
    """Whether an error says that fake tensors can't do something, which real ones may."""
    ours = type(error).__module__.startswith(("torch._subclasses", "torch.fx"))
    return ours or isinstance(error, NotImplementedError)


def fx_wrapped_in(scope: dict[str, Any]) -> list[str]:
    """The globals for which `torch.fx.wrap` was called."""
    wrapped = torch.fx._symbolic_trace._wrapped_fns_to_patch
    return [name for home, name in wrapped if home == id(scope)]


def saved_tensors_hooks() -> Any:
    """The innermost pair, such as that of a checkpoint, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


@functools.cache
def keyword_only_defaults(operation: str) -> dict[str, Any]:
    """Of the ATen operator of this name, in any of its overloads."""
    packet: Any = getattr(torch.ops.aten, operation, None)
    names = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else []
    arguments = (x for name in names for x in getattr(packet, name)._schema.arguments)
    return {x.name: x.default_value for x in arguments if x.kwarg_only}


def arguments_of_operator(operator: Any) -> dict[str, str]:
    """The type of each, by name."""
    return {argument.name: str(argument.type) for argument in operator._schema.arguments}


def tensors_written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The dense tensors among its arguments that an operator may overwrite."""
    found = [args[at] if at < len(args) else kwargs.get(name) for at, name in _written(operator)]
    leaves = pytree.tree_leaves(found) if found else []
    return [x for x in leaves if isinstance(x, torch.Tensor) and x.layout == torch.strided]


@functools.cache
def _written(operator: Any) -> list[tuple[int, str]]:
    arguments = enumerate(operator._schema.arguments if hasattr(operator, "_schema") else ())
    return [(at, x.name) for at, x in arguments if x.alias_info and x.alias_info.is_write]


class FlopCounter(TorchDispatchMode):
    """Gives `add` each operator's FLOPs. Torch's own counter would install global module hooks.

    With `needs_known_operators`, the library's layers leave the fast paths that have no formula.
    """

    def __init__(self, add: Callable[[int], object], needs_known_operators: bool = False) -> None:
        super().__init__()
        self._add, self._formulas = add, flop_formulas()
        self.needs_known_operators = needs_known_operators

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if formula := self._formulas.get(getattr(func, "overloadpacket", None)):
            self._add(formula(*args, **(kwargs or {}), out_val=output))
        return output


def unfused() -> Intercepting:
    """Any function mode turns off the fused attention layers, whose FLOPs torch lacks."""
    return Intercepting(lambda function, args, kwargs: function(*args, **kwargs))


@functools.cache
def flop_formulas() -> dict[Any, Callable[..., int]]:
    """By operator: those of torch's `FlopCounterMode`, and some that it lacks."""
    from torch.utils.flop_counter import flop_registry as known

    aten = torch.ops.aten
    flash_attention = known[aten._scaled_dot_product_flash_attention]
    return known | {
        aten._scaled_dot_product_flash_attention_for_cpu: flash_attention,
        aten.addmm_: known[aten.addmm],
        aten.baddbmm_: known[aten.baddbmm],
        aten.mv: lambda a, *_, **__: 2 * a.numel(),
        aten.dot: lambda a, *_, **__: 2 * a.numel(),
        aten._trilinear: lambda x, weight, *_, **__: 2 * x.shape[0] * weight.numel(),
        aten.mkldnn_rnn_layer: lambda x, from_input, from_state, *_, **__: (
            2 * x.shape[:-1].numel() * (from_input.numel() + from_state.numel())
        ),
    }
