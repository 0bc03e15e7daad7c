"""What the core knows of `transformers`, which it imports only after the user has.

Most of this file gives first values to the tensors that `from_pretrained` finds in no checkpoint.
That method builds a model under `torch.device("meta")`, assigns what it has loaded with a mark, and
assigns raw memory for the rest. Then, for each module, it reads the module's own mark, calls the
model's `_init_weights`, and sets that mark. `_init_weights` knows only torch's layers. So our
modules fill their unmarked tensors when their mark is read, and `_init_weights` has the last word.

A module that was built on a real device has its values already, which may be pretrained ones. It
ignores all this, as does one that has been through `load_state_dict`.
"""

import functools
import importlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import FlowError, kind_of
from .pytorch import is_instance, tensor_tables, version_of

MARK = "_is_hf_initialized"


class _Unmarked:
    """A module's mark until `transformers` sets it: the instance's attribute then hides this."""

    def __get__(self, module: "FillsMissing | None", owner: type | None = None) -> bool:
        if module is not None and module._awaits_weights:
            with torch.no_grad():
                module._fill_missing(dict(_unmarked_tensors(module)))
        return False


class FillsMissing(nn.Module):
    """By default, a missing tensor gets what the layer's `reset_parameters` gives it."""

    _is_hf_initialized = _Unmarked()
    _awaits_weights = False

    def __init__(self) -> None:
        super().__init__()
        if _builds_on_meta():
            vars(self)["_awaits_weights"] = True

    def _fill_missing(self, missing: dict[str, Tensor]) -> None:
        if not missing:
            return
        with ExitStack() as undo:  # all other tensors step aside, those of children too
            for module in self.modules():
                for table in tensor_tables(module):
                    for name, tensor in table.items():
                        if tensor is not None and (module is not self or name not in missing):
                            undo.callback(table.__setitem__, name, tensor)
                            table[name] = torch.empty_like(tensor, device="meta")
            self.reset_parameters()  # type: ignore[operator]

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        vars(self).pop("_awaits_weights", None)
        super()._load_from_state_dict(*args, **kwargs)

    def __dir__(self) -> list[str]:
        """A debugger reads every attribute that is listed, and must not draw weights by that."""
        return [name for name in super().__dir__() if name != MARK]


class RestoresMissing(FillsMissing):
    """A holder of tensors whose values the user gave. A missing one gets that value back.

    A value that was made on the meta device is lost. Unless `_init_weights` sets it, that is an
    error, since no distribution of ours would be right for it.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if self._awaits_weights:
            if name == MARK:
                self._require_filled()
            elif isinstance(value, Tensor) and not _builds_on_meta():
                for table in tensor_tables(self):
                    if table.get(name) is not None:  # the first one to be replaced is the user's
                        vars(self)["_given"] = {name: table[name]} | vars(self).get("_given", {})
        super().__setattr__(name, value)

    def _fill_missing(self, missing: dict[str, Tensor]) -> None:
        given, blank = vars(self).get("_given", {}), {}
        for name in missing.keys() & given.keys():
            if given[name].is_meta:
                missing[name].fill_(torch.nan if missing[name].is_floating_point() else 0)
                blank[name] = version_of(missing[name])
            else:
                missing[name].copy_(given[name])
        vars(self)["_blank"] = blank

    def _require_filled(self) -> None:
        state = vars(self)
        del state["_awaits_weights"]
        state.pop("_given", None)
        for name, version in sorted(state.pop("_blank", {}).items()):
            x = getattr(self, name)
            if x.isnan().any() if x.is_floating_point() else version_of(x) == version:
                raise FlowError(
                    f"The checkpoint lacks a flow's tensor {name!r}, and its first value is "
                    "unknown, since from_pretrained builds the model on the meta device. Make that "
                    "value with device='cpu', or set it in the model's `_init_weights`."
                )


def _builds_on_meta() -> bool:
    return torch.get_default_device().type == "meta"


def _unmarked_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """A tensor that is still on the meta device is offloaded, or about to be tied."""
    for table in tensor_tables(module):
        for name, tensor in table.items():
            if tensor is not None and not tensor.is_meta and not getattr(tensor, MARK, False):
                yield name, tensor


def wrap_save_pretrained() -> None:
    """Send every model's `save_pretrained` through `saving/pretrained.py`, once for the process.

    It has no hook, and a layer has no link to the model that it is assigned to. So each of our
    layers calls this when it is made, and a model without such layers passes straight through.
    """
    base = _base_of_models() if "transformers" in sys.modules else None
    if base is None or hasattr(stock := base.save_pretrained, "_saves_flowroute_layers"):
        return

    @functools.wraps(stock)
    def save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        saving = importlib.import_module("..saving.pretrained", __package__)
        return saving.save(stock, model, *args, **kwargs)

    vars(save_pretrained)["_saves_flowroute_layers"] = True
    base.save_pretrained = save_pretrained


@functools.cache
def _base_of_models() -> Any:
    """None if the installation is broken, which is no concern of a user who has no such model."""
    try:
        return importlib.import_module("transformers.modeling_utils").PreTrainedModel
    except (ImportError, RuntimeError):
        return None


def stop_picking_kernels(copy: nn.Module) -> None:
    """For a copy of a model. After `from_pretrained`, its `train` picks the hub's kernels anew.

    If it has none now, its layers run torch's own code, which serves both modes.
    """
    is_model = is_instance(copy, "transformers.modeling_utils", "PreTrainedModel")
    if is_model and not any("forward" in vars(module) for module in copy.modules()):
        vars(copy).pop("_use_kernels", None)


def refuse_cache(whole: Mapping[str, Any]) -> None:
    """For parts that only some rows reach. A model counts on every token being in its cache."""
    for name, value in whole.items():
        if is_instance(value, "transformers.cache_utils", "Cache"):
            raise FlowError(
                f"{name!r} is {kind_of(value)}, in which the model expects every token at every "
                "layer, but these layers would store only the rows that reach them. Pass "
                "use_cache=False, or set it in the model's config and generation_config."
            )
