"""`export_onnx`: torch's exporter names an output after its operator, and this after its key."""

import os
from typing import Any

import torch
from torch import nn

from ..errors import FlowError, count_of
from ..interop.pytorch import pytree

# The options of `torch.onnx.export` that act on the file, by what `ONNXProgram.save` calls them
_OF_THE_FILE = {
    "export_params": "include_initializers",
    "keep_initializers_as_inputs": "keep_initializers_as_inputs",
    "external_data": "external_data",
}


def export_onnx(
    model: nn.Module,
    args: tuple[Any, ...] = (),
    f: str | os.PathLike[str] | None = None,
    **options: Any,
) -> "torch.onnx.ONNXProgram":
    """`torch.onnx.export`, with each output named after its place in what the model returns.

    A flow's outputs keep their names. Nested names are joined with dots, so a switch with
    `combine=False` gives "digit.rows" and "digit.output". A lone tensor is called "output".
    A name that an input has too gets the suffix "_out".

    Args:
        model: A flow, or any other module.
        args: The example's positional inputs.
        f: The file to write, if any.
        **options: Further options of `torch.onnx.export`, such as `kwargs` and `dynamic_shapes`.
    """
    if "output_names" in options or not options.get("dynamo", True):
        option = "output_names" if "output_names" in options else "dynamo=False"
        raise FlowError(
            f"export_onnx does not take {option}. Leave it out, or call torch.onnx.export."
        )
    saving = {own: options.pop(name) for name, own in _OF_THE_FILE.items() if name in options}
    if saving and f is None:
        raise FlowError(
            f"{', '.join(_OF_THE_FILE)} act on the file alone, but there is none. Pass a path."
        )
    program: Any = torch.onnx.export(model, args, **options)
    _rename_outputs(program.model.graph, _output_names(program.exported_program))
    if f is not None:
        program.save(f, **{"external_data": True} | saving)  # as `torch.onnx.export` saves
    return program  # type: ignore[no-any-return]


def _output_names(program: torch.export.ExportedProgram) -> list[str]:
    """ONNX has no output for a None."""
    structure, values = program.call_spec.out_spec, program.graph_signature.user_outputs
    result = pytree.tree_unflatten([torch.empty(0)] * len(values), structure)
    paths = [path for path, _ in pytree.tree_flatten_with_path(result)[0]]
    names = [".".join(map(_name_of, path)) or "output" for path in paths]
    return [name for name, value in zip(names, values, strict=True) if value is not None]


def _name_of(key: Any) -> str:
    if isinstance(key, pytree.MappingKey):
        return str(key.key)
    return str(key.idx) if isinstance(key, pytree.SequenceKey) else str(key).removeprefix(".")


def _rename_outputs(graph: Any, names: list[str]) -> None:
    if len(names) != len(graph.outputs):
        raise FlowError(
            f"The model returns {count_of(len(names), 'value')}, but its ONNX graph has "
            f"{len(graph.outputs)}. Return only tensors."
        )
    for output in graph.outputs:
        # Where the model returns an input, the exporter moves the input's name to the output.
        source = None if output.producer() is None else next(iter(output.producer().inputs), None)
        if source is not None and source.is_graph_input() and source.name == f"{output.name}_orig":
            source.name = output.name
    taken = {value.name for value in graph.inputs}
    for output, name in zip(graph.outputs, names, strict=True):
        while name in taken:
            name += "_out"
        output.name = name
        taken.add(name)
    # A value inside the graph may have had one of these names, as "linear" or "relu".
    nodes = list(graph.all_nodes())
    inner = [*graph.initializers.values(), *(value for node in nodes for value in node.outputs)]
    outputs, used = set(graph.outputs), taken | {value.name for value in inner}
    for value in inner:
        if value.name in taken and value not in outputs and not value.is_graph_input():
            name = value.name
            while name in used:
                name += "_"
            value.name = name
            used.add(name)
