import pytest
from torch import nn

from flowroute import FlowBuilder


def test_nodes_are_a_read_only_mapping_without_inputs_or_tags():
    nodes = FlowBuilder(nn.ReLU()).tag("t").also(nn.Tanh()).build().graph.nodes
    assert [node.name for node in nodes.values()] == list(nodes) == ["relu", "tanh", "add"]
    assert repr(nodes["add"]) == "<node add(tanh, relu)>"
    with pytest.raises(TypeError):
        nodes["other"] = nodes["relu"]


def test_a_node_runs_after_a_later_one_that_it_uses():
    builder = FlowBuilder().also(lambda x, y: x * y, skip=abs, name="main").using(y="abs")
    flow = builder.build()
    assert flow.graph.topological_order() == ["abs", "main", "add"]
    assert flow(-3) == -6
