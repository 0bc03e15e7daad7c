"""`from_pretrained`: the model that `flowroute/saving` described, with its weights."""

import functools
import os
from collections.abc import Callable
from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..errors import FlowError, count_of, first_line, kind_of
from ..flow.members import prefixes_of
from ..patterns.upcycling import upcycle
from ..saving.descriptions import Description, UnknownPartError, build
from ..saving.pretrained import FORMAT, GUARD_KEY, KEY, layout_of, prepare
from .blocks import converted
from .exits import folders
from .exits.build import with_saved_exits
from .router_logits import ConvertedMoE

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
_REBUILD = (
    "Pass rebuild=, a function that changes a new model as you changed this one, such as "
    "rebuild=flowroute.hf.convert or rebuild=lambda model: patterns.upcycle(model, 8, k=2)."
)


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
            for a router of your own, or for a folder that does not describe its layers.
        options: For the `from_pretrained` of `transformers`, such as `dtype` and `device_map`.
    """
    if rebuild is not None and not callable(rebuild):
        raise FlowError(f"`rebuild` is {kind_of(rebuild)}. Pass a function that changes a model.")
    hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    stored = _read_config(folder, hub)
    layout, is_described = stored.pop(KEY, None), stored.pop(GUARD_KEY, None) is not None
    exits = stored.pop(folders.KEY, None)
    if rebuild is None and is_described and layout is not None:
        rebuild = functools.partial(_rebuild, layout)
    (saved_class, *_) = stored.get("architectures") or [None]
    cls = _stock_class(saved_class) if model_class is None else _checked(model_class)

    loading = {k: options.pop(k) for k in ("dtype", "quantization_config") if k in options}
    config, options = cls.config_class.from_dict(stored, return_unused_kwargs=True, **options)
    wants_info = options.pop("output_loading_info", False)
    may_resize = options.pop("ignore_mismatched_sizes", False)
    model, info = _with_step(cls, rebuild).from_pretrained(
        folder,
        config=config,
        use_safetensors=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # they are judged below
        **hub | loading | options,
    )
    _require_whole(model, info, cls.__name__ != saved_class or may_resize, may_resize)
    prepare(model)
    if exits is not None:
        model = with_saved_exits(model, folder, exits, hub)
    return (model, info) if wants_info else model


def _read_config(folder: Any, hub: dict[str, Any]) -> dict[str, Any]:
    try:
        stored, _ = PreTrainedConfig.get_config_dict(folder, **hub)
    except (OSError, ValueError, TypeError) as error:
        raise FlowError(
            f"The config.json of {str(folder)!r} can't be read: {first_line(error)}. Pass a folder "
            "that save_pretrained wrote."
        ) from error
    if not stored:
        raise FlowError(
            f"{str(folder)!r} has no config.json. Pass a folder that save_pretrained wrote. For an "
            "adapter, load its base model, and then use PeftModel.from_pretrained."
        )
    return _without_code(stored["model"] if stored.get("model_type") == KEY else stored)


def _without_code(config: dict[str, Any]) -> dict[str, Any]:
    """These entries may name Python files, or kernels on the hub."""
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != "auto_map" and "attn_implementation" not in key and "experts_impl" not in key
    }


def _stock_class(name: object) -> Any:
    cls = getattr(transformers, name, None) if isinstance(name, str) else None
    if not (isinstance(cls, type) and issubclass(cls, PreTrainedModel)):
        raise FlowError(
            f"The folder is of the class {name!r}, which is no model of transformers. Import that "
            "class, and pass it as model_class=."
        )
    return cls


def _checked(cls: Any) -> Any:
    if not (isinstance(cls, type) and issubclass(cls, PreTrainedModel)):
        raise FlowError(
            f"model_class is {cls!r}. Pass the class of one model, such as LlamaForCausalLM."
        )
    return cls


def _with_step(cls: Any, step: Callable[[Any], object] | None) -> Any:
    """A class to call `from_pretrained` on. What it constructs is a plain `cls`, after `step`."""
    if step is None:
        return cls

    def construct(_: type, *args: Any, **kwargs: Any) -> Any:
        model = cls(*args, **kwargs)
        step(model)
        return model

    members = {"__new__": construct, "__module__": cls.__module__, "config_class": cls.config_class}
    return type(cls.__name__, (cls,), members)


def _rebuild(layout: Description, model: Any) -> None:
    try:
        if layout["format"] != FORMAT:
            raise FlowError(f"it has format {layout['format']}, which a later flowroute wrote")
        move = functools.partial(_path_in, model)
        layers = {move(path): x["layer"] for x in layout["layers"] for path in x["paths"]}
        flows = {move(path): members for path, members in layout["flows"].items()}
        _put_layers(model, layers, flows)
    except UnknownPartError as error:
        raise FlowError(f"In this folder, {error}. {_REBUILD}") from None
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise FlowError(
            f"The {KEY!r} entry of config.json does not fit this {type(model).__name__}: "
            f"{first_line(error)}. Upgrade flowroute, or restore the file. Or else: {_REBUILD}"
        ) from error


def _put_layers(model: Any, layers: dict[str, Description], flows: dict[str, Any]) -> None:
    """`upcycle` and `from_block` make the places, and the descriptions fill them."""

    def was_upcycled(path: str) -> bool:
        around = [x for x in prefixes_of(path) if x in flows]
        return path in layers or bool(
            around and path[len(around[-1]) + 1 :] not in flows[around[-1]]
        )

    linears = (path for path, x in model.named_modules() if hasattr(x, "weight"))
    if any(map(was_upcycled, linears)):
        upcycle(model, 2, where=was_upcycled)
    for path, layer in layers.items():
        if layer.get("copy_of") == ConvertedMoE.__name__:
            model.set_submodule(path, converted(model.get_submodule(path)))
        model.set_submodule(path, build(layer, path, functools.partial(_nearby, model, path)))
    rebuilt = (layout_of(model) or {}).get("flows", {})
    for path in (x for x in (*flows, *rebuilt) if flows.get(x) != rebuilt.get(x)):
        raise UnknownPartError(f"{path!r} is a flow that `upcycle` alone does not make")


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


def _require_whole(model: Any, info: dict[str, Any], has_new_head: bool, may_resize: bool) -> None:
    def is_of_new_head(key: str) -> bool:
        in_base = model.base_model is model or key.startswith(f"{model.base_model_prefix}.")
        return has_new_head and not in_base and ".branches." not in key

    resized = [key for key, *_ in info["mismatched_keys"]]
    faults = {
        "lacks": [key for key in info["missing_keys"] if not is_of_new_head(key)],
        "has another shape for": [x for x in resized if not (may_resize and is_of_new_head(x))],
        "has no place in the model for": [
            key for key in info["unexpected_keys"] if not has_new_head or ".branches." in key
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
            f"{_REBUILD}"
        )
