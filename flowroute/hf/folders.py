"""Reading a folder's configuration and the names of its weights, with no code and no pickle."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import PreTrainedConfig
from transformers.utils.hub import cached_file

from ..errors import FlowError, first_line
from ..saving.folders import SPARE, weight_files

_OPTIONAL = {
    "_raise_exceptions_for_missing_entries": False,
    "_raise_exceptions_for_connection_errors": False,
}


class _Reader(PreTrainedConfig):
    @classmethod
    def _dict_from_json_file(cls, json_file: Any) -> Any:
        """Some editors save a file with a byte order mark, which the stock reader refuses."""
        return cls._decode_special_floats(json.loads(Path(json_file).read_bytes()))


def read_config(folder: Any, hub: dict[str, Any]) -> dict[str, Any]:
    try:
        stored, _ = _Reader.get_config_dict(folder, **hub)
        stored = _without_code(stored)
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise FlowError(
            f"The config.json of {str(folder)!r} can't be read: {first_line(error)}. Pass a folder "
            "that exists, and that save_pretrained wrote."
        ) from error
    if not stored:
        raise FlowError(
            f"{str(folder)!r} has no config.json. Pass a folder that save_pretrained wrote. For an "
            "adapter, load its base model, and then use PeftModel.from_pretrained."
        )
    # `transformers` would load the adapter too, and then not tell which weights the model lacks.
    if cached_file(folder, "adapter_config.json", **hub | _OPTIONAL):
        raise FlowError(
            f"{str(folder)!r} holds both a model and an adapter. Move the adapter's files to a "
            "folder of their own. Load the model, and then use PeftModel.from_pretrained."
        )
    return stored


def _without_code(config: dict[str, Any]) -> dict[str, Any]:
    """These entries may name Python files, or kernels on the hub."""
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != "auto_map" and "attn_implementation" not in key and "experts_impl" not in key
    }


def spare_layout(folder: Any, hub: dict[str, Any]) -> Any:
    """The copy of the description beside `config.json`, or None if there is no sound one."""
    try:
        file = cached_file(folder, SPARE, **hub | _OPTIONAL)
        return json.loads(Path(file).read_bytes()) if file else None
    except (OSError, ValueError):
        return None


def weight_names(folder: Any, hub: dict[str, Any], variant: str | None) -> list[str]:
    """It is empty if the folder has neither one file nor an index, as in a distributed save."""
    whole, index = weight_files(variant)
    optional = hub | _OPTIONAL
    try:
        if file := cached_file(folder, whole, **optional):
            with safe_open(file, framework="pt") as tensors:
                return list(tensors.keys())
        if not (file := cached_file(folder, index, **optional)):
            return []
        shards = json.loads(Path(file).read_bytes())["weight_map"]
        others = [name for name in shards.values() if not name.endswith(".safetensors")]
    except (AttributeError, KeyError, OSError, SafetensorError, TypeError, ValueError) as error:
        raise unreadable_weights(folder, error) from error
    if others:  # `transformers` would unpickle them
        raise FlowError(
            f"The {index} of {str(folder)!r} names {others[0]!r}, which is no safetensors file. "
            "Pass a folder that save_pretrained wrote."
        )
    return list(shards)


def unreadable_weights(folder: Any, error: Exception) -> FlowError:
    return FlowError(
        f"The weights of {str(folder)!r} can't be read: {first_line(error)}. Copy the whole folder "
        "again, or save the model again."
    )
