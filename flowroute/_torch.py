"""What the library asks of torch's state and wrappers, and every private name that it takes."""

import contextlib
import contextvars
import functools
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, Self, TypeVar

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree

from .errors import FlowError

__all__ = ["pytree"]

# (defining module, class, attribute that holds the wrapped module)
_WRAPPERS = (
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
)
WRAPPED_AS = tuple(attribute for _, _, attribute in _WRAPPERS)

_METHODS_WITH_NEEDS = (
    *("backward", "register_hook", "register_post_accumulate_grad_hook", "retain_grad"),
    *("to", "type", "cuda", "xpu", "pin_memory", "record_stream"),
)

_LONGEST_ASSERTION = 254  # CUDA refuses a longer message, even if the condition holds
M = TypeVar("M", bound=nn.Module)

_FAKE_MODE_OPEN = contextvars.ContextVar("fake_mode_open", default=False)  # in this thread
_FAKE_MODE_LOGGERS = (
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.recording",
    "torch.fx.experimental.symbolic_shapes",
)

# Where a module keeps its members
TABLES = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
HOOKS = frozenset(name for name in vars(nn.Module()) if "hooks" in name)

check: Callable[[Any], None] = torch._check  # an assertion that stays in a compiled graph
assert_in_graph = torch._assert  # (a condition, message), which a proxy may be
is_any_autocast_on: Callable[[], bool] = torch._C._is_any_autocast_enabled
is_jit_tracing: Callable[[], bool] = torch._C._is_tracing
is_func_transformed: Callable[[], bool] = torch._C._are_functorch_transforms_active
set_grad_enabled = torch._C._set_grad_enabled  # what `no_grad` and its kin call
real_tensors = _python_dispatch._disable_current_modes
without_function_modes = torch._C.DisableTorchFunction
# torch.compiler.disable, without its slow import
never_compiled = torch._compile._disable_dynamo


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class that is slow to import, and has no instances until it is."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def unwrap(target: Any) -> Any:
    """The module inside the wrappers of `torch.compile`, DDP and activation checkpointing."""
    children = getattr(target, "_modules", None)
    if not children or not isinstance(target, nn.Module):
        return target
    for module, name, attribute in _WRAPPERS:
        if attribute in children and is_instance(target, module, name):
            return unwrap(getattr(target, attribute))
    return target


def is_fsdp_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on this very module."""
    return is_instance(module, "torch.distributed.fsdp", "FSDPModule")


def is_fsdp_managed(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on this module or on one that holds it."""
    return getattr(module, "_is_fsdp_managed_module", False)


def is_dtensor(tensor: torch.Tensor) -> bool:
    return is_instance(tensor, "torch.distributed.tensor", "DTensor")


def is_device_mesh(value: object) -> bool:
    return is_instance(value, "torch.distributed.device_mesh", "DeviceMesh")


def fsdp_shards(unit: Any) -> Iterator[tuple[nn.Module, str, torch.Tensor]]:
    """Each place of a unit's parameters, with the sharded form, which a forward pass swaps out."""
    state = unit._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)  # torch 2.11 has one at most
    for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
        for held in group.fsdp_params:
            info = held._module_info
            yield info.module, info.param_name, held.sharded_param
            for module, name in zip(info.shared_modules, info.shared_param_names, strict=True):
                yield module, name, held.sharded_param


def class_of(module: nn.Module) -> type:
    """The class that the user wrote, not the one that a wrapper or FSDP put in its place."""
    module = unwrap(module)
    cls: type = type_before_parametrizations(module)
    return cls.__bases__[-1] if is_fsdp_unit(module) else cls


def children_of(module: nn.Module) -> dict[str, Any]:
    """The live mapping of a module's children. Unlike `named_children`, it keeps repeats."""
    return getattr(module, "_modules", {})  # missing while a cyclic pickle is half loaded


def modules_in(root: nn.Module) -> list[nn.Module]:
    """As `modules()`, in another order and several times faster, for a walk on every call."""
    found, seen = [root], {id(root)}
    for module in found:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def parameters_in(modules: list[nn.Module]) -> list[nn.Parameter]:
    """Their own. One that they share is there more than once."""
    return [x for module in modules for x in module._parameters.values() if x is not None]


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The live mappings of a module's own parameters and buffers."""
    return module._parameters, module._buffers


def first_dtype(module: nn.Module) -> torch.dtype | None:
    """The type of `next(module.parameters())`, in fewer calls."""
    for parameter in module._parameters.values():
        if parameter is not None:
            return parameter.dtype
    for child in module._modules.values():
        if child is not None and (dtype := first_dtype(child)) is not None:
            return dtype
    return None


def shallow_copy(module: M) -> M:
    """A module with the same members in tables of its own. `copy.copy` would share the tables."""
    copy = object.__new__(type(module))
    state = vars(module)
    vars(copy).update(state, _compiled_call_impl=None, **{t: state[t].copy() for t in TABLES})
    return copy


def is_persistent(module: nn.Module, name: str) -> bool:
    """Whether a tensor attribute is in the `state_dict`."""
    is_buffer = name in module._buffers and name not in module._non_persistent_buffers_set
    return is_buffer or name in module._parameters


def version_of(tensor: torch.Tensor) -> int | None:
    """A number that grows with each change in place. Inference tensors have none."""
    return None if tensor.is_inference() else tensor._version


def has_forward_hooks(module: nn.Module) -> tuple[bool, bool]:
    """Whether any run before a call, and after it."""
    return bool(module._forward_pre_hooks), bool(module._forward_hooks)


def has_call_hooks(module: nn.Module) -> bool:
    """Whether any run in a forward or a backward pass."""
    backward = module._backward_pre_hooks or module._backward_hooks
    return any(has_forward_hooks(module)) or bool(backward)


def is_lazy(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, (nn.UninitializedParameter, nn.UninitializedBuffer))


def handles_operators(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass with its own `__torch_dispatch__`."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def as_parameter_like(parameter: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """A parameter of the same class that holds `data`. A subclass's constructor is not called."""
    return torch.Tensor._make_subclass(type(parameter), data, parameter.requires_grad)


def has_hooks(module: nn.Module) -> bool:
    return any(vars(module).get(name) for name in HOOKS)


def replace_call(module: nn.Module, function: Callable[..., Any]) -> None:
    """From now on a call of the module is this function alone, without even global hooks."""
    vars(module)["_compiled_call_impl"] = function


def apply_to_tensors(module: nn.Module, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """As `.to` does."""
    module._apply(function)


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def autocast_depth() -> int:
    """How many `with autocast` are open, those that turn it off included."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def global_settings() -> tuple[Any, ...]:
    """Those that choose an operator's kernel or its precision."""
    c = torch._C
    return (
        (c._get_flash_sdp_enabled(), c._get_mem_efficient_sdp_enabled()),
        (c._get_math_sdp_enabled(), c._get_cudnn_sdp_enabled(), c._get_sdp_priority_order()),
        (c._get_cudnn_enabled(), c._get_mkldnn_enabled(), c._get_deterministic_algorithms()),
        (c._get_fp32_precision_getter("cuda", "matmul"), torch.get_default_dtype()),
    )


class Intercepting(torch.overrides.TorchFunctionMode):
    """In this block and thread, each call of torch goes to `handle(function, args, kwargs)`."""

    def __init__(self, handle: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})


class TorchDispatchMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode that only its own thread notices.

    Torch's class also sets flags for the whole process, and later puts back the values that it
    found. If two threads overlap, the flags stay set, and `torch.compile` goes by them.
    """

    supports_higher_order_operators = True  # such as `torch.cond`, which a mode sees as a whole

    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[contextlib.ExitStack] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as block:
            if not self.is_infra_mode():
                block.enter_context(_without_compiling())
            _python_dispatch._push_mode(self)
            block.callback(_python_dispatch._pop_mode, vars(self).get("_mode_key"))
            self._blocks.append(block.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        self._blocks.pop().close()


@contextlib.contextmanager
def _without_compiling() -> Iterator[None]:
    """In this block and thread, a compiled function is the plain function.

    Dynamo gives up for good on code that it meets under a dispatch mode, which breaks later calls
    of `flex_attention`. Its one switch for a single thread is to seem to be inside a fake kernel.
    """
    in_kernel: Any = SimpleNamespace(in_kernel_invocation=True, shape_env=None)
    with torch._guards.tracing(torch._guards.TracingContext(in_kernel)):
        yield


class FakeMode(torch._subclasses.FakeTensorMode, TorchDispatchMode):  # type: ignore[misc]
    """Makes fake tensors. To use one of them outside of `opened` is an error."""

    # To fake a GPU that is not there, torch would replace the CUDA device guard of the whole
    # process. In torch 2.11 the new guard dies with its thread, and the next use is a segfault.
    avoid_device_init = False

    def __init__(self, *, has_unknown_sizes: bool = False) -> None:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv  # slow to import

        super().__init__(
            allow_non_fake_inputs=True,
            allow_fallback_kernels=False,  # or an operator with no fake kernel would run, on zeros
            shape_env=ShapeEnv() if has_unknown_sizes else None,
        )
        self._is_open = False

    def unknown_size(self) -> Any:
        """A positive size with no value. Torch takes it to pass each check that it could pass."""
        assert self.shape_env is not None
        size = self.shape_env.create_unbacked_symint()
        check(size >= 1)
        return size

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Enter this mode in place of the caller's, without the traceback logged for each error."""

        def is_not_ours(_: logging.LogRecord) -> bool:
            return not _FAKE_MODE_OPEN.get()

        loggers = list(map(logging.getLogger, _FAKE_MODE_LOGGERS))
        token = _FAKE_MODE_OPEN.set(True)
        try:
            for logger in loggers:
                logger.addFilter(is_not_ours)
            self._is_open = True
            with real_tensors(), self:
                yield
        finally:
            self._is_open = False
            for logger in loggers:
                logger.removeFilter(is_not_ours)
            _FAKE_MODE_OPEN.reset(token)

    def dispatch(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_open:
            raise FlowError(
                "This is a fake tensor, which some code kept when the shapes of a flow were "
                "checked, perhaps in a closure or a global cache. Clear that cache, and pass "
                "check=False to build and edit."
            )
        return super().dispatch(*args, **kwargs)

    def like(self, tensor: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """A fake with the shape, strides and kind of a tensor. `from_tensor` is slower."""
        with torch._C._DisableTorchDispatch(), without_function_modes():
            meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="meta")
            fake = torch._subclasses.FakeTensor(
                self, meta.requires_grad_(tensor.requires_grad), device
            )
        if isinstance(tensor, nn.Parameter):
            vars(fake)["_is_param"] = True
        return fake


def asks_device_of_fake(operator: Any, args: Any) -> torch.device | None:
    """The answer, if this is torch asking a fake tensor for its device. It asks very often."""
    is_asking = operator is torch.ops.prim.device.default and is_fake(args[0])
    return args[0].fake_device if is_asking else None


def is_fake(tensor: object) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def is_free_to_read(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and not torch.compiler.is_compiling() and not is_fake(tensor)


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """For one bool, with no read from the device. But in torch 2.11, MPS has no such assertion."""
    if not condition.is_mps or torch.compiler.is_compiling() or is_fake(condition):
        torch._assert_async(condition, message[:_LONGEST_ASSERTION])
    elif not condition:
        raise FlowError(message)


def require_on_device(condition: torch.Tensor, message: str) -> None:
    """A FlowError where a read costs nothing, and a failed assertion on the device elsewhere."""
    if not is_free_to_read(condition):
        assert_on_device(condition, message)
    elif not condition:
        raise FlowError(message)


def is_fake_limitation(error: Exception) -> bool:
    """Whether an error says that fake tensors can't do something, which real ones may."""
    ours = type(error).__module__.startswith(("torch._subclasses", "torch.fx"))
    return ours or isinstance(error, NotImplementedError)


def is_fx_wrapped(scope: dict[str, Any], name: str) -> bool:
    """Whether `torch.fx.wrap` was called for this global."""
    return (id(scope), name) in torch.fx._symbolic_trace._wrapped_fns_to_patch


def saved_tensors_hooks() -> Any:
    """The innermost pair, such as that of a checkpoint, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


@functools.cache
def keyword_only_defaults(operation: str) -> dict[str, Any]:
    """Of the ATen operator of this name, in any of its overloads."""
    packet: Any = getattr(torch.ops.aten, operation, None)
    names = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else []
    arguments = (x for name in names for x in getattr(packet, name)._schema.arguments)
    return {x.name: x.default_value for x in arguments if x.kwarg_only}


def arguments_of_operator(operator: Any) -> dict[str, str]:
    """The type of each, by name."""
    return {argument.name: str(argument.type) for argument in operator._schema.arguments}


def only_computes(function: Any) -> bool:
    """Whether it is a function of torch's that needs no more than its arguments to succeed.

    Others need a graph, a device or a process group. A custom operator may need anything.
    """
    home = getattr(function, "__module__", None) or "torch._C"  # a tensor's C++ methods have none
    is_core = home in ("torch", "torch.functional", "torch._tensor")
    is_core |= home.startswith(("torch._C", "torch.nn."))
    return is_core and getattr(function, "__name__", None) not in _METHODS_WITH_NEEDS


def tensors_written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The dense tensors among its arguments that an operator may overwrite."""
    found = [args[at] if at < len(args) else kwargs.get(name) for at, name in _written(operator)]
    leaves = pytree.tree_leaves(found) if found else []
    return [x for x in leaves if isinstance(x, torch.Tensor) and x.layout == torch.strided]


@functools.cache
def _written(operator: Any) -> list[tuple[int, str]]:
    arguments = enumerate(operator._schema.arguments if hasattr(operator, "_schema") else ())
    return [(at, x.name) for at, x in arguments if x.alias_info and x.alias_info.is_write]


@functools.cache
def flop_formulas() -> dict[Any, Callable[..., int]]:
    """By operator: those of torch's `FlopCounterMode`, and some that it lacks."""
    from torch.utils.flop_counter import flop_registry as known

    aten = torch.ops.aten
    flash_attention = known[aten._scaled_dot_product_flash_attention]
    return known | {
        aten._scaled_dot_product_flash_attention_for_cpu: flash_attention,
        aten.addmm_: known[aten.addmm],
        aten.baddbmm_: known[aten.baddbmm],
        aten.mv: lambda a, *_, **__: 2 * a.numel(),
        aten.dot: lambda a, *_, **__: 2 * a.numel(),
        aten._trilinear: lambda x, weight, *_, **__: 2 * x.shape[0] * weight.numel(),
        aten.mkldnn_rnn_layer: lambda x, from_input, from_state, *_, **__: (
            2 * x.shape[:-1].numel() * (from_input.numel() + from_state.numel())
        ),
    }


def is_transformed() -> bool:
    """Whether `torch.compile` or `torch.func` is tracing. Both do best with plain operators."""
    return torch.compiler.is_compiling() or is_func_transformed()


def is_vmapped(tensor: torch.Tensor) -> bool:
    """Whether `torch.vmap` maps over it, perhaps around other transforms."""
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor):
        if functorch.is_batchedtensor(tensor):
            return True
        tensor = functorch.get_unwrapped(tensor)
    return False


def is_capturing(tensor: torch.Tensor) -> bool:
    """Whether a CUDA graph is being captured, in which nothing may be read from the device."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def in_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_batched(grad: torch.Tensor) -> bool:
    """Whether a gradient comes from `autograd.grad(is_grads_batched=True)`."""
    return torch._C._functorch.is_legacy_batchedtensor(grad)


def is_exporting() -> bool:
    """Whether `torch.export` is tracing. In torch 2.11, the public test says so under compile."""
    return torch.compiler._is_exporting_flag


def is_exporting_to_onnx() -> bool:
    return is_exporting() and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def needs_plain_operators() -> bool:
    """Whether `torch.func` or forward-mode gradients are on, which custom operators would fail."""
    return is_func_transformed() or in_forward_ad()


def needs_plain_backward(grad: torch.Tensor) -> bool:
    """Whether this backward pass is itself differentiated, batched or counted."""
    if torch.compiler.is_compiling():
        return False
    return torch.is_grad_enabled() or needs_plain_operators() or is_batched(grad) or counts_flops()


def counts_flops() -> bool:
    """Whether a `FlopCounterMode` is open. It takes an operator that it doesn't know for free."""
    if torch.compiler.is_compiling() or not torch._C._len_torch_dispatch_stack():
        return False
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return any(is_instance(mode, "torch.utils.flop_counter", "_FlopCounterMode") for mode in modes)


def is_surely(condition: bool) -> bool:
    """False for a condition on a size that only the data will tell, where `bool` would fail."""
    if not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    return guard_or_false(condition)


def define_operator(
    name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]
) -> None:
    """As `torch.library.custom_op`, without the wrappers that a small batch would feel."""
    name = f"flowroute::{name}"
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    torch.library.define(name, schema, tags=tags)
    torch.library.impl(name, "default", never_compiled(real))
    torch.library.register_fake(name, fake)


def bag_dots(
    rows: torch.Tensor,
    table: torch.Tensor,
    index: torch.Tensor,
    starts: torch.Tensor,
    bags: torch.Tensor,
) -> torch.Tensor:
    """`rows[bags[i]] . table[index[i]]` for each i, with no copy of either.

    `bags` rises, and `starts` says where each of its values begins, as for an `embedding_bag`.
    """
    dots = torch.ops.aten._embedding_bag_per_sample_weights_backward.default
    return dots(rows, table, index, starts, bags, 0)  # type: ignore[no-any-return]


def cpu_has_matmul_for(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions for it. torch emulates the others, slowly."""
    if dtype.itemsize > 2:
        return True
    name = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return torch.backends.mkldnn.is_available() and bool(getattr(torch.ops.mkldnn, name)())


def in_backward() -> bool:
    """Whether a backward pass is running, as it is when a checkpoint recomputes."""
    return backward_number() != -1


def backward_number() -> int:
    """Which backward pass is running, or -1."""
    return torch._C._current_graph_task_id()


def after_gradient(parameter: nn.Parameter, hook: Callable[[torch.Tensor], None]) -> None:
    """Call `hook` whenever a backward pass has added to `.grad`. An equal hook is added once."""
    if parameter.is_inference() or hook in (parameter._post_accumulate_grad_hooks or {}).values():
        return
    is_trained = parameter.requires_grad  # a frozen one takes no hook, but keeps it for a thaw
    parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(is_trained)


def after_backward(callback: Callable[[], None]) -> None:
    """Call it when this backward pass has ended, and DDP or FSDP have reduced its gradients."""
    queue = torch.autograd.Variable._execution_engine.queue_callback

    def at_the_end() -> None:
        outer = torch._C._current_autograd_node()  # a reentrant checkpoint, whose pass this was
        later = [node for node, _ in outer.next_functions if node is not None] if outer else []
        if not later:
            return callback()

        def in_outer_pass(_: Any) -> None:
            hook.remove()
            after_backward(callback)

        hook = later[0].register_prehook(in_outer_pass)

    queue(lambda: queue(at_the_end))  # theirs may not be in the queue yet


def is_checkpoint_operator(function: Any) -> bool:
    """Whether it is what `torch.compile` makes of a call of `checkpoint`."""
    return function is torch.ops.higher_order.tag_activation_checkpoint


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread makes."""
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


def current_node_number() -> int:
    """Of the node that a backward pass is at, such as the one that a checkpoint recomputes for."""
    return torch._C._current_autograd_node()._sequence_nr()


def nodes_since(number: int, outputs: list[torch.Tensor]) -> set[Any]:
    """The nodes behind `outputs` that were made since `next_node_number` gave this number."""
    made, found, stack = range(number, next_node_number()), set(), [x.grad_fn for x in outputs]
    while stack:
        node = stack.pop()
        if node is not None and node not in found and node._sequence_nr() in made:
            found.add(node)
            stack += [earlier for earlier, _ in node.next_functions]
    return found


def set_ignored_by_ddp(module: nn.Module, names: Iterable[str]) -> None:
    """The constructor of a DDP around this module reads them."""
    vars(module)["_ddp_params_and_buffers_to_ignore"] = names


def running_ddp() -> Any:
    """The `DistributedDataParallel` whose forward pass this is, or None."""
    return nn.parallel.DistributedDataParallel._active_ddp_module


def in_function_forward() -> bool:
    """Whether an `autograd.Function` is running its forward, as a reentrant checkpoint does.

    It turns off forward-mode gradients too, which `no_grad` leaves on.
    """
    return not torch.is_grad_enabled() and forward_ad_is_off()


def forward_ad_is_off() -> bool:
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def autocast_dtype(device: str) -> torch.dtype | None:
    """The type that autocast casts to on this type of device, or None where it is off."""
    # Torch 2.11 can't trace is_autocast_available, and for the CPU it need not be asked.
    if device == "cpu" or torch.compiler.is_compiling():
        available = device != "meta"
    else:
        available = torch.amp.is_autocast_available(device)
    enabled = available and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if enabled else None


def without_autocast(device: str) -> contextlib.AbstractContextManager[object]:
    if autocast_dtype(device) is None:
        return contextlib.nullcontext()
    return torch.autocast(device, enabled=False)
