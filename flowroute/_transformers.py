"""What the core knows of `transformers`, which it imports only after the user has."""

import functools
import importlib
import sys
from collections.abc import Mapping
from typing import Any

from ._torch import is_instance
from .errors import FlowError, kind_of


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
        saving = importlib.import_module(".saving.pretrained", __package__)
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


def refuse_cache(whole: Mapping[str, Any]) -> None:
    """For parts that only some rows reach. A model counts on every token being in its cache."""
    for name, value in whole.items():
        if is_instance(value, "transformers.cache_utils", "Cache"):
            raise FlowError(
                f"{name!r} is {kind_of(value)}, in which the model expects every token at every "
                "layer, but these layers would store only the rows that reach them. Pass "
                "use_cache=False, or set it in the model's config and generation_config."
            )
