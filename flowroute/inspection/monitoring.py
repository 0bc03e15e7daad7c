"""The figures of many records in a row, for a training log, and the branches that stay dead."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..errors import count_of
from ..routers.options import has_option
from ..routing.choice import Key
from ..routing.ranks import device_of, sum_over_ranks
from ..routing.recording.entries import stats_of
from ..routing.recording.record import Record
from ..routing.recording.stats import add

_MOST_NAMED = 8


class Window:
    """Sums over some batches. They stay on the device until they are read."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, str], Tensor] = {}  # by path and figure
        self._keys: dict[str, Sequence[Key] | None] = {}  # of the branches; a loop has none
        self._routers: dict[str, Any] = {}  # of each switch's latest call

    @torch.no_grad()
    def add(self, rec: Record, *, in_full: bool) -> None:
        """Unless `in_full`, only note which branches had rows, which is quick."""
        for path, entry in rec.items():
            stats = stats_of(entry)
            self._keys[path] = None if stats.is_stepwise else stats.keys
            if not (calls := stats.main_calls()):
                continue
            self._routers[path] = calls[-1].router
            found = {} if stats.is_stepwise else {"seen": stats.over(calls, "kept")}
            if in_full:
                found["entropy"] = stats.over(calls, "entropy")
                if stats.is_stepwise:
                    found["steps"] = stats.over(calls, "steps")
                else:
                    found |= {"kept": found["seen"], "asked": stats.over(calls, "asked")}
                for name, (total, n_calls) in stats.loss_sums(weighted=False).items():
                    found[f"loss/{name}"] = torch.stack([total.float(), n_calls.float()])
            for figure, value in found.items():
                before = self._sums.get((path, figure))
                fits = before is not None and before.shape == value.shape  # an edit may resize it
                self._sums[path, figure] = add(self._sums[path, figure], value) if fits else value

    def read(self, group: "dist.ProcessGroup | None", model: nn.Module | None = None) -> "Totals":
        """A `group` needs the `model`, on whose device it communicates."""
        device = torch.device("cpu") if group is None or model is None else device_of(model)
        by_path: dict[str, dict[str, list[float]]] = {}
        for (path, figure), total in sum_over_ranks(self._sums, group, device).items():
            by_path.setdefault(path, {})[figure] = total.tolist()
        return Totals(by_path, self._keys, self._routers)


class Totals:
    """A window's sums over all ranks."""

    def __init__(
        self,
        sums: dict[str, dict[str, list[float]]],
        keys: dict[str, Sequence[Key] | None],
        routers: dict[str, Any],
    ) -> None:
        self.sums, self._keys, self.routers = sums, keys, routers

    def keys_at(self, path: str, counts: list[float]) -> Sequence[Key]:
        return self._keys.get(path) or range(len(counts))

    def metrics(self, stage: str) -> dict[str, float]:
        return {
            "/".join(filter(None, ("routing", path, stage, name))): value
            for path in self.sums
            for name, value in self._figures(path)
        }

    def _figures(self, path: str) -> Iterator[tuple[str, float]]:
        """A figure that has no value, as the entropy of a router with no scores, is left out."""
        sums = self.sums[path]
        if asked := sum(sums.get("asked", ())):
            counts, kept = sums["kept"], sum(sums["kept"])
            for key, count in zip(self.keys_at(path, counts), counts, strict=True):
                yield f"load/{key}", count / max(kept, 1)
            yield "dropped", 1 - kept / asked
            if kept:
                yield "imbalance", max(counts) * len(counts) / kept
        for figure in sums:
            if figure not in ("seen", "kept", "asked") and sums[figure][1]:
                yield figure, sums[figure][0] / sums[figure][1]


class DeadBranches:
    """For how many steps each branch has had no row while its switch had some."""

    def __init__(self, patience: int | None, *, adds_losses: bool = False) -> None:
        self._patience, self._adds_losses = patience, adds_losses
        self._idle_steps: dict[str, dict[Key, int]] = {}
        self._warned: dict[str, list[Key]] = {}

    def warnings(self, totals: Totals, n_steps: int) -> Iterator[str]:
        """A warning for each switch with branches that are dead for the first time."""
        for path, sums in totals.sums.items():
            if self._patience is None or not any(counts := sums.get("seen", [])):
                continue
            before, warned = self._idle_steps.get(path, {}), self._warned.setdefault(path, [])
            pairs = zip(totals.keys_at(path, counts), counts, strict=True)
            idle = {key: before.get(key, 0) + n_steps for key, count in pairs if not count}
            self._idle_steps[path] = idle
            if dead := [key for key in idle if idle[key] >= self._patience and key not in warned]:
                warned += dead
                names = [*map(repr, dead[:_MOST_NAMED]), *["..."] * (len(dead) > _MOST_NAMED)]
                yield (
                    f"Switch {path!r} has {count_of(len(dead), 'dead branch', 'dead branches')}, "
                    f"with no row for {count_of(min(map(idle.__getitem__, dead)), 'step')}: "
                    f"{', '.join(names)}. {self._remedy(totals.routers.get(path))}"
                )

    def _remedy(self, router: Any) -> str:
        if not has_option(router, "balance_coef") or hasattr(router, "budget_bias"):
            return "If that is not meant to be, check the router and what it chooses by."
        bias = ", or set a bias_rate" if has_option(router, "bias_rate") else ""
        if self._adds_losses:
            return f"Raise balance_coef{bias}."
        return f"Add `aux_loss` to your loss, raise balance_coef{bias}."

    def state_dict(self) -> dict[str, Any]:
        """Plain data, so that a checkpoint loads with weights_only=True."""
        return {
            "idle_steps": {path: dict(idle) for path, idle in self._idle_steps.items()},
            "warned": {path: list(keys) for path, keys in self._warned.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._idle_steps, self._warned = state["idle_steps"], state["warned"]
