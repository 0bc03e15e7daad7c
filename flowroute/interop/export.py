"""A condition in an exported graph. It holds the private names of the export's tracer."""

import contextlib
from collections.abc import Iterator
from operator import add
from typing import Any

import torch

from .pytorch import pytree


def cond(condition: Any, if_true: Any, if_false: Any, operands: tuple[torch.Tensor, ...]) -> Any:
    """`torch.cond` without Dynamo, which takes less of Python than the export around it does."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

    def tracer() -> Any:
        return getattr(get_proxy_mode(), "tracer", None)

    def with_paths(*given: torch.Tensor) -> Any:
        if hasattr(tracer(), "proxy_paths"):
            tracer().proxy_paths = paths
        return if_true(*given)

    # In a model with a shared module, the export has stand-ins that the inner tracer must know.
    paths = getattr(tracer(), "proxy_paths", {})
    operator = torch.ops.higher_order.cond
    results = operator(condition, with_paths, if_false, operands)
    if tracer() is None:  # `left_out_of_graph`
        return results
    node = next(x for x in reversed(tracer().graph.nodes) if x.target is operator)
    arms = [getattr(tracer().root, x.target) for x in node.args[1:3]]
    _lift_constants(tracer(), node, arms)
    for arm in arms:
        with left_out_of_graph(operands[0]):
            _spell_out_sums(arm.graph)
        arm.recompile()
    return results


def _lift_constants(tracer: Any, cond: Any, arms: list[Any]) -> None:
    """Make operands of them, as Dynamo would. An export can't store or convert them in an arm."""
    nodes = [(arm, x) for arm in arms for x in arm.graph.find_nodes(op="get_attr")]
    for owner, node, constant in [(arm, x, getattr(arm, x.target)) for arm, x in nodes]:
        if not isinstance(constant, torch.Tensor):
            continue
        owner._buffers.pop(node.target, None)
        with tracer.graph.inserting_before(cond):
            cond.update_arg(3, (*cond.args[3], lifted := tracer.create_arg(constant)))
        for arm in arms:
            with arm.graph.inserting_after(arm.graph.find_nodes(op="placeholder")[-1]):
                operand = arm.graph.placeholder(f"constant_{len(cond.args[3])}")
            operand.meta["val"] = lifted.meta["val"] = node.meta["val"]
            if arm is owner:
                node.replace_all_uses_with(operand)
        owner.graph.erase_node(node)


def _spell_out_sums(graph: Any) -> None:
    """`torch.export.save` knows no `sym_sum`."""
    for node in graph.find_nodes(op="call_function", target=torch.sym_sum):
        total, *terms = pytree.tree_leaves(node.args)
        for term in terms:
            value = sum(x.meta["val"] if hasattr(x, "meta") else x for x in (total, term))
            with graph.inserting_before(node):
                total = graph.call_function(add, (total, term))
            total.meta.update(node.meta, val=value)
        node.replace_all_uses_with(total)
        graph.erase_node(node)


@contextlib.contextmanager
def left_out_of_graph(fake: Any) -> Iterator[None]:
    """An export records nothing of this block. `fake` is any of its tensors."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing  # slow to import

    modes = torch.overrides._get_current_function_mode_stack()
    graphs = [(x.tracer.graph, len(x.tracer.graph.nodes)) for x in modes if hasattr(x, "tracer")]
    with disable_proxy_modes_tracing(), fake.fake_mode.shape_env.ignore_fresh_unbacked_symbols():
        yield
    for graph, length in graphs:  # autocast and no_grad write there all the same
        while len(graph.nodes) > length:
            graph.erase_node(next(iter(reversed(graph.nodes))))
