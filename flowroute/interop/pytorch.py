"""What the package asks of torch's state, modules and wrappers.

This file is loaded with the package. So at import it looks up no private name that only compiling
or tracing needs, unless it can do without that name.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.utils import _pytree as pytree

from ..errors import FlowError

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

_LONGEST_ASSERTION = 254  # CUDA refuses a longer message, even if the condition holds
M = TypeVar("M", bound=nn.Module)
F = TypeVar("F", bound=Callable[..., Any])


class _Decorator(Protocol):
    def __call__(self, function: F, /) -> F: ...


# Where a module keeps its members
TABLES = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
HOOKS = frozenset(name for name in vars(nn.Module()) if "hooks" in name)

is_any_autocast_on: Callable[[], bool] = torch._C._is_any_autocast_enabled
is_func_transformed: Callable[[], bool] = getattr(
    torch._C, "_are_functorch_transforms_active", lambda: False
)
is_jit_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", lambda: False)
# torch.compiler.disable, without its slow import
never_compiled: _Decorator = getattr(
    getattr(torch, "_compile", None), "_disable_dynamo", lambda function: function
)

without_torch_function = torch._C.DisableTorchFunctionSubclass

_IS_AVAILABLE = dist.is_available()


def check(condition: Any) -> None:
    """An assertion that stays in a compiled graph."""
    torch._check(condition)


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


def drop_hooks(module: nn.Module) -> None:
    """For a copy: it gets empty tables, and the original keeps its own."""
    state = vars(module)
    state.update({name: type(state[name])() for name in HOOKS & state.keys()})


def tensors_by_key(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters and buffers, with those of its children. A shared one is under each key."""
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])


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
    """Dynamo can't trace torch's own."""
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


def usual_call(module: nn.Module) -> Callable[..., Any]:
    """Its `forward` with its hooks, which is what `replace_call` replaces."""
    return module._call_impl


def apply_to_tensors(module: nn.Module, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """As `.to` does."""
    module._apply(function)


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def autocast_depth() -> int:
    """How many `with autocast` are open, those that turn it off included."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


class Intercepting(torch.overrides.TorchFunctionMode):
    """In this block and thread, each call of torch goes to `handle(function, args, kwargs)`."""

    def __init__(self, handle: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})


def is_fake(tensor: object) -> bool:
    if type(tensor) is torch.Tensor:
        return False
    return isinstance(tensor, getattr(torch._subclasses, "FakeTensor", ()))


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether a tracer may be at work, with which no real tensor should be mixed or kept."""
    return torch.compiler.is_compiling() or type(tensor) is not torch.Tensor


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
    return torch.compiler.is_compiling() and torch.compiler._is_exporting_flag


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
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    is_ours = any(getattr(mode, "needs_known_operators", False) for mode in modes)
    return is_ours or any(
        is_instance(x, "torch.utils.flop_counter", "_FlopCounterMode") for x in modes
    )


def is_surely(condition: bool) -> bool:
    """False for a condition on a size that only the data will tell, where `bool` would fail."""
    if not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    return guard_or_false(condition)


def is_known(condition: bool) -> bool:
    """False for a condition on a size that may vary in a compiled graph. It adds no guard."""
    if not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(condition)


def define_operator(
    name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]
) -> None:
    """As `torch.library.custom_op`, without the wrappers that a small batch would feel."""
    name = f"flowroute::{name}"
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    torch.library.define(name, schema, tags=tags)
    torch.library.impl(name, "default", never_compiled(real))
    torch.library.register_fake(name, fake)


def wrapper_tensor(cls: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a subclass of `Tensor` that has no memory of its own."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def writes_to(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The tensors among its arguments that an ATen operator changes in place."""
    schema = operator._schema.arguments
    given = dict(zip((x.name for x in schema), args, strict=False)) | kwargs
    return pytree.tree_leaves([given.get(x.name) for x in schema if x.is_write])


def in_backward() -> bool:
    """Whether a backward pass is running, as it is when a checkpoint recomputes."""
    return backward_number() != -1


def retains_graph() -> bool:
    """Whether the running backward pass leaves its graph for another."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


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


def in_checkpoint() -> bool:
    """Whether a checkpoint of either kind may be running its forward pass."""
    return in_function_forward() or bool(torch._C._autograd._top_saved_tensors_default_hooks(True))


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


def is_distributed() -> bool:
    return _IS_AVAILABLE and dist.is_initialized()
