"""A `save_pretrained` whose folder says which layers are flowroute's.

`transformers` draws random weights for any layer that a folder lacks. So the folder's
`config.json` gets an entry that makes the stock loaders fail, beside the description of the layers.
"""

import copy
import functools
import gc
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._paths import modules_by_path
from .._torch import children_of, class_of
from ..errors import FlowError
from ..flow.flow import Flow
from ..routing.routed import Routed
from .descriptions import Description, describe
from .sharing import shared_in, without_repeats

FORMAT = 1
KEY = "flowroute"
SPARE = "flowroute.json"  # the same entry, since `config.save_pretrained` would write over it
# `transformers` takes this entry for the name of the weights' file, and quotes it in its error.
GUARD_KEY = "transformers_weights"
GUARD = "this model has flowroute layers, so load it with flowroute.hf.from_pretrained"


def prepare_models_around(part: nn.Module) -> None:
    """Prepare each `transformers` model that holds `part`, or that `part` holds.

    A module has no link to its owner, and `save_pretrained` has no hook. But the garbage collector
    can list the models that exist.
    """
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None:
        return
    inside = [module for module in part.modules() if isinstance(module, base)]
    for model in (*inside, *(x for x in instances_of(base) if _holds(x, part))):
        prepare(model)


def instances_of(base: type) -> list[Any]:
    """All that exist, but for those that `gc.freeze` has frozen."""
    classes = [base]
    for cls in classes:
        classes += type.__subclasses__(cls)
    # Not `get_referrers`, which compares every reference with each of hundreds of classes.
    objects = gc.get_objects()
    return list(itertools.compress(objects, map(set(classes).__contains__, map(type, objects))))


def _holds(model: nn.Module, part: nn.Module) -> bool:
    """A slice of a model's layers is a new container, so its children stand for it."""
    wanted = {id(part), *map(id, children_of(part).values())} - {id(None)}
    seen, stack = set[int](), [model]
    while stack:  # over copies of the tables, which another thread may be filling
        module = stack.pop()
        if id(module) not in seen:
            seen.add(id(module))
            stack += list(children_of(module).values())
    return not seen.isdisjoint(wanted)


def prepare(model: nn.Module) -> None:
    """Give this one model our `save_pretrained`. Its copies and pickles have it too."""
    vars(model).setdefault("save_pretrained", functools.partial(save_pretrained, model))


def save_pretrained(
    model: Any, save_directory: Any, is_main_process: bool = True, *args: Any, **kwargs: Any
) -> Any:
    """Pickled models name this function."""
    save = functools.partial(type(model).save_pretrained, model, save_directory, is_main_process)
    layout = layout_of(model)
    if layout is None or getattr(model, "_hf_peft_config_loaded", False):  # then only the adapter
        return save(*args, **kwargs)
    kwargs |= dict(zip(("state_dict", "push_to_hub", "max_shard_size"), args, strict=False))
    # `Trainer` resumes by the model's own keys, and skips any that the family has renamed.
    if kwargs.setdefault("save_original_format", False):
        raise FlowError(
            "A model with flowroute layers has no original format. Leave out save_original_format, "
            "or save flowroute.hf.to_native(model)."
        )
    if "shared" in layout:
        state = kwargs.get("state_dict")
        state = model.state_dict() if state is None else state
        kwargs["state_dict"] = without_repeats(state, layout["shared"])
    will_push = kwargs.pop("push_to_hub", False)
    writes, file = model.should_save_on_this_rank(is_main_process), Path(save_directory) / _CONFIG
    try:
        result = save(**kwargs)
    finally:
        if writes and file.is_file():
            _mark(file, model, layout)
    if writes and not kwargs.get("distributed_checkpoint"):
        _remove_replaced_weights(file.parent, kwargs.get("variant"))
    if will_push and writes:
        options = {name: kwargs[name] for name in _HUB_OPTIONS if name in kwargs}
        model.push_to_hub(kwargs.get("repo_id", file.parent.name), **options)
    return result


_CONFIG = "config.json"
_HUB_OPTIONS = ("commit_message", "create_pr", "max_shard_size", "private", "token")


def weight_files(variant: str | None) -> tuple[str, str]:
    """The names of the one file of weights, and of the index that shards have in its place."""
    infix = "" if variant is None else f".{variant}"
    return f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"


def _remove_replaced_weights(folder: Path, variant: str | None) -> None:
    """A save in shards leaves the one file of an earlier save, and loaders prefer that file."""
    whole, index = (folder / name for name in weight_files(variant))
    if whole.is_file() and index.is_file():
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
        # A save in one file removes the earlier shards, but not their index.
        (whole if all((folder / name).is_file() for name in shards) else index).unlink(
            missing_ok=True
        )


def _mark(file: Path, model: Any, layout: Description) -> None:
    config = json.loads(file.read_bytes())
    config.pop(KEY, None)
    file.with_name(SPARE).unlink(missing_ok=True)
    if not _builds_its_layers(model, layout):
        config |= {KEY: layout, GUARD_KEY: GUARD}
        _write_json(file.with_name(SPARE), layout)
    _write_json(file, config)


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2, default=repr) + "\n", encoding="utf-8")


def is_stock(cls: type) -> bool:
    return cls.__module__.startswith("transformers.")


def _has_stock_type(config: Any) -> bool:
    """A subclass of a stock configuration may have kept the `model_type` of its family."""
    stock = {getattr(cls, "model_type", "") for cls in type(config).__mro__ if is_stock(cls)}
    return is_stock(type(config)) or config.model_type in stock - {""}


def is_stock_mixture(module: nn.Module) -> bool:
    is_theirs = any(cls.__module__.startswith("transformers") for cls in type(module).__mro__)
    return is_theirs and "experts" in children_of(module)


def _builds_its_layers(model: Any, layout: Description) -> bool:
    """Whether it is of a family of its own, whose `from_pretrained` would give the same model."""
    if is_stock(class_of(model)) or _has_stock_type(model.config) or "shared" in layout:
        return False
    try:
        with torch.device("meta"):
            fresh = class_of(model)(copy.deepcopy(model.config))
        return layout_of(fresh.to(model.dtype)) == layout
    except Exception:  # it may take further arguments, and a description is right in any case
        return False


def layout_of(model: Any) -> Description | None:
    """What flowroute has put into the model, with equal layers listed together. None if nothing."""
    dtype, layers, flows, last = model.dtype, dict[str, Description](), {}, None
    wiring = {}
    for path, module in modules_by_path(model):
        if last is not None and path.startswith(f"{last}."):
            continue
        if isinstance(module, Flow):
            flows[path] = {name: class_of(x).__name__ for name, x in _members_of(module)}
            wiring[path] = _connections_of(module)
        elif isinstance(module, Routed):
            last, layer = path, describe(module, dtype)
            layers.setdefault(repr(layer), {"paths": [], "layer": layer})["paths"].append(path)
    if not layers and not flows:
        return None
    layout = {"format": FORMAT, "layers": list(layers.values()), "flows": flows, "wiring": wiring}
    shared = shared_in(model, [*flows, *(path for x in layers.values() for path in x["paths"])])
    return layout | {"shared": shared} if shared else layout


def _connections_of(flow: Flow) -> list[str]:
    """Inputs go by position, since a release of `transformers` may rename them."""
    graph = flow.graph
    inputs = {name: f"input {number}" for number, name in enumerate(graph.inputs)}
    results = [(port, f"output {name or 0}") for name, port in graph.outputs.items()]
    return sorted(f"{inputs.get(port, port)} -> {end}" for port, end in [*graph.edges, *results])


def _members_of(flow: Flow) -> list[tuple[str, nn.Module]]:
    """The modules in a flow, but not the routed ones, which have descriptions of their own."""
    modules = list(modules_by_path(flow))[1:]
    routed = tuple(f"{path}." for path, module in modules if isinstance(module, Routed))
    return [(path, module) for path, module in modules if not f"{path}.".startswith(routed)]
