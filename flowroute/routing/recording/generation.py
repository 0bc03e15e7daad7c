"""What a record or a replay knows of the `generate` of `transformers`."""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from torch import nn

from ..._modules import wrapping
from ...interop.pytorch import is_instance
from .log import Generation


class Follower(Protocol):
    def follow(self, generation: Generation | None) -> None:
        """The calls from now on are part of this one, or of none."""


@contextlib.contextmanager
def following_generate(
    modules: Iterable[nn.Module], followers: Sequence[Follower]
) -> Iterator[None]:
    """Tell the `followers` when this thread starts and ends a `generate` of one of the modules."""
    thread, is_running = threading.get_ident(), False

    def tell(generation: Generation | None) -> None:
        nonlocal is_running
        is_running = generation is not None
        for follower in followers:
            follower.follow(generation)

    def generate(model: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_running or threading.get_ident() != thread:  # a draft is part of the outer one
            return method(*args, **kwargs)
        tell(_generation(model, args, kwargs))
        try:
            return method(*args, **kwargs)
        finally:
            tell(None)

    with contextlib.ExitStack() as stack:
        for module in modules if followers else ():
            if is_instance(module, "transformers.generation.utils", "GenerationMixin"):
                stack.enter_context(
                    wrapping(module, "generate", functools.partial(generate, module))
                )
        yield


def _generation(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Generation:
    """The shapes of the calls can't tell this: those of a beam search look like sampling."""
    config = copy.copy(model.generation_config)
    given = args[1] if len(args) > 1 else kwargs.get("generation_config")
    entries = {k: x for k, x in getattr(given, "__dict__", {}).items() if x is not None} | kwargs
    vars(config).update({name: x for name, x in entries.items() if name in vars(config)})
    mode = config.get_generation_mode(kwargs.get("assistant_model")).value
    if mode in ("greedy_search", "sample"):
        mode = "guidance" if config.guidance_scale not in (None, 1) else ""
    copies = max(config.num_beams or 1, config.num_return_sequences or 1)
    return Generation(mode.replace("_", " "), copies, config.prefill_chunk_size)
