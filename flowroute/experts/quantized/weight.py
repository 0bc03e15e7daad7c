"""`QuantizedWeight`: what a module holds in the place of a float weight.

It keeps that weight's name, shape and type, so peft and a model's own code find what they expect.
`linear`, `embedding` and the stacked experts use its codes. Any other operator gets its floats,
and it changes only as a whole. In a `state_dict`, it is a plain tensor of its stored bytes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...errors import FlowError
from ...interop.pytorch import (
    autocast_dtype,
    is_traced,
    pytree,
    tensor_tables,
    view_base,
    without_torch_function,
    wrapper_tensor,
    writes_to,
)
from ...interop.transformers import wrap_save_pretrained
from . import kernels
from .codes import STORED_BLOCK, Codes, bits_of, encode, floats, in_blocks, kernel_block, room_for

aten = torch.ops.aten

_FROZEN = (
    "A quantized weight can't be trained or changed in place. To train it, as peft's "
    "modules_to_save does, add the adapter first and quantize afterwards. To merge an adapter, "
    "load it onto the float model."
)


class QuantizedWeight(Tensor):
    """[outputs, inputs], or a stack of those. If `flipped`, the inputs come first."""

    stored: Tensor
    form: tuple[int, ...]  # as `Codes.form`
    float_type: torch.dtype

    def __new__(cls, stored: Tensor, form: Sequence[int], dtype: torch.dtype) -> Any:
        outputs, inputs, _, flipped = form
        stack = stored.shape[: -2 if bits_of(stored) == 8 else -3]
        shape = (*stack, inputs, outputs) if flipped else (*stack, outputs, inputs)
        return wrapper_tensor(cls, shape, dtype, stored.device)

    def __init__(self, stored: Tensor, form: Sequence[int], dtype: torch.dtype) -> None:
        self.stored, self.form, self.float_type = stored, tuple(form), dtype

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["stored"], (self.form, self.float_type)

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], rest: Any, *_: Any) -> Any:
        return QuantizedWeight(tensors["stored"], *rest)

    def _stable_hash_for_caching(self) -> str:
        """What the compiler's cache on disk tells such tensors apart by."""
        return f"{self!r} {self.form} {self.device} {self.requires_grad}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        rest = (*self.form[:2], self.form[3], self.float_type, isinstance(self, nn.Parameter))
        return from_stored, (stored_bytes(self), *rest)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copy = QuantizedWeight(self.stored.clone(), self.form, self.float_type)
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def __repr__(self) -> str:  # type: ignore[override]
        shape, bits = tuple(self.shape), bits_of(self.stored)
        return f"QuantizedWeight(shape={shape}, bits={bits}, dtype={self.dtype})"

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """peft casts a weight like this, and transformers resizes one. Floats are quantized."""
        bits, flipped = bits_of(self.stored), bool(self.form[3])
        new: Any = value if isinstance(value, QuantizedWeight) else quantized(value, bits, flipped)
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        self.stored, self.form, self.float_type = new.stored, new.form, new.float_type

    def element_size(self) -> float:  # type: ignore[override]
        """The bytes that are stored for each weight. transformers adds these up as a footprint."""
        return self.stored.nbytes / self.numel()

    def share_memory_(self) -> Tensor:
        self.stored.share_memory_()
        return self

    def is_shared(self) -> bool:
        return bool(self.stored.is_shared())

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and (out := _linear(*args, **kwargs)) is not None:
            return out
        if func is functional.embedding and (out := _embedding(*args, **kwargs)) is not None:
            return out
        if func is Tensor.__setitem__ and isinstance(args[0], cls):
            raise FlowError(_FROZEN)
        return _as_usual(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.overloadpacket is aten.to:  # it arrives whole only in inference mode
            return func.decompose(*args, **kwargs)
        if func.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
            with torch.inference_mode(False), torch.no_grad():  # a view is of its base's kind
                return _operate(func, args, kwargs)
        return _operate(func, args, kwargs)

    def dequantize(self) -> Tensor:
        """An ordinary tensor of the values that it stands for."""
        codes = _new_codes(self)
        stack = torch.stack([codes.dequantized(e) for e in range(codes.shape[0])])
        return (stack.mT if codes.flipped else stack).contiguous().view(self.shape)


class _Part(Tensor):
    """What indexing a quantized weight gives. It is a copy, so a write to it would be lost."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        first = args[0] if args else kwargs.get("tensor")  # as `nn.init` passes it
        if isinstance(first if is_in_place else kwargs.get("out"), cls):
            raise FlowError(_FROZEN)
        return _as_usual(func, args, kwargs)


def _as_usual(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with without_torch_function():
        out = func(*args, **kwargs)
        is_part = func is Tensor.__getitem__ and isinstance(args[0], (QuantizedWeight, _Part))
        return (
            out.as_subclass(_Part)
            if is_part and not is_traced(out) and view_base(out) is not None
            else out
        )


def _operate(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An ATen operator that has a quantized weight among its arguments."""
    cls, own = QuantizedWeight, args[0] if args else None
    if isinstance(own, QuantizedWeight):
        if func in (aten.detach.default, aten.alias.default):
            return cls(own.stored, own.form, own.float_type)
        if func is aten.clone.default:
            return cls(own.stored.clone(), own.form, own.float_type)
        dtype = kwargs.get("dtype") or own.float_type
        if func is aten._to_copy.default and dtype.is_floating_point:
            return cls(own.stored.to(kwargs.get("device") or own.device), own.form, dtype)
        if func is aten.copy_.default:
            return _copy_into(own, args[1])
    if any(isinstance(x, cls) for x in writes_to(func, args, kwargs)):
        raise FlowError(_FROZEN)
    args, kwargs = pytree.tree_map_only(cls, cls.dequantize, (args, kwargs))
    return func(*args, **kwargs)


def quantized(weight: Tensor, bits: int, flipped: bool) -> nn.Parameter:
    outputs, inputs = (matrices := weight.mT if flipped else weight).shape[-2:]
    return from_stored(encode(matrices, bits), outputs, inputs, flipped, weight.dtype, True)  # type: ignore[no-any-return]


def from_stored(
    stored: Tensor, outputs: int, inputs: int, flipped: int, dtype: torch.dtype, is_parameter: bool
) -> Any:
    """Pickles name this function. It copies only 4-bit codes that this CPU reads in another way."""
    wrap_save_pretrained()  # so that a folder says which of its tensors are codes
    block, stored = kernel_block() or STORED_BLOCK, stored.detach()
    stored = in_blocks(Codes(stored, outputs, inputs, STORED_BLOCK, 0, dtype), block)
    weight = QuantizedWeight(stored, (outputs, inputs, block, int(flipped)), dtype)
    return nn.Parameter(weight, requires_grad=False) if is_parameter else weight


def stored_bytes(weight: QuantizedWeight) -> Tensor:
    return in_blocks(_new_codes(weight), STORED_BLOCK)


def codes_of(weight: QuantizedWeight) -> Codes:
    if torch.is_grad_enabled() and weight.requires_grad:
        raise FlowError(_FROZEN)
    return _new_codes(weight)


def _new_codes(weight: QuantizedWeight) -> Codes:
    outputs, inputs, block, flipped = weight.form
    return Codes(weight.stored, outputs, inputs, block, flipped, weight.float_type)


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor | None:
    """None leaves the call to torch, which gets the floats, or says what is wrong."""
    if type(weight) is not QuantizedWeight or type(input) is QuantizedWeight or input.is_nested:
        return None
    codes, x = codes_of(weight), input
    is_cast = x.is_floating_point() and autocast_dtype(x.device.type) is not None
    if x.shape[-1:] != codes.shape[2:] or not (x.dtype == codes.dtype or is_cast):
        return None
    out = kernels.linear(x.reshape(-1, x.shape[-1]), codes, 0, bias)
    return out.view(*x.shape[:-1], codes.shape[1])


def _embedding(input: Tensor, weight: Any, *rest: Any, **options: Any) -> Tensor | None:
    codes = codes_of(weight)
    if codes.bits != 8 or (rest[1] if len(rest) > 1 else options.get("max_norm")) is not None:
        return None
    levels, scales = codes.whole()[:2]
    found = functional.embedding(input, levels[0]), functional.embedding(input, scales.T)[..., 0]
    return floats(*found, codes)


def _copy_into(weight: QuantizedWeight, source: Tensor) -> QuantizedWeight:
    """DDP copies the first rank's floats into it. Rounding those would make the ranks differ."""
    codes = _new_codes(weight)
    if isinstance(source, QuantizedWeight) and source.stored.shape == codes.stored.shape:
        weight.stored.copy_(in_blocks(_new_codes(source), codes.block))
    elif not torch.equal(source.to(codes.device).expand(weight.shape), weight):
        raise FlowError(
            "A quantized weight can't hold an exact copy of other floats. Under DDP, load the same "
            "weights on every rank. To have floats quantized, load them or assign them to `.data`."
        )
    return weight


def room_to_load(weight: Tensor, bits: int) -> nn.Parameter:
    """What a loader of plain tensors is to fill, for a weight [..., outputs, inputs]."""
    return nn.Parameter(room_for(weight.shape, bits, "meta"), requires_grad=False)


def hold(module: nn.Module, name: str, weight: nn.Parameter) -> None:
    """Put a quantized weight into a module, whose `state_dict` then has it as plain bytes."""
    tensor_tables(module)[0][name] = weight
    if not vars(module).get("_stores_quantized"):
        vars(module)["_stores_quantized"] = True
        module.register_state_dict_post_hook(_to_bytes)
        module.register_load_state_dict_pre_hook(_from_bytes)


def _own(module: nn.Module, prefix: str, state: dict[str, Any]) -> dict[str, QuantizedWeight]:
    own = ((prefix + name, x) for name, x in tensor_tables(module)[0].items())
    return {key: x for key, x in own if isinstance(x, QuantizedWeight) and key in state}


def _to_bytes(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Pickles name this function."""
    for key, weight in _own(module, prefix, state).items():
        if state[key] is not weight:  # with `keep_vars`, the caller asks for the parameter itself
            state[key] = stored_bytes(weight)


def _from_bytes(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Pickles name this function. What doesn't fit stays, and the loader reports its shape."""
    for key, weight in _own(module, prefix, state).items():
        given, (outputs, inputs, _, flipped) = state[key], weight.form
        if (given.dtype, given.shape) == (weight.stored.dtype, weight.stored.shape):
            state[key] = from_stored(given, outputs, inputs, flipped, weight.float_type, False)
        elif given.shape == weight.shape and not isinstance(given, QuantizedWeight):
            is_own = not weight.is_meta and torch.equal(given.to(weight.device), weight)
            bits = bits_of(weight.stored)
            state[key] = weight if is_own else quantized(given, bits, bool(flipped))
