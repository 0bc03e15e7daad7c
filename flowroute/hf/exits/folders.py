"""The exits in a folder: a file beside the model's own, and an entry in its `config.json`."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.utils.hub import cached_file

from ...calibration.candidates import Trials
from ...calibration.report import Calibration, choose, trials_of
from ...errors import FlowError, first_line
from ...routing.cascade import exit_stages
from ...routing.thresholds import require_thresholds_for, thresholds_of
from ...saving.pretrained import GUARD, GUARD_KEY

FORMAT = 1
KEY = "flowroute_early_exit"
FILE = "early_exit.safetensors"


def save(fast: Any, folder: Any) -> None:
    model, cascade, report = fast.model, fast.cascade, fast.report
    _require_same_weights(fast)
    after = [stage + 1 for stage in exit_stages(cascade)[:-1]]
    require_thresholds_for(cascade.until, len(after) + 1)
    thresholds = thresholds_of(cascade.until)
    if thresholds is None:
        thresholds = torch.full((len(after),), float(cascade.until.threshold))
    tensors = _added_weights(fast) | {"thresholds": thresholds}
    entry: dict[str, Any] = {"format": FORMAT, "after": after}
    if report is not None:
        entry |= {"agreement": report.target, "confidence": report.confidence}
        tensors |= {f"trials.{name}": x for name, x in trials_of(report)._asdict().items()}

    Path(folder).mkdir(parents=True, exist_ok=True)
    model.save_pretrained(folder)
    if model.should_save_on_this_rank(True):
        save_file(
            {k: x.detach().cpu().contiguous() for k, x in tensors.items()}, Path(folder) / FILE
        )
        file = Path(folder) / "config.json"
        config = json.loads(file.read_bytes()) | {KEY: entry, GUARD_KEY: GUARD}
        file.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _added_weights(fast: Any) -> dict[str, nn.Parameter]:
    heads = enumerate(list(fast.cascade.heads)[:-1], start=1)
    return {
        f"after_{n}.{name}": weight
        for n, head in heads
        if head is not None
        for name, weight in head.named_parameters()
    }


def _require_same_weights(fast: Any) -> None:
    saved = [*fast.model.parameters(), *_added_weights(fast).values()]
    if set(map(id, saved)) != set(map(id, fast.parameters())):
        raise FlowError(
            "A module has been replaced since early_exit ran, so the folder would not hold the "
            "model that runs. Change the model first and call early_exit on it, or use torch.save."
        )


def layers_with_exits(entry: Any) -> Any:
    if not isinstance(entry, dict) or entry.get("format") != FORMAT or "after" not in entry:
        raise FlowError(
            f"The {KEY!r} entry of config.json is not of format {FORMAT}. Upgrade flowroute, or "
            "restore the file."
        )
    return entry["after"]


def load(fast: Any, folder: Any, entry: dict[str, Any], hub: dict[str, Any]) -> Calibration | None:
    """Fill in the heads and the thresholds, and return the report if one was saved."""
    try:
        tensors = load_file(str(cached_file(folder, FILE, **hub)))
        depths = tuple(stage + 1 for stage in exit_stages(fast.cascade))
        fast.cascade.until.to(fast.device)
        wanted = {"thresholds": fast.cascade.until.threshold} | _added_weights(fast)
        for name, tensor in wanted.items():
            if tensors[name].shape != tensor.shape:
                raise ValueError(f"{name!r} has another shape")
            tensor.detach().copy_(tensors[name])
        if "agreement" not in entry:
            return None
        trials = Trials(*(tensors[f"trials.{name}"].clone() for name in Trials._fields))
        return choose(trials, depths, entry["agreement"], entry["confidence"])
    except (KeyError, OSError, SafetensorError, ValueError) as error:
        raise FlowError(
            f"The {FILE} of {str(folder)!r} is missing, damaged or made for another model: "
            f"{first_line(error)}. Restore it, or save the model again."
        ) from error
