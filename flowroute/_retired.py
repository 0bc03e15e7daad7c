"""Parameters that others have replaced, and that stop an optimizer which still holds them.

Such an optimizer would find no gradients, and go on without a word while the new parameters never
train. Every optimizer reads `grad`, so that is where a retired parameter objects.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

from torch import nn

from ._torch import modules_in, parameters_in, tensor_tables
from .errors import FlowError


class _Retired(nn.Parameter):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)  # a deep copy is an ordinary parameter

    def _refuse(self, *_: Any) -> NoReturn:
        raise FlowError(
            f"This parameter of shape {tuple(self.shape)} was replaced when the model was "
            "rewritten, pruned, edited or sharded, so an optimizer from before would not train the "
            "new layers. Make a new optimizer, or a new Trainer. To train another model that "
            "shares this parameter, use a deep copy of that model."
        )

    grad = property(_refuse, _refuse)


@contextlib.contextmanager
def retiring(model: nn.Module) -> Iterator[None]:
    """If the block gives `model` new parameters to train, retire those that it takes out."""
    # Weak references, so that each old stack is freed as soon as it has been replaced.
    places: list[tuple[Any, str, Any]] = [
        (weakref.ref(module), name, weakref.ref(x))
        for module in modules_in(model)
        for name, x in tensor_tables(module)[0].items()
        if x is not None
    ]
    yield
    current = {id(x): x for x in parameters_in(modules_in(model))}
    if not any(
        current[key].requires_grad for key in current.keys() - {id(x()) for *_, x in places}
    ):
        return
    twins: dict[int, nn.Parameter] = {}
    for holder, name, parameter in places:
        module, x = holder(), parameter()
        if x is None or id(x) in current or type(x) not in (nn.Parameter, _Retired):
            continue
        # Another model may use the old layer, as a teacher does. It keeps the same values.
        twin = twins.setdefault(id(x), nn.Parameter(x.data, x.requires_grad))
        if module is not None and tensor_tables(module)[0].get(name) is x:
            setattr(module, name, twin)
        x.__class__ = _Retired
