"""How a model differs from the one that a folder describes. Its weights can't show that."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from .._modules import below
from .descriptions import Description
from .pretrained import layout_of

Facts = dict[str, dict[str, Any]]  # of each module, by its path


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


def differences(saved: Facts, model: Any) -> Iterator[str]:
    made = facts_in(layout, str) if (layout := layout_of(model)) else {}
    dtype = str(model.dtype).removeprefix("torch.")
    for path in saved | made:
        if path not in saved or path not in made:
            yield f"only the {'saved' if path in saved else 'new'} model has {path!r} in this form"
            continue
        now = {"dtype": dtype, "names": None, "shared_with": None} | made[path]
        for name, value in ({"shared_with": None} | saved[path]).items():
            if now.get(name, value) != value:
                yield f"{path!r} was saved with {name}={value!r}, and now has {name}={now[name]!r}"
