"""`from_pretrained`: the model that `flowroute/saving` described, with its weights.

It reads the folder's configuration and the names of its weights, and no code or pickle.
"""

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.hub import cached_file

from ..errors import FlowError, count_of, first_line, kind_of
from ..flow.members import prefixes_of
from ..interop.mixtures import configured
from ..patterns.upcycling import upcycle_as_saved
from ..routing.calibrated import HasThreshold
from ..routing.routed import is_derived_key
from ..saving.descriptions import Description, UnknownPartError, build
from ..saving.folders import SPARE, finish, weight_files
from ..saving.pretrained import (
    FORMAT,
    GUARD_KEY,
    KEY,
    QUANTIZED_KEY,
    Facts,
    differences,
    facts_in,
    flows_in,
    is_stock,
    layout_of,
    share,
    vacate,
)
from .blocks import parts_of, with_options
from .exits import folders as exit_folders
from .exits.build import with_saved_exits
from .quantizing import SavedWeights
from .router_logits import ConvertedMoE

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
_REBUILD = (
    "Pass rebuild=, a function that changes a new model as you changed this one, such as "
    "rebuild=flowroute.hf.convert or rebuild=lambda model: patterns.upcycle(model, 8, k=2)."
)
_MISFITS = AttributeError, LookupError, RecursionError, TypeError, ValueError
_STOCK = "The folder has no flowroute mixture. Load it without rebuild=, and then change the model."

_OPTIONAL = {
    "_raise_exceptions_for_missing_entries": False,
    "_raise_exceptions_for_connection_errors": False,
}


def from_pretrained(
    folder: str | os.PathLike[str],
    *,
    model_class: type[PreTrainedModel] | None = None,
    rebuild: Callable[[Any], object] | None = None,
    **options: Any,
) -> Any:
    """Load a model that `save_pretrained` or a `Trainer` saved, with its flowroute layers.

    It reads only safetensors and JSON, and imports nothing that the folder names. If a layer would
    be left without its weights, it raises an error.

    Args:
        folder: A folder, or a name on the hub.
        model_class: By default the class that was saved, which must then be in `transformers`.
            Pass your own subclass, or a class with another head.
        rebuild: Gets the model before it has weights, and puts the flowroute layers into it. Use it
            for a router of your own, or for a folder that does not describe its layers. If the
            folder does describe them, layers with other options are refused.
        options: For the `from_pretrained` of `transformers`, such as `dtype` and `device_map`.
    """
    if rebuild is not None and not callable(rebuild):
        raise FlowError(f"`rebuild` is {kind_of(rebuild)}. Pass a function that changes a model.")
    if "config" in options or not options.pop("use_safetensors", True):
        raise FlowError(
            "from_pretrained reads only the folder's own config.json and safetensors. Leave out "
            "`config` and `use_safetensors`. Pass an entry to change as a keyword: use_cache=False."
        )
    hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    finish(Path(folder, hub.get("subfolder") or ""))
    stored, names = read_config(folder, hub), weight_names(folder, hub, options.get("variant"))
    has_mixtures = any(".branches." in name for name in names)
    layout, is_guarded = stored.pop(KEY, None), stored.pop(GUARD_KEY, None) is not None
    # A configuration that is saved by itself loses the guard, and may since be of a stock model.
    if not is_guarded:
        layout = (layout or spare_layout(folder, hub)) if has_mixtures else None
    step = functools.partial(_rebuild, layout, rebuild) if layout else rebuild
    classes = stored.get("architectures")
    saved_class = classes[0] if classes and isinstance(classes, list) else None
    cls = _stock_class(saved_class) if model_class is None else _checked(model_class, stored)
    exits = stored.pop(exit_folders.KEY, None)

    loading = {k: options.pop(k) for k in ("dtype", "quantization_config") if k in options}
    quantized = SavedWeights(stored.pop(QUANTIZED_KEY)) if QUANTIZED_KEY in stored else None
    if quantized and "quantization_config" in loading:
        raise FlowError("The folder is quantized already. Leave out `quantization_config`.")
    passed = set(options)
    config, options = cls.config_class.from_dict(stored, return_unused_kwargs=True, **options)
    edited = _edited(config, layout, passed)
    wants_info = options.pop("output_loading_info", False)
    if any("_orig_mod." in name for name in names):  # a part was wrapped by `torch.compile`
        options.setdefault("key_mapping", {r"\._orig_mod\.": "."})
    may_resize = options.pop("ignore_mismatched_sizes", False)
    try:
        model, info = _with_step(cls, step, quantized).from_pretrained(
            folder,
            config=config,
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are judged below
            **hub | loading | options,
        )
    except (FileNotFoundError, SafetensorError) as error:
        raise unreadable_weights(folder, error) from error
    remedy = _STOCK if rebuild and names and not (has_mixtures or layout) else _REBUILD
    _require_whole(model, info, cls.__name__ != saved_class or may_resize, may_resize, remedy)
    if quantized:
        quantized.finish(model, info)
    if saved := _facts_for(model, layout):
        share(model, _shared(saved))
        ignored = ("k", "balance_coef") if edited else ()
        if rebuild and (difference := next(differences(saved, model, ignored), None)):
            raise FlowError(
                f"`rebuild` does not make the model that was saved: {difference}. Have it make the "
                "saved model, and change that after loading."
            )
    ConvertedMoE.reconcile_all(model, edited)
    if exits is not None:
        model = with_saved_exits(model, folder, exits, hub)
    return (model, info) if wants_info else model


def _edited(config: Any, layout: Any, passed: set[str]) -> set[str]:
    """The entries that converted layers follow, and that were passed or have changed on disk."""
    saved = layout.get("configured") if isinstance(layout, dict) else None
    saved = saved if isinstance(saved, dict) else {}
    now = configured(config)
    return {
        name for name, values in now.items() if name in passed or saved.get(name, values) != values
    }


def _stock_class(name: object) -> Any:
    cls = getattr(transformers, name, None) if isinstance(name, str) else None
    if not (isinstance(cls, type) and issubclass(cls, PreTrainedModel)):
        raise FlowError(
            f"The folder is of the class {name!r}, which is no model of transformers. Import that "
            "class, and pass it as model_class=."
        )
    return cls


def _checked(cls: Any, stored: dict[str, Any]) -> Any:
    if not (isinstance(cls, type) and issubclass(cls, PreTrainedModel)):
        raise FlowError(
            f"model_class is {cls!r}. Pass the class of one model, such as LlamaForCausalLM."
        )
    config_class: Any = cls.config_class
    family, saved = config_class.model_type, stored.get("model_type")
    if is_stock(config_class) and family and saved and family != saved:
        raise FlowError(
            f"{cls.__name__} is of the family {family!r}, but the folder is of {saved!r}, which "
            "may compute something else from the same weights. Pass a class of that family."
        )
    return cls


def _with_step(
    cls: Any, step: Callable[[Any], object] | None, quantized: SavedWeights | None
) -> Any:
    """A class to call `from_pretrained` on. What it constructs is a plain `cls`, after `step`."""
    if step is None and quantized is None:
        return cls

    def construct(_: type, *args: Any, **kwargs: Any) -> Any:
        model = cls(*args, **kwargs)
        if step is not None:
            step(model)
        if quantized:
            quantized.make_room(model, functools.partial(_path_in, model))
        return model

    members = {"__new__": construct, "__module__": cls.__module__, "config_class": cls.config_class}
    return type(cls.__name__, (cls,), members)


def _facts_for(model: Any, layout: Any) -> Facts:
    """It is empty without a layout that can be read, where `rebuild` is all there is to go by."""
    try:
        is_known = layout["format"] == FORMAT
        return facts_in(layout, functools.partial(_path_in, model)) if is_known else {}
    except _MISFITS:
        return {}


def _shared(facts: Facts) -> dict[str, str]:
    return {path: x["shared_with"] for path, x in facts.items() if "shared_with" in x}


def _rebuild(layout: Description, rebuild: Callable[[Any], object] | None, model: Any) -> None:
    saved = _facts_for(model, layout)
    if rebuild is not None:
        rebuild(model)
    try:
        # The model's class may have built the layers by itself.
        if rebuild is None and (not saved or any(differences(saved, model))):
            _build_as_described(layout, model)
        vacate(model, _shared(saved))
    except UnknownPartError as error:
        raise FlowError(f"In this folder, {error}. {_REBUILD}") from None
    except _MISFITS as error:
        raise FlowError(
            f"The {KEY!r} entry of config.json does not fit this {type(model).__name__}: "
            f"{first_line(error)}. Upgrade flowroute, or restore the file. Or else: {_REBUILD}"
        ) from error


def _build_as_described(layout: Description, model: Any) -> None:
    if layout["format"] != FORMAT:
        raise FlowError(f"it has format {layout['format']}, which a later flowroute wrote")
    move = functools.partial(_path_in, model)
    layers = {move(path): x["layer"] for x in layout["layers"] for path in x["paths"]}
    _put_layers(model, layers, {move(path): members for path, members in layout["flows"].items()})
    saved, made = flows_in(layout, move), flows_in(layout_of(model) or {}, str)
    for path in saved | made:
        if path not in saved or made.get(path, {}) | saved[path] != made.get(path):
            raise UnknownPartError(f"{path!r} is a flow that `upcycle` alone does not make")


def _put_layers(model: Any, layers: dict[str, Description], flows: dict[str, Any]) -> None:
    """`upcycle` and `from_block` make the places, and the descriptions fill them."""

    def was_upcycled(path: str) -> bool:
        around = [x for x in prefixes_of(path) if x in flows]
        return path in layers or bool(
            around and path[len(around[-1]) + 1 :] not in flows[around[-1]]
        )

    linears = (path for path, x in model.named_modules() if hasattr(x, "weight"))
    if any(map(was_upcycled, linears)):
        upcycle_as_saved(model, was_upcycled)
    for path, layer in layers.items():
        if layer.get("copy_of") == ConvertedMoE.__name__ and not _is_converted(model, path):
            block = model.get_submodule(path)  # its router is replaced, whatever it does
            model.set_submodule(path, with_options(block, parts_of(block), {"k": 1}))
        model.set_submodule(path, build(layer, path, functools.partial(_nearby, model, path)))


def _is_converted(model: nn.Module, path: str) -> bool:
    return isinstance(model.get_submodule(path), ConvertedMoE)


def _path_in(model: Any, path: str) -> str:
    """A model with a head has its base model under a prefix, and one without has not."""
    prefix, first = model.base_model_prefix, path.partition(".")[0]
    if model.base_model is model:
        return path if hasattr(model, first) else path.removeprefix(f"{prefix}.")
    return path if hasattr(model, first) else f"{prefix}.{path}"


def _nearby(model: nn.Module, path: str) -> list[nn.Module]:
    """The modules at the path, and then those of its holder and of the holder's holder."""
    modules = dict(model.named_modules())
    holders = [modules[x] for x in reversed(prefixes_of(path)) if x in modules][:3]
    return [module for holder in holders for module in holder.modules()]


def _is_optional(holder: Any, key: str) -> bool:
    """Earlier releases saved no derived keys. A cascade's derived key holds its thresholds too."""
    return is_derived_key(holder, key) or (
        isinstance(holder, HasThreshold) and key.endswith(".threshold")
    )


def _require_whole(
    model: Any, info: dict[str, Any], has_new_head: bool, may_resize: bool, remedy: str
) -> None:
    def is_of_new_head(key: str) -> bool:
        in_base = model.base_model is model or key.startswith(f"{model.base_model_prefix}.")
        return has_new_head and not in_base and ".branches." not in key

    modules = dict(model.named_modules(remove_duplicate=False))
    missing, unexpected = (
        [x for x in info[kind] if not _is_optional(modules.get(x.rpartition(".")[0]), x)]
        for kind in ("missing_keys", "unexpected_keys")
    )
    resized = [key for key, *_ in info["mismatched_keys"]]
    faults = {
        "lacks": [key for key in missing if not is_of_new_head(key)],
        "has another shape for": [x for x in resized if not (may_resize and is_of_new_head(x))],
        "has no place in the model for": [
            key for key in unexpected if not has_new_head or ".branches." in key
        ],
    }
    said = [
        f"{fault} {count_of(len(keys), 'tensor')}, such as {min(keys)!r}"
        for fault, keys in faults.items()
        if keys
    ]
    if said:
        raise FlowError(
            f"The model would not be the one that was saved: the folder {'; it '.join(said)}. "
            f"{remedy}"
        )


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
