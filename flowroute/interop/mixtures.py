"""The mixtures of `transformers`, read as they stand. No family is known here by name.

Nearly all of them are a block that calls a router, and then hands `(rows, index, weights)` to one
module that holds the stacked experts. What is read here is checked by each user of it, in a run.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ..errors import FlowError
from .pytorch import children_of, class_of, is_instance, tensor_tables
from .wrappers import active_module

# What the configurations call the number of experts, and how many of them a token takes
COUNT_NAMES = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
K_NAMES = (
    *("num_experts_per_tok", "num_experts_per_token", "top_k_experts"),
    *("moe_topk", "moe_top_k", "moe_k"),
)
COEFFICIENT = "router_aux_loss_coef"  # of the model's own balance loss
_ROUTER_NAMES = ("gate", "router")


def is_stock_mixture(module: nn.Module) -> bool:
    """Its `forward`, or one that it overrides, is of `transformers` or of a checkpoint's code."""
    children = children_of(module)
    if "experts" not in children and not ("router_gate" in children and "top_k" in vars(module)):
        return False
    classes = [cls for cls in type(module).__mro__ if "forward" in vars(cls)]
    return any(cls.__module__.startswith("transformers") for cls in classes)


def stock_mixtures(modules: Mapping[str, nn.Module]) -> dict[str, "StockMixture"]:
    if "transformers" not in sys.modules:
        return {}
    return {path: StockMixture(x) for path, x in modules.items() if is_stock_mixture(x)}


class StockMixture:
    """`experts` and `router` are what the block calls, which may be wrappers of peft's."""

    def __init__(self, block: nn.Module) -> None:
        children = children_of(block)
        self.block = block
        self.experts: Any = children.get("experts")
        self.router: Any = next((children[x] for x in _ROUTER_NAMES if x in children), None)
        self.n_experts: int = getattr(active_module(self.experts), "num_experts", 0)

    def obstacle(self) -> str | None:
        """Why its choices can't be seen. It continues "..., because"."""
        experts = active_module(self.experts)
        if self.router is None or not self.n_experts or not _takes_slots(class_of(experts)):
            return "it hands no `(hidden_states, index, weights)` to stacked experts"
        if getattr(experts, "_is_expert_parallel", False):
            return "its experts are divided among the ranks"
        return None

    def refusal(self, step: str, path: str, why: str, remedy: str) -> FlowError:
        name = class_of(self.block).__name__
        return FlowError(f"`{step}` can't serve the {name} at {path!r}, because {why}. {remedy}")

    def n_choices(self) -> int:
        """A router may have further choices, which run no expert. Its bias then covers them."""
        buffers = tensor_tables(active_module(self.router))[1].values()
        return max([self.n_experts, *(len(x) for x in buffers if x is not None and x.ndim == 1)])

    def setting(self, *names: str) -> Any:
        """The first attribute by one of these names that the router or the block has."""
        holders = [vars(active_module(self.router)), vars(self.block)]
        return next((x[name] for x in holders for name in names if name in x), None)

    def config(self) -> Any:
        return getattr(active_module(self.experts), "config", None)

    def k(self) -> int:
        name = entry_of(self.config(), K_NAMES)
        return int(self.setting("top_k") or getattr(self.config(), name or "", 1))

    def groups(self) -> tuple[int, int]:
        """Into how many groups the router divides the experts, and how many a token takes."""
        if self.setting("topk_method") == "greedy":
            return 1, 1
        return self.setting("num_group", "n_group") or 1, self.setting("topk_group") or 1


@functools.cache
def _takes_slots(cls: Any) -> bool:
    """A container has one module for each expert, and gets masks."""
    if issubclass(cls, (nn.ModuleList, nn.ModuleDict)):
        return False
    try:
        inspect.signature(cls.forward).bind("self", "hidden_states", "index", "weights")
    except TypeError:
        return False
    return True


def first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Of a block's call: its hidden states."""
    return args[0] if args else next(x for x in kwargs.values() if isinstance(x, Tensor))


def slots_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """Of the experts' call: the rows, and the index and the weights, each [rows, k]."""
    x, index, weights = (*args, *kwargs.values())[:3]
    return x, index, weights


def entry_of(config: Any, names: tuple[str, ...]) -> str | None:
    """Which of these entries the configuration has a number for. Its class's own come first."""
    own = [name for name in names if hasattr(type(config), name)]
    return next((x for x in [*own, *names] if type(getattr(config, x, None)) is int), None)


def configs_in(config: Any) -> Iterator[Any]:
    """The configuration, and all those inside it."""
    yield config
    for name in getattr(config, "sub_configs", ()):
        if (inner := getattr(config, name, None)) is not None:
            yield from configs_in(inner)


def config_to_change(model: Any, config: Any, *, is_root: bool) -> Any:
    """Give the model its own copy of its configuration, and return the copy of the part `config`.

    Another model may have been built from the same object. But a base model that the user has
    passed by itself may be inside a head, which must go on sharing it.
    """
    if is_root and model.base_model is model:
        return config
    copies: dict[int, Any] = {}
    for module in model.modules():
        if is_instance(
            vars(module).get("config"), "transformers.configuration_utils", "PreTrainedConfig"
        ):
            vars(module)["config"] = copy.deepcopy(module.config, copies)
    return copies.get(id(config), config)


def configured(config: Any) -> dict[str, list[Any]]:
    """The entries that a converted layer follows, with each value that they have in `config`."""
    found = {
        name: [x for inner in configs_in(config) if (x := getattr(inner, name, None)) is not None]
        for name in (*K_NAMES, COEFFICIENT)
    }
    return {name: values for name, values in found.items() if values}
