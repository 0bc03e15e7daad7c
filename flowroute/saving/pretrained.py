"""A `save_pretrained` whose folder says which layers are flowroute's.

`transformers` draws random weights for any layer that a folder lacks. So the folder's
`config.json` gets an entry that makes the stock loaders fail, beside the description of the layers.
"""

import contextlib
import copy
import inspect
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._modules import below, modules_by_path
from ..errors import FlowError
from ..experts.quantized.codes import bits_of
from ..experts.quantized.weight import QuantizedWeight
from ..flow.flow import Flow
from ..flow.members import prefixes_of
from ..interop.mixtures import configured
from ..interop.pytorch import children_of, class_of, unwrap
from ..routing.routed import Routed
from .descriptions import Description, describe
from .folders import CONFIG, SPARE, UNFINISHED, writing

FORMAT = 1
KEY = "flowroute"
QUANTIZED_FORMAT = 1
QUANTIZED_KEY = "flowroute_quantized"
# `transformers` takes this entry for the name of the weights' file, and quotes it in its error.
GUARD_KEY = "transformers_weights"
GUARD = "this model has flowroute layers, so load it with flowroute.hf.from_pretrained"

Facts = dict[str, dict[str, Any]]  # of each module, by its path


def save(stock: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What `interop/transformers.py` puts around the `stock` method."""
    reconcile(model)
    layout, bits = layout_of(model) or {}, _bits_in(model)
    if not (layout or bits) or getattr(model, "_hf_peft_config_loaded", False):  # or the adapter
        return stock(model, *args, **kwargs)
    options = inspect.signature(stock).bind(model, *args, **kwargs).arguments
    options |= options.pop("kwargs", {})
    _, folder = options.pop("self"), Path(options.pop("save_directory"))
    # `Trainer` resumes by the model's own keys, and skips any that the family has renamed.
    if options.setdefault("save_original_format", False):
        raise FlowError(
            "A model with flowroute layers or quantized weights has no original format. Leave out "
            "save_original_format, or save flowroute.hf.to_native(model) before you quantize."
        )
    if "shared" in layout:
        state = options.get("state_dict")
        state = model.state_dict() if state is None else state
        options["state_dict"] = without_repeats(state, layout["shared"])
    all_ranks_write = options.get("distributed_checkpoint")
    if options.get("push_to_hub"):
        options.setdefault("repo_id", folder.name)
        if all_ranks_write:
            raise FlowError(
                "A distributed checkpoint would be pushed without the description of its flowroute "
                "layers. Leave out distributed_checkpoint."
            )
    if model.should_save_on_this_rank(options.get("is_main_process", True)):
        with _uploading_last(model, folder), writing(folder, options.get("variant")) as aside:
            stock(model, aside, **options)
            if bits:
                mark(aside, QUANTIZED_KEY, {"format": QUANTIZED_FORMAT, "bits": bits})
            if layout and not _builds_its_layers(model, layout):
                if entries := configured(model.config):  # to tell later which were edited
                    layout["configured"] = entries
                mark(aside, KEY, layout)
                _write_json(aside / SPARE, layout)
    else:
        stock(model, folder / UNFINISHED if all_ranks_write else folder, **options)
    if barrier := getattr(model, "barrier_after_gathered_checkpoint_save", None):
        barrier(getattr(model.config, "distributed_config", None))  # theirs came before the move
    return None


def _bits_in(model: nn.Module) -> dict[str, int]:
    """Of each quantized weight, by its key."""
    return {
        below(path, name): bits_of(weight.stored)
        for path, module in modules_by_path(model, with_repeats=True)
        for name, weight in module.named_parameters(recurse=False)
        if isinstance(weight, QuantizedWeight)
    }


def reconcile(model: nn.Module) -> None:
    """Bring the layers that `hf.convert` made and their configuration into agreement."""
    layer = next((x for x in model.modules() if hasattr(type(x), "reconcile_all")), None)
    if layer is not None:
        type(layer).reconcile_all(model)  # type: ignore[attr-defined]


def save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Pickled models of format 3 name this function."""
    return type(model).save_pretrained(model, *args, **kwargs)


@contextlib.contextmanager
def _uploading_last(model: Any, folder: Path) -> Iterator[None]:
    """Holds the stock method's upload back until the files are marked and in their place."""
    uploads = []

    def note(aside: Any, repo_id: str, _: Any, **options: Any) -> None:
        uploads.append(({SPARE, *os.listdir(aside)}, repo_id, options))

    vars(model)["_upload_modified_files"] = note
    try:
        yield
    finally:
        del vars(model)["_upload_modified_files"]
    for saved, repo_id, options in uploads:
        never_modified = dict.fromkeys(set(os.listdir(folder)) - saved, math.inf)
        model._upload_modified_files(folder, repo_id, never_modified, **options)


def mark(folder: Path, key: str, entry: Description) -> None:
    """Add an entry to the configuration, and with it the one that stops the stock loaders."""
    config = json.loads((folder / CONFIG).read_bytes())
    _write_json(folder / CONFIG, config | {key: entry, GUARD_KEY: GUARD})


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2, default=repr) + "\n", encoding="utf-8")


def is_stock(cls: type) -> bool:
    return cls.__module__.startswith("transformers.")


def _has_stock_type(config: Any) -> bool:
    """A subclass of a stock configuration may have kept the `model_type` of its family."""
    stock = {getattr(cls, "model_type", "") for cls in type(config).__mro__ if is_stock(cls)}
    return is_stock(type(config)) or config.model_type in stock - {""}


def _changes_stock_layers(model: Any, layout: Description) -> bool:
    """Whether one of our layers stands inside a module of `transformers`, and not beside them."""
    paths = [*layout["flows"], *(path for x in layout["layers"] for path in x["paths"])]
    around = {"", *(prefix for path in paths for prefix in prefixes_of(path))}
    classes = [cls for at, x in modules_by_path(model) if at in around for cls in type(x).__mro__]
    return any(is_stock(cls) and "forward" in vars(cls) for cls in classes)


def _builds_its_layers(model: Any, layout: Description) -> bool:
    """Whether its own `from_pretrained` gives the same model, and no other gives random layers."""
    if is_stock(class_of(model)) or "shared" in layout:
        return False
    if _has_stock_type(model.config) and _changes_stock_layers(model, layout):
        return False
    try:
        with torch.device("meta"):
            fresh = class_of(model)(copy.deepcopy(model.config))
        return layout_of(fresh.to(model.dtype)) == layout
    except Exception:  # it may take further arguments, and a description is right in any case
        return False


def layout_of(model: Any) -> Description | None:
    """What flowroute has put into the model, with equal layers listed together. None if nothing."""
    layers, flows, wiring, last = dict[str, Description](), {}, {}, None
    for path, module in modules_by_path(model):
        if last is not None and path.startswith(f"{last}."):
            continue
        if isinstance(module, Flow):
            flows[path] = {name: class_of(x).__name__ for name, x in _members_of(module)}
            wiring[path] = _connections_of(module)
        elif isinstance(module, Routed):
            last, layer = path, describe(module, model.dtype)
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


def shared_in(model: Any, layers: list[str]) -> dict[str, str]:
    """Maps each further place to the first, for what is in or around the `layers` at these paths.

    It leaves out what the model itself declares as tied.
    """
    modules = dict(modules_by_path(model))
    first, shared = {id(module): path for path, module in modules.items()}, {}
    tied = tied_keys(model)
    for path, module in modules.items():
        children = [(name, unwrap(x)) for name, x in children_of(module).items() if x is not None]
        for name, x in (*module.named_parameters(recurse=False, remove_duplicate=False), *children):
            place = below(path, name)
            source = first.setdefault(id(x), place)
            if source == place or (isinstance(x, nn.Module) and not x.state_dict()):
                continue
            if (_overlaps(place, layers) or _overlaps(source, layers)) and not (
                _overlaps(place, tied)
            ):
                shared[place] = source
    return shared


def tied_keys(model: Any) -> set[str]:
    return {key for pair in getattr(model, "all_tied_weights_keys", {}).items() for key in pair}


def _overlaps(path: str, others: Iterable[str]) -> bool:
    return any(f"{path}.".startswith(f"{x}.") or x.startswith(f"{path}.") for x in others)


def without_repeats(state: dict[str, Tensor], shared: dict[str, str]) -> dict[str, Tensor]:
    places = tuple(f"{place}." for place in shared)
    return {
        k: x for k, x in state.items() if not f"{k}.".replace("._orig_mod.", ".").startswith(places)
    }


def vacate(model: nn.Module, shared: dict[str, str]) -> None:
    """Empty the further places, so that a loader looks for no weights there."""
    for place, source in shared.items():  # a flow wants a forward, and a switch a length
        _put(model, place, nn.Sequential() if isinstance(_at(model, source), nn.Module) else None)


def share(model: nn.Module, shared: dict[str, str]) -> None:
    for place, source in shared.items():
        _put(model, place, _at(model, source))


def _at(model: nn.Module, path: str) -> Any:
    holder, _, name = path.rpartition(".")
    return getattr(model.get_submodule(holder), name)


def _put(model: nn.Module, path: str, value: Any) -> None:
    holder, _, name = path.rpartition(".")
    setattr(model.get_submodule(holder), name, value)


def facts_in(layout: Description, move: Callable[[str], str]) -> Facts:
    """`move` gives the path that the model has for a path of the layout."""
    layout = json.loads(re.sub(r" at 0x[0-9a-fA-F]+", "", json.dumps(layout, default=repr)))
    facts = flows_in(layout, move)
    parts = [(move(path), x["layer"]) for x in layout["layers"] for path in x["paths"]]
    for path, part in parts:
        parts += [(below(path, x["name"]), x) for x in part.get("parts", ())]
        own = facts[path] = {"class": part.get("class") or part["copy_of"]}
        own |= part.get("options", {})
        own |= {name: part[name] for name in ("names", "dtype", "settings") if name in part}
        if own["class"] == "ModuleDict":
            own["names"] = [x["name"] for x in part.get("parts", ())]
        if own.get("n_groups") == 1:  # so it has no effect
            own.pop("group_best", None)
    for place, source in layout.get("shared", {}).items():
        facts.setdefault(move(place), {})["shared_with"] = move(source)
    return facts


def flows_in(layout: Description, move: Callable[[str], str]) -> Facts:
    """Without the traced calls that nothing reads, and without the numbers in the others' names.

    Those differ between releases that trace one and the same module.
    """
    facts: Facts = {}
    for path, members in layout.get("flows", {}).items():
        edges = [edge.split(" -> ") for edge in layout.get("wiring", {}).get(path, ())]
        calls = {name: re.sub(r"_\d+$", "", name) for name, x in members.items() if x == "Call"}
        unread = calls.keys() - {start for start, _ in edges}
        facts[move(path)] = {"modules": {k: x for k, x in members.items() if k not in calls}}
        if "wiring" in layout:
            ends = ((start, *end.partition(":")) for start, end in edges)
            facts[move(path)]["wiring"] = sorted(
                f"{calls.get(start, start)} -> {calls.get(end, end)}{colon}{slot}"
                for start, end, colon, slot in ends
                if end not in unread
            )
    return facts


def differences(saved: Facts, model: Any, ignored: tuple[str, ...] = ()) -> Iterator[str]:
    made = facts_in(layout, str) if (layout := layout_of(model)) else {}
    dtype = str(model.dtype).removeprefix("torch.")
    for path in saved | made:
        if path not in saved or path not in made:
            yield f"only the {'saved' if path in saved else 'new'} model has {path!r} in this form"
            continue
        now = {"dtype": dtype, "names": None, "shared_with": None} | made[path]
        for name, value in ({"shared_with": None} | saved[path]).items():
            if now.get(name, value) != value and name not in ignored:
                yield f"{path!r} was saved with {name}={value!r}, and now has {name}={now[name]!r}"
