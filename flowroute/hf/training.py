"""`RoutingCallback`: the routers' losses, biases and figures under a `Trainer`.

No event gives a callback the loss, the number of micro-batches in a step, the start of an
evaluation, an exception, or a log before the integrations have it. So the callback wraps methods of
the one Trainer object that it was added to. No class changes.

A Trainer passes most models the number of labels in the whole step, and trusts them to divide by
it. Many ignore it, such as T5, BERT, BART and the classifiers. Their losses are then summed, and
not averaged, over the micro-batches and the ranks.
"""

import functools
import gc
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers.trainer_callback import ExportableState, TrainerCallback

from .._modules import evaluating, wrapping
from ..errors import FlowError, require_size
from ..inspection.monitoring import DeadBranches, Window
from ..interop.pytorch import is_distributed
from ..routing.recording.entries import stats_of
from ..routing.recording.record import Record, record
from ..routing.recording.stats import add
from ..routing.recording.updates import Loads
from .micro_batch import MicroBatch, require_none_left_to_model, trainers_coefficient

# Those found so far. The search misses objects after a `gc.freeze()`, which inference servers call.
_TRAINERS: "weakref.WeakSet[Any]" = weakref.WeakSet()

_LABELS = ("labels", "shift_labels")

Method = Callable[..., Any]


def trainer_with(state: Any) -> Any:
    """The Trainer whose `state` this is. Events don't pass the Trainer itself."""
    from transformers import Trainer  # slow to import, and loaded by now

    holders = [x for x in _TRAINERS if x.state is state] or gc.get_referrers(state)
    if not any(issubclass(type(x), Trainer) for x in holders):  # it may have a `__dict__` between
        holders = gc.get_referrers(*[x for x in holders if type(x) is dict])
    for holder in holders:
        if issubclass(type(holder), Trainer) and holder.state is state:
            _TRAINERS.add(holder)
            return holder
    raise FlowError(
        "RoutingCallback can't find the Trainer that calls it. Pass it to a transformers.Trainer "
        "or a subclass, as Trainer(..., callbacks=[RoutingCallback()]). In a loop of your own, use "
        "`record` and `update_routers`."
    )


class _Wrapped(functools.partial[Any]):
    """A method of one object, with a function of ours around it."""


def wrap(target: Any, name: str, around: Callable[..., Any]) -> None:
    """From now on, `target.name(...)` is `around(method, ...)`. A second call changes nothing."""
    method = inner = getattr(target, name)
    while inner is not None:  # someone else may have wrapped ours
        if isinstance(inner, _Wrapped):
            return
        inner = getattr(inner, "__wrapped__", None)
    wrapped = _Wrapped(around, method)
    vars(wrapped)["__wrapped__"] = method  # for `inspect.signature`
    setattr(target, name, wrapped)


def console_callbacks(trainer: Any) -> list[Any]:
    """Those that print every key of a log."""
    names = {"PrinterCallback", "ProgressCallback", "NotebookProgressCallback"}
    callbacks = trainer.callback_handler.callbacks  # by name, since the last one needs IPython
    return [x for x in callbacks if any(cls.__name__ in names for cls in type(x).__mro__)]


def require_data_parallel(trainer: Any) -> None:
    """Each rank must run whole sequences through the whole model, in the thread that calls it."""
    kind = trainer.accelerator.distributed_type.value
    if trainer.args.n_gpu > 1:
        raise FlowError(
            f"The Trainer would spread each batch over {trainer.args.n_gpu} GPUs with "
            "nn.DataParallel, whose threads RoutingCallback can't record. Start one process for "
            "each GPU with torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES=0."
        )
    if kind not in ("NO", "FSDP") and not kind.startswith("MULTI_"):
        raise FlowError(
            f"RoutingCallback does not support accelerate's {kind} mode. Train with DDP or FSDP2."
        )
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise FlowError(
            "RoutingCallback does not support tensor, context or sequence parallelism, which split "
            "a batch or a layer between ranks. Make all ranks data parallel."
        )


def sums_losses(trainer: Any, inputs: Any) -> bool | None:
    """Where that is in doubt, it computes the loss of `inputs` twice, with different counts.

    None if the model can't be evaluated until it has trained, as one that lacks its cutoffs.
    """
    from transformers import Trainer  # slow to import, and loaded by now

    if (
        trainer.args.gradient_accumulation_steps * trainer.args.world_size == 1
        or not trainer.model_accepts_loss_kwargs
        or "labels" not in inputs  # so there is no count, and the Trainer averages
        # The user's own code decides on the scale.
        or type(trainer).compute_loss is not Trainer.compute_loss
        or type(trainer).training_step is not Trainer.training_step
        or trainer.compute_loss_func is not None
        or getattr(trainer, "loss_is_scaled_for_ga", None) is not None
    ):
        return False
    # No label is ignored, or a batch might have no loss to divide.
    inputs = {
        name: x.clamp(min=0) if name in _LABELS and isinstance(x, torch.Tensor) else x
        for name, x in inputs.items()
    }
    try:
        with torch.no_grad(), evaluating(trainer.model):
            of_one, of_many = (
                float(trainer.compute_loss(trainer.model, dict(inputs), num_items_in_batch=count))
                for count in torch.tensor([1, 1000], device=trainer.args.device)
            )
    except FlowError:
        return None
    return abs(of_one) < 2 * abs(of_many)


def weight_of_micro_batch(trainer: Any, is_summed: bool | None) -> float:
    if not is_summed:
        return float(1 / trainer.current_gradient_accumulation_steps)
    return float(trainer.args.world_size if trainer.args.average_tokens_across_devices else 1)


class RoutingCallback(TrainerCallback, ExportableState):
    """All that a `Trainer`, or a subclass of it, needs to train a model with flowroute's layers.

    It adds the routers' losses to each micro-batch's loss, with the same weight as that loss, and
    keeps padding out of them and out of any capacity. It updates the routers' biases after each
    optimizer step. It adds "routing/<module path>/<figure>" to each training log, and
    "eval_routing/<module path>/<figure>" to each evaluation. The console shows neither.

    The mixtures of a stock model are logged too. Their balance loss stays the model's own.

    Args:
        dead_after: Warn, once, of a branch that has had no row for this many optimizer steps.
            None never warns.

    >>> callbacks = [RoutingCallback()]  # Trainer(model, args, ..., callbacks=callbacks)
    """

    def __init__(self, dead_after: int | None = 50) -> None:
        self.dead_after = None if dead_after is None else require_size(dead_after, "dead_after")
        self._evaluation: Window | None = None
        self._reset()

    def _reset(self) -> None:
        self._dead = DeadBranches(self.dead_after, adds_losses=True)
        self._loads = Loads()  # since the last optimizer step
        self._training, self._n_steps = Window(), 0  # since the last log
        self._is_summed: bool | None = None  # the first micro-batch tells

    def _connect(self, state: Any) -> Any:
        trainer = trainer_with(state)
        for name in ("training_step", "prediction_step", "evaluation_loop", "log"):
            wrap(trainer, name, functools.partial(_through_callback, trainer, name))
        wrap(trainer, "_issue_warnings_after_load", _require_experts)
        for callback in console_callbacks(trainer):
            wrap(callback, "on_log", _without_figures)
            wrap(callback, "on_evaluate", _without_figures)
        return trainer

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._connect(state)  # an evaluation may come before any training

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self._connect(state)
        require_data_parallel(trainer)
        if len(_callbacks_of(trainer)) > 1:
            raise FlowError(
                "The Trainer has several RoutingCallbacks, and one does it all. Remove the others."
            )
        with record(trainer.model) as rec:
            if not rec:
                raise FlowError(
                    "The model has no mixture, so RoutingCallback has nothing to do. Call "
                    "flowroute.patterns.upcycle(model, n_experts) on a dense model."
                )
        self._reset()
        # The Trainer can't save a checkpoint if the one that it resumed from lacked this entry.
        saved = state.stateful_callbacks.setdefault(type(self).__name__, self.state())
        if state.global_step:
            self._dead.load_state_dict(_from_json(saved["dead_branches"]))

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        loads, self._loads, ranks = self._loads, Loads(), _all_ranks(args)
        loads.update(lambda *_: [] if ranks is None else [ranks])
        self._n_steps += 1

    def state(self) -> dict[str, Any]:
        dead = _to_json(self._dead.state_dict())
        return {"args": {"dead_after": self.dead_after}, "attributes": {}, "dead_branches": dead}

    def _training_step(
        self, trainer: Any, step: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_summed is None:
            self._is_summed = sums_losses(trainer, inputs)
        weight = weight_of_micro_batch(trainer, self._is_summed)
        batch, n_backward = MicroBatch(trainer.model, inputs, trains=True), 0

        def backward(run: Method, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
            nonlocal n_backward
            n_backward += 1
            rec, own_loss = batch.take()
            if n_backward > 1 and _has_trained(rec):
                raise FlowError(
                    "training_step ran the model again after a backward pass, so the routers' "
                    "losses would count more than once. Add up your losses, and call "
                    "self.accelerator.backward once."
                )
            self._loads.add(trainer.model, rec)  # even if empty: all ranks must update
            if _has_trained(rec):
                self._training.add(rec, in_full=True)
                with trainers_coefficient(trainer):
                    if own_loss is None:
                        require_none_left_to_model(rec)
                    aux_loss = rec.aux_loss if own_loss is None else add(rec.aux_loss, own_loss)
                loss = loss + weight * aux_loss.to(loss.device)
            return run(loss, *args, **kwargs)

        with batch.watching(), wrapping(trainer.accelerator, "backward", backward):
            result = step(model, inputs, *args, **kwargs)
        if not n_backward and _has_trained(batch.take()[0]):
            raise FlowError(
                "training_step did not call self.accelerator.backward(loss), which is where "
                "RoutingCallback adds the routers' losses. Call it in place of loss.backward()."
            )
        return result

    def _prediction_step(
        self, trainer: Any, step: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._evaluation is None:
            return step(model, inputs, *args, **kwargs)
        batch = MicroBatch(trainer.model, inputs, trains=False)
        with batch.watching():
            result = step(model, inputs, *args, **kwargs)
        self._evaluation.add(batch.take()[0], in_full=True)
        return result

    def _evaluation_loop(self, trainer: Any, loop: Method, *args: Any, **kwargs: Any) -> Any:
        require_data_parallel(trainer)
        self._evaluation = window = Window()
        try:
            output = loop(*args, **kwargs)
        finally:
            self._evaluation = None
        prefix = kwargs.get("metric_key_prefix", "eval")
        figures = window.read(_all_ranks(trainer.args), trainer.model).metrics("")
        output.metrics.update({f"{prefix}_{key}": value for key, value in figures.items()})
        return output

    def _log(self, trainer: Any, log: Method, logs: Any, *args: Any, **kwargs: Any) -> Any:
        # Only the logs that all ranks write: that of the loss, and the summary at the end.
        is_due = ("loss" in logs and trainer.control.should_log) or "train_runtime" in logs
        figures = self._training_figures(trainer) if is_due and self._n_steps else {}
        logs.update(figures)
        try:
            return log(logs, *args, **kwargs)
        finally:
            for key in figures:  # `train` returns the summary, and a notebook would print it
                logs.pop(key, None)

    def _training_figures(self, trainer: Any) -> dict[str, float]:
        totals = self._training.read(_all_ranks(trainer.args), trainer.model)
        n_steps = self._n_steps
        self._training, self._n_steps = Window(), 0
        for message in self._dead.warnings(totals, n_steps):
            if trainer.args.process_index == 0:
                warnings.warn(message, stacklevel=1)
        return totals.metrics("")


def _through_callback(trainer: Any, name: str, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    """The user may have removed the callback, or a resumed Trainer may have made a new one."""
    if callbacks := _callbacks_of(trainer):
        return getattr(callbacks[0], f"_{name}")(trainer, method, *args, **kwargs)
    return method(*args, **kwargs)


def _require_experts(warn: Method, loaded: Any) -> Any:
    """A Trainer resumes with strict=False. Its optimizer's state would then meet other tensors."""
    if missing := [key for key in loaded.missing_keys if ".branches." in key]:
        raise FlowError(
            f"The checkpoint lacks {missing[0]!r}, so it is from before the model was upcycled or "
            "converted. Load it with from_pretrained, change that model, and train without "
            "resume_from_checkpoint."
        )
    return warn(loaded)


def _callbacks_of(trainer: Any) -> list[RoutingCallback]:
    return [x for x in trainer.callback_handler.callbacks if isinstance(x, RoutingCallback)]


def _without_figures(event: Method, /, *args: Any, **kwargs: Any) -> Any:
    for name in ("logs", "metrics"):
        values = kwargs.get(name) or {}
        shown = {key: x for key, x in values.items() if "_routing/" not in f"_{key}"}
        if len(shown) < len(values):
            kwargs[name] = shown
    return event(*args, **kwargs)


def _has_trained(rec: Record) -> bool:
    return any(stats_of(entry).has_gradients() for entry in rec.values())


def _all_ranks(args: Any) -> "dist.ProcessGroup | None":
    return dist.group.WORLD if args.world_size > 1 and is_distributed() else None


def _to_json(state: dict[str, Any]) -> dict[str, Any]:
    """A JSON object would turn a branch's number into a string."""
    idle = {path: list(steps.items()) for path, steps in state["idle_steps"].items()}
    return state | {"idle_steps": idle}


def _from_json(state: dict[str, Any]) -> dict[str, Any]:
    return state | {"idle_steps": {path: dict(x) for path, x in state["idle_steps"].items()}}
