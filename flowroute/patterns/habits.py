"""What a module's own code does, read from its bytecode, where a trace can't show it."""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType

from torch import nn

_QUESTIONS = {"hasattr", "type", "callable", "is_grad_enabled", "is_autocast_enabled"}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def uses_of(holder: nn.Module, name: str) -> set[str]:
    """What a module does with a child besides calling it: its attributes, and "" for all else."""
    cls: type = type(holder)
    return _uses(cls).get(name, set())


@functools.lru_cache(maxsize=256)
def _uses(cls: type) -> dict[str, set[str]]:
    uses: dict[str, set[str]] = {}
    own = (base for base in cls.__mro__ if not base.__module__.startswith(("torch.", "builtins")))
    methods = [x for base in own for name, x in vars(base).items() if not _is_set_up(name)]
    for method in filter(inspect.isfunction, methods):
        for code in _with_inner(inspect.unwrap(method).__code__):
            for step, following in itertools.pairwise(dis.get_instructions(code)):
                # From Python 3.12 on, the load of something to call is only marked in its text.
                if (
                    step.opname == "LOAD_ATTR"
                    and "NULL" not in step.argrepr
                    and not _tests_for_none(following)
                ):
                    is_attribute = following.opname in _ATTRIBUTE_LOADS
                    uses.setdefault(step.argval, set()).add(
                        following.argval if is_attribute else ""
                    )
    return uses


def _tests_for_none(step: dis.Instruction) -> bool:
    return step.opname.endswith(("_IF_NONE", "_IF_NOT_NONE"))


def _is_set_up(method: str) -> bool:
    return "init" in method or "reset" in method


def asks_about_values(module: nn.Module) -> bool:
    """Whether its forward tests what a value is, which a trace would answer once and for all."""
    function = inspect.unwrap(type(module).forward)
    if not inspect.isfunction(function):
        return True
    parameters = inspect.signature(function).parameters
    optional = {name for name, p in parameters.items() if p.default is None}  # traced both ways
    for code in _with_inner(function.__code__):
        if not _QUESTIONS.isdisjoint(code.co_names):
            return True
        steps = list(dis.get_instructions(code))
        for position, step in enumerate(steps):
            is_none_test = _tests_for_none(step)
            if is_none_test or step.opname == "IS_OP":
                tested = steps[position - (1 if is_none_test else 2)]
                is_own = tested.opname == "LOAD_ATTR" and hasattr(module, tested.argval)
                if not is_own and tested.argval not in optional:
                    return True
    return False


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _with_inner(constant) if isinstance(constant, CodeType) else ()
