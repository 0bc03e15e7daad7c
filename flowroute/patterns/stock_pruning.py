"""Taking experts out of a `transformers` model, which stays a stock model.

The model's own class tells what depends on the number of experts. It is built twice on the meta
device, with the old number in its configuration and with the new one. Each tensor whose shape
differs is then sliced in the real model, and each plain number that differs is copied.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from .._modules import below, modules_by_path
from ..errors import first_line
from ..flow.members import prefixes_of
from ..interop.mixtures import COUNT_NAMES, StockMixture, config_to_change, configs_in
from ..interop.pytorch import is_instance, tensor_tables, tensors_by_key
from ..interop.wrappers import HOOK

_CONVERT = "To prune each layer by itself, call flowroute.hf.convert(model) first."


class _Cut(NamedTuple):
    """One tensor that has a part for each expert."""

    mixture: str
    holder: str  # the path of its module
    name: str
    dim: int
    width: int  # of one expert's part. Any further entries, as for shared experts, come last.


class Resizing:
    """Making one refuses all that can't be done, and changes nothing. `sizes` are the new ones."""

    def __init__(
        self, model: nn.Module, mixtures: dict[str, StockMixture], sizes: dict[str, int]
    ) -> None:
        self._modules, self._mixtures = dict(modules_by_path(model)), mixtures
        self._cuts: list[_Cut] = []
        self._numbers: list[tuple[Any, str, Any]] = []  # a module, and its new attribute
        self._counts: dict[str, dict[int, int]] = {}  # the new number for each old one, by model
        by_owner: dict[str, dict[str, int]] = {}
        for path, size in sizes.items():
            by_owner.setdefault(self._owner_of(path), {})[path] = size
        for owner, own_sizes in by_owner.items():
            self._compare(owner, own_sizes)

    def _owner_of(self, path: str) -> str:
        """The outermost stock model around the mixture."""
        for prefix in ("", *prefixes_of(path)):
            if _stock_class(self._modules[prefix]) is not None:
                return prefix
        self._refuse(path, "it is in no model of transformers", "Pass the whole model.")

    def _compare(self, owner: str, sizes: dict[str, int]) -> None:
        counts = {self._mixtures[path].n_experts: size for path, size in sizes.items()}
        before, after = (self._twin(owner, x, next(iter(sizes))) for x in ({}, counts))
        for path, mixture in self._mixtures.items():
            if path in after:
                self._require_like(path, before, after, sizes.get(path, mixture.n_experts))
            elif path in sizes:
                self._refuse(path, "its configuration does not build it", _CONVERT)
        self._counts[owner] = counts
        for path, new in after.items():
            if path not in self._modules:
                continue
            for name, value in vars(new).items():
                if type(value) in (int, float) and value != vars(before[path])[name]:
                    self._numbers.append((self._modules[path], name, value))
            for name, tensor in _own_tensors(new).items():
                if tensor.shape != (shape := getattr(before[path], name).shape):
                    self._cuts.append(self._cut(sizes, path, name, shape, tensor.shape))

    def _twin(self, owner: str, counts: dict[int, int], blamed: str) -> dict[str, nn.Module]:
        model: Any = self._modules[owner]
        config = copy.deepcopy(model.config)
        for entry in list(_recounted(config, counts)):
            setattr(*entry)
        try:
            with torch.device("meta"):
                twin = _stock_class(model)(config)
        except Exception as error:
            why = f"its class fails on the changed configuration: {first_line(error)}"
            self._refuse(blamed, why, "Keep another number of experts.")
        return {below(owner, path).rstrip("."): x for path, x in twin.named_modules()}

    def _require_like(
        self, path: str, before: dict[str, nn.Module], after: dict[str, nn.Module], size: int
    ) -> None:
        mixture, fresh = self._mixtures[path], StockMixture(before[path])
        if (built := StockMixture(after[path]).n_experts) != size:
            why = f"the configuration has one number for all layers, {built}, and it needs {size}"
            self._refuse(path, why, f"Keep equally many experts in every layer. {_CONVERT}")
        if size == mixture.n_experts:
            return
        for real, twin in ((mixture.router, fresh.router), (mixture.experts, fresh.experts)):
            tensors = tensors_by_key(real)
            is_plain = all(type(x) in (Tensor, nn.Parameter) for x in tensors.values())
            shapes = [{k: x.shape for k, x in y.items()} for y in (tensors, tensors_by_key(twin))]
            if not is_plain or shapes[0] != shapes[1]:
                why = "its router or its experts are quantized, sharded, or inside an adapter"
                self._refuse(path, why, "Prune the plain model, or merge the adapter first.")
            if tables := [key for key, x in tensors.items() if not x.is_floating_point()]:
                why = f"it looks its experts up by number, in the table {tables[0]!r}"
                self._refuse(path, why, "Only a router that scores the experts can lose some.")

    def _cut(
        self, sizes: dict[str, int], holder: str, name: str, old: torch.Size, new: torch.Size
    ) -> _Cut:
        path = next((x for x in prefixes_of(holder) if x in sizes), None)
        dim, *more = (d for d in range(len(old)) if old[d] != new[d])
        if path is not None and not more:
            n = self._mixtures[path].n_experts
            width, rest = divmod(old[dim] - new[dim], n - sizes[path])
            if not rest and 0 < n * width <= old[dim]:
                return _Cut(path, holder, name, dim, width)
        why = f"{below(holder, name)!r} depends on the number of experts, but has no part for each"
        self._refuse(path or next(iter(sizes)), why, _CONVERT)

    def _refuse(self, path: str, why: str, remedy: str) -> NoReturn:
        raise self._mixtures[path].refusal("prune_experts", path, why, remedy)

    def resized(self, mixture: str) -> list[Any]:
        """The modules whose tensors are sliced, and those tensors."""
        places = [(self._modules[x.holder], x.name) for x in self._cuts if x.mixture == mixture]
        return [x for module, name in places for x in (module, getattr(module, name))]

    @torch.no_grad()
    def apply(self, kept: dict[str, list[int]]) -> None:
        """One tensor at a time, so that the model is never held twice."""
        for cut in (x for x in self._cuts if x.mixture in kept):
            module, n = self._modules[cut.holder], self._mixtures[cut.mixture].n_experts
            old = getattr(module, cut.name)
            places = torch.arange(old.shape[cut.dim], device="cpu")
            parts = places[: n * cut.width].view(n, cut.width)[kept[cut.mixture]]
            index = torch.cat([parts.flatten(), places[n * cut.width :]])
            new = old.index_select(cut.dim, index.to(old.device))
            is_parameter = isinstance(old, nn.Parameter)
            setattr(module, cut.name, nn.Parameter(new, old.requires_grad) if is_parameter else new)
            self._slice_offloaded(cut, len(places), index)
        for entry in self._numbers:
            setattr(*entry)
        for owner, counts in self._counts.items():
            model: Any = self._modules[owner]
            config_to_change(model, model.config, is_root=not owner)
            configs = [vars(x)["config"] for x in model.modules() if "config" in vars(x)]
            for entry in [x for config in configs for x in _recounted(config, counts)]:
                setattr(*entry)

    def _slice_offloaded(self, cut: _Cut, size: int, index: Tensor) -> None:
        """accelerate's files stay as they are, and are sliced each time that they are read."""
        for path in ("", *prefixes_of(cut.holder)):
            hook = vars(self._modules[path]).get(HOOK)
            if getattr(hook, "offload", False):
                key = below(cut.holder, cut.name)[len(path) :].lstrip(".")
                hook.weights_map = _Sliced(hook.weights_map, key, cut.dim, size, index)  # type: ignore[union-attr]


class _Sliced(Mapping[str, Tensor]):
    def __init__(
        self, whole: Mapping[str, Tensor], key: str, dim: int, size: int, index: Tensor
    ) -> None:
        self._whole, self._key, self._dim, self._size, self._index = whole, key, dim, size, index

    def __getitem__(self, key: str) -> Tensor:
        x = self._whole[key]
        # A save into the model's own folder replaces the file by one that is sliced already.
        if key != self._key or x.shape[self._dim] != self._size:
            return x
        return x.index_select(self._dim, self._index.to(x.device))

    def __iter__(self) -> Iterator[str]:
        return iter(self._whole)

    def __len__(self) -> int:
        return len(self._whole)


def _stock_class(module: nn.Module) -> Any:
    """Of a model: the class of `transformers` that it is or extends, if that makes layers."""
    if not is_instance(module, "transformers.modeling_utils", "PreTrainedModel"):
        return None
    stock = (cls for cls in type(module).__mro__ if cls.__module__.startswith("transformers"))
    cls = next(stock)
    return None if cls.__name__.endswith(("PreTrainedModel", "Mixin")) else cls


def _recounted(config: Any, counts: dict[int, int]) -> Iterator[tuple[Any, str, int]]:
    for inner in configs_in(config):
        for name in COUNT_NAMES:
            if type(old := getattr(inner, name, None)) is int and old in counts:
                yield inner, name, counts[old]


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {k: x for table in tensor_tables(module) for k, x in table.items() if x is not None}
