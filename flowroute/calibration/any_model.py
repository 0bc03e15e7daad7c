"""`early_exit` for any module: cut its graph into stages, and give each stage a head."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._modules import evaluating
from ..errors import FlowError, kind_of, shape_or_kind, suggest
from ..flow.flow import Flow, wiring_of
from ..flow.interpreter import Observer, bind
from ..flow.members import Staging, module_at, prefixes_of
from ..flow.stages import Kinds, Values, is_arithmetic_on_inputs, moved, stages_of, values_of
from ..flow.tracing.convert import from_module
from ..flow.view import port_of
from ..graph.wiring import Port
from ..interop.pytorch import children_of
from ..routers.halting import ThresholdHalting
from ..routing import columns, lists, streams
from ..routing.cascade import Cascade
from ..trials.running import Example
from .batches import Batches, located, run
from .exits import Options, WithExits, fit_exits, gives
from .heads import ExitHead

_MOST_ROWS_TRIED = 32  # of the first batch. A trial keeps the value of every port.


def early_exit(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    after: Iterable[str],
    agreement: float = 0.99,
    confidence: float = 0.95,
    progress: bool = True,
    seed: int = 0,
) -> "EarlyExitModel":
    """Return a classifier whose easy rows leave early, and that mostly predicts as `model` does.

    It cuts the model with `from_module`, and puts a head after each submodule in `after`. The heads
    are fitted to the model's own outputs for a random half of the rows. The other half is held out
    to set each exit's threshold. Too few rows to show the agreement are an error.

    The result shares the model's weights, which don't change. Both are left in evaluation mode.

    Args:
        model: It picks one class for each row. It returns logits, probabilities or their logarithms
            as [rows, classes], or one number for two classes.
        batches: Each is an input, a tuple of inputs or a dict of keywords, with the rows first.
            They are read once. They need no labels, and those of a `DataLoader` are not used.
        after: The paths of the submodules that get an exit.
        agreement: The share of new rows that must get the model's own prediction.
        confidence: How sure that must be. The rest is the chance that the rows were misleading.
        progress: Whether to show the progress, and then the report, on standard error.
        seed: For the choice of the rows that are held out.

    >>> model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 3))
    >>> fast = early_exit(model, torch.randn(2000, 4).split(100), after=["1"], progress=False)
    >>> fast(torch.randn(5, 4)).shape, fast.report.cost_share < 0.2
    (torch.Size([5, 3]), True)
    """
    if not isinstance(model, nn.Module):
        raise FlowError(f"The model is {kind_of(model)}. Pass an nn.Module.")
    options, paths = (
        Options(agreement, confidence, seed, progress).checked(),
        _checked(after, model),
    )
    with evaluating(model), torch.inference_mode(False), torch.no_grad():
        read = Batches(model, batches)
        with located(0, read.first.given):
            n_rows = len(_only_tensor(run(model, streams.cloned(read.first.call))))
        fast = _cut(model, functools.partial(_with_rows, read.first.call, n_rows), paths)
        fit_exits(fast, read, options)
    return fast.eval()


class EarlyExitModel(WithExits):
    """What `flowroute.early_exit` returns. Call it as you would call the model."""

    _flow: Flow

    def __init__(
        self, model: nn.Module, flow: Flow, cascade: Cascade, with_rows: list[str], like: Any
    ) -> None:
        super().__init__()
        self.cascade, self._with_rows, self._like = cascade, with_rows, like
        vars(self).update(model=model, _flow=flow)  # as children, they would add keys

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return the model's kind of output. Each row has that of the exit at which it left."""
        stream, shared = self._inputs(args, kwargs)
        out = self.cascade(stream, shared=shared)
        return streams.map_tensors(lambda _: out, self._like)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.model._apply(fn, recurse)  # a traced module has a table of buffers in each of the two
        return super()._apply(fn, recurse)  # type: ignore[no-any-return]

    def _inputs(self, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        shared = bind(self._flow, args, kwargs, Observer())
        return tuple([shared.pop(name) for name in self._with_rows]), shared


def _checked(after: Any, model: nn.Module) -> list[str]:
    paths = list(after) if isinstance(after, Iterable) and not isinstance(after, str) else []
    known = [path for path, _ in model.named_modules(remove_duplicate=False) if path]
    if not paths:
        raise FlowError(f"`after` is {after!r}. Pass a list of paths. {suggest('', known)}")
    for path in (path for path in paths if path not in known):
        raise FlowError(f"The model has no submodule {path!r}. {suggest(path, known)}")
    return paths


def _only_tensor(output: Any) -> Tensor:
    tensors = streams.tensors_in(output)
    if len(tensors) != 1 or tensors[0].ndim not in (1, 2) or not tensors[0].is_floating_point():
        found = ", ".join(f"{x.dtype} of {shape_or_kind(x)}" for x in tensors) or kind_of(output)
        raise FlowError(
            f"The model returned {found}, but an early exit gives only floats [rows, classes]. "
            "Wrap the model in a module that returns its logits alone."
        )
    return tensors[0]


def last_head(row_shape: tuple[int, ...], output: Any) -> Tensor:
    """A model that ends with `squeeze()` drops the dimension of a lone row. Pickles name this."""
    return streams.tensors_in(output)[0].reshape(-1, *row_shape)


def _with_rows(call: Example, n_rows: int, wanted: int | None) -> Example:
    """A copy of the call with another number of rows. None stands for a few dozen."""
    rows = [n % n_rows for n in range(wanted or min(max(n_rows, 4), _MOST_ROWS_TRIED))]
    args, kwargs = streams.map_tensors(
        lambda x: x[rows] if x.shape[:1] == (n_rows,) else x.clone(),
        lists.for_steps(*call),
        lambda x: columns.taken(x, rows) if len(x) == n_rows else x,
    )
    return args, kwargs


def _cut(
    model: nn.Module, call: Callable[[int | None], Example], paths: list[str]
) -> EarlyExitModel:
    flow = _traced(model, call(3), paths)
    try:
        runs = [values_of(flow, call(n)) for n in (2, 3)]
    except FlowError as error:
        raise FlowError(
            "The model's traced code holds for only one number of rows, and that changes as rows "
            "leave. In its `forward`, write `x.shape[0]` in place of `len(x)`, and don't loop over "
            "the rows. Or move that part into a submodule that has no exit inside."
        ) from error
    with contextlib.suppress(Exception):  # a model that fails on one row is reported below
        runs.append(values_of(flow, call(1)))
    kinds, values, wiring = Kinds(*runs), values_of(flow, call(None)), wiring_of(flow)

    (result,) = [port for port in wiring.results if streams.tensors_in(values[port])]
    ends = _ends(flow, paths, kinds, result)
    hidden = [streams.tensors_in(moved(values[port], kinds.rows[port]))[0] for port in ends]
    channels = [_has_channels_first(flow, *pair) for pair in zip(ends, hidden, strict=True)]
    tokens = [
        x.shape[1] for x, are in zip(hidden, channels, strict=True) if x.ndim == 3 and not are
    ]
    mask, real = _padding_mask(flow, kinds, values, tokens)
    stages, with_rows = stages_of(flow, kinds, [*ends, result], mask)
    own = run(model, call(None))
    last = functools.partial(last_head, tuple(_only_tensor(own).shape[1:]))
    heads = [*(ExitHead(are_first, real) for are_first in channels), last]
    cascade = Cascade(stages, heads, ThresholdHalting([math.inf] * len(ends)), whole=["shared"])

    like = streams.map_tensors(lambda _: torch.empty(0, device="cpu"), own)
    fast = EarlyExitModel(model, flow, cascade, with_rows, like).eval()
    fault = FlowError(
        f"Cut after {', '.join(map(repr, paths))}, the model gives other outputs once some rows "
        "have left. Its rows must not depend on each other, and it must work on a single row. If "
        "both hold, choose other places for the exits."
    )
    try:
        stream, shared = fast._inputs(*call(None))
        is_same = gives(_only_tensor(own), cascade, stream, shared=shared)
    except Exception as error:
        raise fault from error
    if not is_same:
        raise fault
    return fast


def _traced(model: nn.Module, call: Example, paths: list[str]) -> Flow:
    """Only the modules around those of `paths` are traced. All others run their own code."""
    around = {"", *(prefix for path in paths for prefix in prefixes_of(path)[:-1])}
    staging = Staging(model)
    for path in sorted(around - {""}):
        if type(encoder := model.get_submodule(path)) is nn.TransformerEncoder:
            staging.put(path, _spelled_out(encoder))
    whole = [
        path
        for path, module in model.named_modules(remove_duplicate=False)
        if path not in around and not isinstance(module, (nn.ModuleList, nn.ModuleDict))
    ]
    root = model if isinstance(model, Flow) else staging.root
    return from_module(root, keep=whole, example=call[0] or call[1])


def _spelled_out(encoder: nn.TransformerEncoder) -> nn.Module:
    """Torch's own class is never traced, and neither is a class that flowroute has by name."""

    class Encoder(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers, self.norm, self.training = encoder.layers, encoder.norm, False

        def forward(
            self,
            src: Any,
            mask: Any = None,
            src_key_padding_mask: Any = None,
            is_causal: Any = None,
        ) -> Any:
            for layer in self.layers:
                src = layer(src, mask, src_key_padding_mask, bool(is_causal))
            if encoder.use_nested_tensor and mask is None and src_key_padding_mask is not None:
                # Torch's returns zeros for the padding, if all of it is at the end.
                pads = src_key_padding_mask.bool()
                src = src.masked_fill((pads & (pads[:, 1:] >= pads[:, :-1]).all())[..., None], 0)
            return src if self.norm is None else self.norm(src)

    return Encoder()


def _ends(flow: Flow, paths: list[str], kinds: Kinds, result: Port) -> list[Port]:
    """The port after each path, in the order in which they are reached."""
    step, ends = {node.name: at for at, node in enumerate(wiring_of(flow).order)}, set()
    for path in paths:
        try:
            port = port_of(flow.graph, path)
        except FlowError:
            outer = next((x for x in prefixes_of(path) if x in step), None)
            fault = (
                f"it is inside {outer!r}, which can't be traced" if outer else "it is not called"
            )
            raise FlowError(f"{path!r} can't get an exit: {fault}. Name another module.") from None
        if port not in kinds.rows or result not in kinds.rows:
            raise FlowError(
                f"The output of {path!r} has no dimension that counts the rows of the batch. Name "
                "another module, and pass inputs that have their rows first."
            )
        if not 0 <= step.get(port.owner, -1) < step[result.owner]:
            raise FlowError(f"An exit after {path!r} would skip all or nothing. Leave it out.")
        ends.add(port)
    return sorted(ends, key=lambda port: step[port.owner])


def _has_channels_first(flow: Flow, port: Port, hidden: Tensor) -> bool:
    """Whether `hidden` is [rows, channels, ...], by the last weight that it has passed."""
    wiring = wiring_of(flow)
    before = wiring.needed_for([port])
    modules = [module_at(children_of(flow), x.path) for x in wiring.order if x.name in before]
    weights = [x for module in modules for x in module.parameters() if x.ndim > 1]
    if not weights or hidden.ndim < 3:
        return hidden.ndim > 3
    fits_first, fits_last = (hidden.shape[dim] == len(weights[-1]) for dim in (1, -1))
    is_kernel = weights[-1].ndim > 2
    return (is_kernel and (fits_first or not fits_last)) or (
        hidden.ndim > 3 and fits_first and not fits_last
    )


def _padding_mask(
    flow: Flow, kinds: Kinds, values: Values, lengths: list[int]
) -> tuple[Port | None, float | None]:
    """A port with a flag for each token, and the flag of the real tokens.

    Without it, a row's early answer would depend on the padding that its batch happens to need.
    """
    found = []
    for port, axes in kinds.rows.items():
        x = moved(values[port], axes)
        is_by_token = isinstance(x, Tensor) and x.ndim > 1 and x[0].numel() == x.shape[-1]
        if is_by_token and x.shape[-1] in lengths and is_arithmetic_on_inputs(flow, port):
            is_named = "mask" in port.owner or "pad" in port.owner
            if x.dtype == torch.bool or (is_named and ((x == 0) | (x == 1)).all()):
                found.append((not is_named, port, x.flatten(1).float()))
    if not found:
        return None, None
    _, port, flags = min(found, key=lambda candidate: candidate[0])
    even = flags[(flags == flags[:, :1]).all(1)]  # a row with no padding
    return port, float((even if len(even) else flags)[:, 0].median())
