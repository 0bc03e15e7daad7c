"""What `RoutingCallback` needs of a `Trainer` beyond the events of a callback.

No event gives a callback the loss, the number of micro-batches in a step, the start of an
evaluation, an exception, or a log before the integrations have it. So the callback wraps methods of
the one Trainer object that it was added to. No class changes.
"""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import FlowError

# Those found so far. The search misses objects after a `gc.freeze()`, which inference servers call.
_TRAINERS: "weakref.WeakSet[Any]" = weakref.WeakSet()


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


@contextlib.contextmanager
def wrapping(target: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """As `wrap`, for one block."""
    before = vars(target).get(name)
    setattr(target, name, functools.partial(around, getattr(target, name)))
    try:
        yield
    finally:
        if before is None:
            delattr(target, name)
        else:
            setattr(target, name, before)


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
