"""Routers with no weights of their own."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._callables import only_reads, require_callable
from ..errors import FlowError, shape_or_kind
from ..interop.pytorch import shallow_copy
from ..routing import keywords
from ..routing.choice import Routing
from ..routing.router_traits import PASS_A_ROUTER, BranchChange, RouterTraits
from .options import HasOptions


class FixedRouter(HasOptions, RouterTraits):
    """Sends every batch to one branch, given by its number or its name.

    >>> import torch
    >>> from torch import nn
    >>> from flowroute import Switch
    >>> Switch(FixedRouter("flip"), {"keep": nn.Identity(), "flip": torch.neg})(torch.ones(2))
    tensor([-1., -1.])
    """

    k = 1

    def __init__(self, index: int | str) -> None:
        super().__init__()
        try:
            self.index = index if isinstance(index, str) else operator.index(index)
        except TypeError:
            raise FlowError(
                f"FixedRouter's index is {index!r}. Pass a branch's number, as an int, or its name."
            ) from None

    @only_reads
    def forward(self, stream: Any) -> int | str:
        return self.index

    def for_branches(self, change: BranchChange) -> "FixedRouter":
        if any(self.index in (number, change.keys[number]) for number in change.removed):
            raise FlowError(f"Its FixedRouter chooses that branch. {PASS_A_ROUTER}")
        if isinstance(self.index, str) or all(self.index < number for number in change.removed):
            return self
        moved = shallow_copy(self)
        moved.index = self.index - sum(number < self.index for number in change.removed)
        return moved

    def extra_repr(self) -> str:
        return repr(self.index)


class InputRouter(HasOptions, RouterTraits):
    """Lets the caller choose: the value of one keyword argument is the routing.

    >>> import torch
    >>> from torch import nn
    >>> from flowroute import Switch
    >>> switch = Switch(InputRouter("task"), {"keep": nn.Identity(), "flip": torch.neg})
    >>> switch(torch.ones(3), task=torch.tensor([0, 1, 0]))
    tensor([ 1., -1.,  1.])
    >>> switch(torch.ones(3), task="flip")
    tensor([-1., -1., -1.])
    """

    passes_choice_on = True

    def __init__(self, keyword: str) -> None:
        super().__init__()
        if not isinstance(keyword, str) or keyword in ("", "self", "stream", "routing"):
            raise FlowError(
                f"InputRouter's keyword is {keyword!r}. Pass a name, and none that a switch's own "
                "arguments have: 'self', 'stream' and 'routing'."
            )
        self.keyword = keyword

    @only_reads
    def forward(self, stream: Any, **kwargs: Any) -> Any:
        if self.keyword not in kwargs:
            raise FlowError(
                f"InputRouter needs the keyword {self.keyword!r}. Pass it to the switch: in a "
                f"flow, with .using({self.keyword!r}); in another switch, by its `per_row`."
            )
        return kwargs[self.keyword]

    def _accepts(self, keyword: str) -> bool:
        return keyword == self.keyword

    def for_branches(self, change: BranchChange) -> "InputRouter":
        change.keep_numbers()
        return self

    def extra_repr(self) -> str:
        return repr(self.keyword)


class ArgmaxRouter(HasOptions):
    """Sends each row to the branch with the highest score, and to the first of them in a tie.

    `scorer` maps the stream, and the keywords that it accepts, to `[*rows, n_branches]`. An argmax
    has no gradient: train the scorer with a loss of your own, or use `TopKRouter`.

    >>> import torch
    >>> ArgmaxRouter(torch.nn.Identity())(torch.tensor([[0.1, 0.9], [2.0, -1.0]])).index
    tensor([1, 0])
    """

    k = 1

    def __init__(self, scorer: Callable[..., Tensor]) -> None:
        super().__init__()
        require_callable(scorer, "The scorer")
        self.scorer = scorer

    def forward(self, stream: Any, **kwargs: Any) -> Routing:
        scores = keywords.call(self.scorer, stream, kwargs)
        if not isinstance(scores, Tensor) or scores.ndim == 0 or scores.shape[-1] == 0:
            found = shape_or_kind(scores)
            raise FlowError(f"The scorer returned {found}. Return scores of [*rows, n_branches].")
        best, index = scores.max(-1)
        # NaN wins an argmax. No branch has the index -1, so the switch will look, and say why.
        return Routing(index.masked_fill(best != best, -1), scores=scores)

    def _accepts(self, keyword: str) -> bool:
        return keywords.takes(self.scorer, keyword)
