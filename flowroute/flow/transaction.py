"""An edit from beginning to end: one at a time for each flow, and all or nothing."""

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .._torch import children_of
from ..errors import FlowError
from . import in_place, names, nesting, signatures
from .codegen import generate
from .editor import Editor
from .members import MISSING, member_at

if TYPE_CHECKING:
    from .flow import Flow

# Kept out of the flows, since a lock can be neither pickled nor copied.
_turns = threading.Condition()
_editors: dict[int, int] = {}  # the thread that is editing, by the id of the flow
# Edits of different flows land one by one, or two flows could each take in the other.
landing = threading.RLock()


@contextlib.contextmanager
def editing(flow: "Flow", check: bool) -> Iterator[Editor]:
    with edit_lock(flow):
        wiring, editor = flow._graph, Editor(flow)
        try:
            yield editor
        finally:
            editor._is_open = False
        with landing:
            if flow._graph is not wiring or editor._staging.is_stale():
                raise FlowError(
                    "The flow was converted or assigned to during the edit, which would undo "
                    "that. Do it before or after the `with`."
                )
            commit(editor, check)


@contextlib.contextmanager
def edit_lock(flow: "Flow") -> Iterator[None]:
    with _turns:
        if _editors.get(id(flow)) == threading.get_ident():
            raise FlowError("This flow is already being edited here. Use the outer `with`.")
        _turns.wait_for(lambda: id(flow) not in _editors)
        _editors[id(flow)] = threading.get_ident()
    try:
        yield
    finally:
        with _turns:
            del _editors[id(flow)]
            _turns.notify_all()


def commit(editor: Editor, check: bool) -> None:
    graph, staged = editor._graph, editor._staging.root
    wiring = graph.finish(*names.labels(editor.name, editor.metadata))
    for path in (*wiring.values.values(), *(n.alias_of for n in wiring.order if n.alias_of)):
        if member_at(staged, path) is MISSING:
            raise FlowError(
                f"The graph uses {path!r}, which the new module lacks. Keep that attribute, or "
                "remove what uses it."
            )
    with contextlib.ExitStack() as undo:
        extent = nesting.check(staged, inside=editor._flow)
        for node in (wiring.nodes[name] for name in graph.touched if name in wiring.nodes):
            signatures.check(node, member_at(staged, node.path), graph.vacated[node.name])
        for module in () if editor._flow.training else editor._new_modules:
            for part in module.modules():
                undo.callback(setattr, part, "training", part.training)
            module.eval()
        copying = in_place.nodes_that_need_copies(wiring, children_of(staged), spare_inputs=True)
        state = {"_graph": wiring, "_copying": copying, "_program": generate(wiring, copying)}
        vars(staged).update(state)
        if check:
            check_shapes(staged, extent)
        undo.pop_all()
    editor._staging.commit(**state)


def check_shapes(flow: Any, extent: nesting.Extent) -> None:
    """Refuse a flow whose declared shapes show that it can't run."""
    declared = any(x.shape is not None for x in flow._graph.inputs.values())
    if declared and flow._graph.nodes and extent.places <= nesting.MAX_PLACES:
        from .shapes import inference  # fake tensors are slow to import

        inference.check_declared(flow)
