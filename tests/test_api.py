"""What is public stays: `api.txt` has every name and signature. Add to it; never take away."""

import importlib
import inspect
import re
from pathlib import Path

import flowroute
from flowroute.routing.branches import StackedBranches
from flowroute.routing.routed import Routed
from flowroute.routing.router_traits import RouterTraits

PINNED = Path(__file__).with_name("api.txt")
REFERENCE = Path(__file__).parents[1] / "docs" / "reference" / "api.md"
MODULES = ["", ".routers", ".patterns", ".distributed", ".lightning", ".hf"]
# What the subpackages ask of each other's classes. The reference shows none of it.
INTERNAL = {
    Routed: {"row_dims", "per_row", "whole", "idle"},
    RouterTraits: vars(RouterTraits).keys(),
    StackedBranches: vars(StackedBranches).keys(),
}


def exported():
    for suffix in MODULES:
        module = importlib.import_module(f"flowroute{suffix}")
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"flowroute{suffix}.{name}", value


def documented():
    return re.findall(r"^::: (\S+)", REFERENCE.read_text(), re.MULTILINE)


def returned():
    """The classes that users get, and don't import."""
    for path in sorted(set(documented()) - dict(exported()).keys()):
        module, _, name = path.rpartition(".")
        yield name, getattr(importlib.import_module(module), name)


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def internal_names(cls):
    return {name for base in INTERNAL if issubclass(cls, base) for name in INTERNAL[base]}


def members(cls):
    """Those that our classes define, but for the hooks that torch and Lightning call."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("flowroute")]
    names = {name for base in ours for name in vars(base)}
    names |= {name for base in ours for name in inspect.get_annotations(base)}
    for name in sorted(names - internal_names(cls)):
        if not name.startswith(("_", "on_", "extra_repr")):
            member = getattr(cls, name, None)
            yield name + signature(member) if callable(member) else name


def public_api():
    for path, value in exported():
        yield path if value is flowroute.FlowError else path + signature(value)
    for path, value in [*exported(), *returned()]:
        if inspect.isclass(value):
            yield from (f"{path}.{member}" for member in members(value))


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert sorted(public_api()) == PINNED.read_text().splitlines()


def test_every_public_name_has_a_docstring_and_is_in_the_reference():
    assert [path for path, _ in exported() if path not in documented()] == []
    assert [path for path, value in [*exported(), *returned()] if not value.__doc__] == []


def test_the_error_is_a_value_error():
    assert issubclass(flowroute.FlowError, ValueError)
