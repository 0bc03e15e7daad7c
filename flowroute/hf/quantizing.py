"""Quantized weights at load time: those that are made then, and those that a folder has."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..errors import FlowError
from ..experts.quantized.weight import QuantizedWeight, from_stored, quantized, room_to_load
from ..interop.transformers import MARK
from ..patterns.quantizing import Place, places_by_weight, plan, put, require_options
from ..saving.pretrained import QUANTIZED_FORMAT, QUANTIZED_KEY

_METHOD = "flowroute"


class QuantizationConfig(QuantizationConfigMixin):
    """Pass it to any `from_pretrained` as `quantization_config=`, to quantize while loading.

    The model is what `patterns.quantize_experts` gives with these arguments. But each weight is
    quantized as soon as it is read, so the model is never whole in float.
    """

    def __init__(self, bits: int = 8, *, linear: bool = False) -> None:
        require_options(bits, linear)
        self.quant_method: Any = _METHOD
        self.bits, self.linear = bits, linear


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer, ConversionOps):
    """It is on the model only while that loads. Afterwards, the weights say all there is."""

    quantization_config: Any
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        found = plan(model, self.quantization_config.bits, self.quantization_config.linear)
        self._planned = {x.key: (x, bits) for places, bits in found for x in places}
        # A tied weight may not be tied yet, and the folder may have it under either key.
        for pair in model.all_tied_weights_keys.items():
            for key, other in (pair, pair[::-1]):
                if key in self._planned:
                    holder, _dot, name = other.rpartition(".")
                    place = Place(other, model.get_submodule(holder), name)
                    self._planned.setdefault(other, (place, self._planned[key][1]))

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if isinstance(device_map, dict):
            refuse_offloading(device_map)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._planned

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        return self._planned[param_name][1] / 8 if param_name in self._planned else param.itemsize

    def get_quantize_ops(self) -> Any:
        return self

    def convert(self, input_dict: dict[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
        converted = {key: x[0] if isinstance(x, list) else x for key, x in input_dict.items()}
        for key in converted.keys() & self._planned.keys():
            place, bits = self._planned[key]
            if converted[key].shape != place.weight().shape:  # transformers no longer checks
                raise FlowError(f"The folder's {key!r} has another shape than the model's.")
            converted[key] = quantized(converted[key], bits, place.is_flipped())
        return converted

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        self.remove_quantization_config(model)
        for module in model.modules():
            vars(module).pop("is_quantized", None)
            vars(getattr(module, "config", self)).pop("_is_quantized", None)
        for places in places_by_weight(model).values():
            # A weight that the folder lacked, such as a new head's, stays a float one to train.
            if isinstance(weight := places[0].weight(), QuantizedWeight):
                weight.requires_grad_(False)
                put(places, places[0].weight())


def refuse_offloading(device_map: dict[str, Any]) -> None:
    devices = {str(device) for device in device_map.values()}
    if "disk" in devices or ("cpu" in devices and len(devices) > 1):
        raise FlowError(
            "The device_map offloads part of the model, and quantized weights can't be offloaded. "
            "Load it on the CPU alone, or on GPUs alone. A saved quantized folder is mapped from "
            "disk in any case."
        )


class SavedWeights:
    """A loader fills in their bytes as plain parameters, which then become quantized weights."""

    def __init__(self, entry: Any) -> None:
        is_known = isinstance(entry, dict) and entry.get("format") == QUANTIZED_FORMAT
        self._bits: dict[str, int] = entry.get("bits", {}) if is_known else {}
        values = list(self._bits.values()) if isinstance(self._bits, dict) else []
        if not values or any(type(x) is not int or x not in (4, 8) for x in values):
            raise FlowError(
                f"The {QUANTIZED_KEY!r} entry of config.json is not of format {QUANTIZED_FORMAT}. "
                "Upgrade flowroute, or restore the file."
            )
        self._floats: dict[str, tuple[torch.Size, torch.dtype, torch.dtype]] = {}  # and as stored

    def make_room(self, model: Any, move: Callable[[str], str]) -> None:
        """`move` gives the model's key for a saved one. With another head, some have none."""
        bits = {move(key): own for key, own in self._bits.items()}
        for places in places_by_weight(model).values():
            if first := next((x for x in places if x.key in bits), None):
                weight = first.weight().mT if first.is_flipped() else first.weight()
                room = room_to_load(weight, bits[first.key])
                for key, module, name in places:
                    self._floats[key] = weight.shape, weight.dtype, room.dtype
                    setattr(module, name, room)
                    setattr(module, MARK, True)  # no initialization suits bytes

    def finish(self, model: Any, info: dict[str, Any]) -> None:
        """`info` is the loader's. Not even a new head may go without codes that were planned."""
        refuse_offloading(getattr(model, "hf_device_map", {}))
        unfilled = {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}
        if keys := unfilled & self._floats.keys():
            raise FlowError(
                f"The folder has no codes that fit {min(keys)!r}, and a quantized weight can't "
                "start anew. Load the model in the shape in which it was saved."
            )
        for places in places_by_weight(model).values():
            if first := next((x for x in places if x.key in self._floats), None):
                (shape, dtype, as_stored), stored = self._floats[first.key], first.weight().detach()
                if stored.is_floating_point():  # the model keeps this module in float32
                    dtype, stored = stored.dtype, stored.to(as_stored)
                put(
                    places,
                    from_stored(stored, shape[-2], shape[-1], first.is_flipped(), dtype, True),
                )
