"""An edit from beginning to end: one at a time for each flow, and all or nothing."""

import contextlib
from collections.abc import Iterator
from typing import Any

from .._modules import retiring
from ..errors import FlowError
from ..interop.pytorch import children_of
from . import in_place, names, nesting, signatures
from .base import FlowBase
from .codegen import generate
from .editor import Editor
from .members import MISSING, member_at


@contextlib.contextmanager
def editing(flow: FlowBase, check: bool) -> Iterator[Editor]:
    with edit_lock(flow):
        wiring, editor = flow._graph, Editor(flow)
        try:
            yield editor
        finally:
            editor._is_open = False
        if flow._graph is not wiring or editor._staging.is_stale():
            raise FlowError(
                "The flow was converted or assigned to during the edit, which would undo that. "
                "Do it before or after the `with`."
            )
        with retiring(flow) if editor._resizes else contextlib.nullcontext():
            commit(editor, check)


def edit_lock(flow: FlowBase) -> contextlib.AbstractContextManager[None]:
    """Other threads' edits of this flow wait until the block ends."""
    return flow._edit_lock.held()


def commit(editor: Editor, check: bool) -> None:
    """Check the editor's changes on its shallow copy of the flow, then make them the flow's."""
    flow, graph = editor._flow, editor._graph
    staged: Any = editor._staging.root
    wiring = graph.finish(*names.labels(editor.name, editor.metadata))
    for path in (*wiring.values.values(), *(n.alias_of for n in wiring.order if n.alias_of)):
        if member_at(staged, path) is MISSING:
            raise FlowError(
                f"The graph uses {path!r}, which the new module lacks. Keep that attribute, or "
                "remove what uses it."
            )
    with contextlib.ExitStack() as undo:
        extent = nesting.check(staged, inside=flow)
        for node in (wiring.nodes[name] for name in graph.touched if name in wiring.nodes):
            signatures.check(node, member_at(staged, node.path), graph.vacated[node.name])
        for module in () if flow.training else editor._new_modules:
            for part in module.modules():
                undo.callback(setattr, part, "training", part.training)
            module.eval()
        copying = in_place.nodes_that_need_copies(wiring, children_of(staged), spare_inputs=True)
        state = {"_graph": wiring, "_copying": copying, "_program": generate(wiring, copying)}
        vars(staged).update(state)
        if check:
            check_shapes(staged, extent)
        undo.callback(restore, vars(flow), dict(vars(flow)))
        editor._staging.commit(**state)
        # Meanwhile, another thread may have put this flow into one of the new modules.
        for module in filter(children_of, editor._new_modules):
            nesting.check(module, inside=flow)
        undo.pop_all()


def restore(table: dict[str, Any], before: dict[str, Any]) -> None:
    """Give a table its earlier entries. Other threads never see it empty."""
    table.update(before)
    for name in table.keys() - before.keys():
        del table[name]


def check_shapes(flow: FlowBase, extent: nesting.Extent) -> None:
    """Refuse a flow whose declared shapes show that it can't run."""
    declared = any(x.shape is not None for x in flow._graph.inputs.values())
    if declared and flow._graph.nodes and extent.places <= nesting.MAX_PLACES:
        from .shapes.inference import ShapeInference  # only flows with declared shapes need it

        inference = ShapeInference(flow, (), {})
        inference.require_fit(inference.first())
