import html
import re
import sys
from xml.etree import ElementTree

import pytest
import torch
from matplotlib import pyplot
from torch import nn

from flowroute import (
    Cascade,
    Flow,
    FlowBuilder,
    FlowError,
    MoE,
    draw,
    from_module,
    plot_load,
    plot_load_over_time,
    profile,
    record,
)
from flowroute.routers import InputRouter, SoftmaxGate, ThresholdHalting

from ..helpers import chain, linears, routed

SVG = "{http://www.w3.org/2000/svg}"
X, TASK = torch.randn(4, 4), torch.tensor([0, 1, 1, 1])


def shown(drawing):
    """What Graphviz drew: the clusters' titles, and each edge as (tail, head, label)."""
    groups = list(ElementTree.fromstring(drawing.svg).iter(f"{SVG}g"))

    def texts(kind):
        found = [g for g in groups if g.get("class") == kind]
        lines = [[text.text.strip() for text in g.findall(f"{SVG}text")] for g in found]
        return list(zip([g.find(f"{SVG}title").text for g in found], lines, strict=True))

    names = {key: lines[0] if lines else "" for key, lines in texts("node")}
    edges = {(*map(names.get, key.split("->")), " ".join(lines)) for key, lines in texts("edge")}
    return [lines[0] for _, lines in texts("cluster")], edges


@pytest.fixture
def flow():
    branches = {"text": chain(nn.Tanh()), "image": nn.Linear(4, 4)}
    return (
        FlowBuilder()
        .input("x", shape=(None, 4))
        .input("task", shape=(None,))
        .through(nn.GRU(4, 4), outputs=("seq", "state"))
        .switch(InputRouter("task"), branches, name="adapt")
        .using("task")
        .tag("adapted")
        .output("y")
        .output("memory", "gru:state")
        .build()
    )


def test_switches_and_flows_are_clusters_and_edges_have_ports_and_shapes(flow):
    clusters, edges = shown(draw(flow))
    assert clusters == ["adapt: Switch", "text: Flow"]
    assert {
        ("gru", "router", "seq float32[*, 4]"),
        ("gru", "memory", "state float32[1, 4]"),
        ("task", "router", "→ task float32[*]"),
        ("router", "image", ""),
        ("x", "tanh", "float32[*, 4]"),
        ("", "y", "adapted float32[*, 4]"),
    } < edges
    assert [shown(draw(flow, depth=depth))[0] for depth in (0, 1)] == [[], ["adapt: Switch"]]
    mermaid = draw(flow).mermaid
    assert (mermaid.count("subgraph"), mermaid.count("-->")) == (2, draw(flow).dot.count("->"))


def test_a_record_gives_the_edges_shares_and_a_profile_the_nodes_times(flow):
    with record(flow) as rec:
        flow(X, TASK)
    timed = draw(flow, profile=profile(flow, X, TASK))
    for drawing in (draw(flow, record=rec), timed):
        assert {("router", "x", "25%"), ("router", "image", "75%")} < shown(drawing)[1]
    assert re.search(r'"image\\nLinear\\n[\d.]+ [µm]?s"', timed.dot)
    assert ("x", "gru", "float32[4, 4]") in shown(timed)[1]


def test_every_kind_of_module_is_drawn():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.moe = MoE(4, 4, 3, shared=1)

        def forward(self, x):
            return self.moe(x)

    flow = (
        FlowBuilder(nn.Sequential(nn.Tanh(), Block()))
        .gate(SoftmaxGate(4, 2), linears(2))
        .loop(abs, times=2)
        .loop(abs, until=lambda x: x[:, 0] >= 0, max_steps=5)
        .through(Cascade(linears(2), linears(2), ThresholdHalting(1.0)))
        .build()
    )
    with flow.edit() as g:
        g.order("gate", "cascade")
    clusters, edges = shown(draw(flow, profile=profile(flow, X)))
    kinds = "Sequential Block MoE Gate Loop Loop Cascade"
    assert [re.split("[:,] ", title)[1] for title in clusters] == kinds.split()
    assert {("body", "until", "5 at most 1 steps per row"), ("heads.0", "", "exit 0%")} < edges
    assert shown(draw(Flow())) == ([], set())


def test_a_module_that_is_no_flow_gets_an_input_and_an_output_with_the_examples_shapes():
    cascade = Cascade(linears(2), [nn.Linear(4, 3), nn.Linear(4, 3)], ThresholdHalting(0.9))
    assert {("input", "stages.0", ""), ("", "output", "")} < shown(draw(cascade))[1]
    ends = {("input", "stages.0", "float32[*, 4]"), ("", "output", "float32[*, 3]")}
    assert ends < shown(draw(cascade, torch.randn(5, 4)))[1]


def test_a_traced_function_is_named_once_and_its_arguments_by_their_place():
    class Block(nn.Module):
        def forward(self, x):
            return x - x.tanh()

    drawing = draw(from_module(nn.Sequential(Block()), example=torch.ones(2)))
    assert 'label="0.sub"' in drawing.dot
    assert ("0.tanh", "0.sub", "→ arg 1") in shown(drawing)[1]


NAMES = ['a"b', "a\\", "\\N\\G", "]|{x}>", "<b>&amp;", "名前 ß", "`x` $$y$$ #9;", "end", "%%{i}%%"]


@pytest.mark.parametrize("name", [*NAMES, "two\nlines\0\x1b\u202e\ud800"])
def test_names_stay_text(name):
    builder = FlowBuilder().through(lambda x: [x], name=name, outputs=[name]).tag(f"{name}t")
    switch = routed(0, {name: abs, "other": abs})
    drawing = draw(builder.through(switch, name=f"{name}s").output(name).build(name=name))
    text = name if name.isprintable() else repr(name)[1:-1]

    clusters, edges = shown(drawing)
    assert clusters == [f"{text}s: Switch"]
    assert {(text, "router", f"{text}t, {text}"), ("router", text, ""), ("", text, "")} < edges

    labels = re.findall(r'"([^"]*)"', drawing.mermaid)
    lines = [line for label in labels for line in label.split("<br>")]
    assert not set("".join(re.sub(r"#\d+;", "", line) for line in lines)) & set('<>&"`$#%*[]|\\\n')
    assert [html.unescape(line.replace("#", "&#")) for line in lines].count(text) == 3


def test_save_writes_each_format(flow, tmp_path):
    starts = {"svg": b"<?xml", "png": b"\x89PNG", "pdf": b"%PDF", "dot": b"digraph", "mmd": b"flow"}
    for suffix, start in starts.items():
        draw(flow).save(tmp_path / f"flow.{suffix}")
        assert (tmp_path / f"flow.{suffix}").read_bytes().startswith(start)
    assert (draw(flow)._repr_svg_(), draw(flow)._repr_markdown_()) == (draw(flow).svg, None)


def test_without_graphviz_the_text_formats_work_and_the_error_says_how_to_get_it(
    flow, monkeypatch, tmp_path
):
    monkeypatch.setenv("PATH", str(tmp_path))
    drawing = draw(flow)
    with pytest.raises(FlowError, match="apt install graphviz"):
        drawing.save(tmp_path / "flow.svg")
    drawing.save(tmp_path / "flow.dot")
    assert [path.name for path in tmp_path.iterdir()] == ["flow.dot"]
    assert drawing._repr_svg_() is None
    assert drawing.mermaid in drawing._repr_markdown_()


def test_a_flow_whose_shapes_do_not_fit_is_drawn_as_far_as_they_do():
    flow = chain(nn.Linear(4, 3), nn.Linear(4, 3), shape=(None, 4), check=False)
    assert ("linear", "linear_1", "float32[*, 3]") in shown(draw(flow))[1]


def recorded(flow, *inputs):
    with record(flow) as rec:
        flow(*inputs)
    return rec


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda f: draw(f).save("flow.jpeg"), "names no format"),
        (lambda f: draw(f, recorded(f, X, TASK)), "as `record=`"),
        (lambda f: draw(f, record=recorded(chain(abs), X)), "not of this model"),
        (lambda f: draw(f, profile=profile(chain(abs), X)), "of another flow"),
        (lambda f: draw(f, depth=-1), "depth is -1"),
        (lambda f: draw(FlowBuilder()), "is a FlowBuilder"),
        (lambda f: draw(chain(*[abs] * 2000)).svg, "limit for a layout"),
        (lambda f: plot_load(recorded(f, X, TASK), "adept"), "Did you mean 'adapt'"),
        (lambda f: plot_load(recorded(chain(abs), X)), "holds no switch"),
        (lambda f: plot_load_over_time(recorded(f, X, TASK)), "one record for each step"),
        (lambda f: plot_load_over_time([{"a": TASK}, {"b": TASK}]), "counts for 'a'"),
        (lambda f: plot_load_over_time([{"a": TASK}], window=0), "window is 0"),
    ],
)
def test_a_mistake_is_named(flow, mistake, message):
    with pytest.raises(FlowError, match=message):
        mistake(flow)


@pytest.fixture
def figures():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def test_the_load_plot_has_a_bar_per_branch_and_a_panel_per_switch(figures):
    flow = FlowBuilder(routed(TASK, {"$\\bad{$": abs, "_b": abs})).loop(abs, times=2).build()
    figure = plot_load(recorded(flow, X))
    figure.canvas.draw()
    heights = [[bar.get_height() for bar in ax.patches] for ax in figure.axes]
    assert heights == [[1, 3], [0, 0, 4]]
    assert [label.get_text() for label in figure.axes[0].get_xticklabels()] == ["$\\bad{$", "_b"]
    own, ax = pyplot.subplots()
    assert plot_load(recorded(flow, X), "loop", ax=ax) is own


def test_load_over_time_is_lines_for_few_branches_and_a_heat_map_for_many(flow, figures):
    (ax,) = plot_load_over_time([recorded(flow, X, task) for task in (TASK, 1 - TASK)]).axes
    assert [line.get_ydata().tolist() for line in ax.lines] == [[0.25, 0.75], [0.75, 0.25]]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["text", "image"]
    counts = torch.eye(20).long()[:3]
    ax, _ = plot_load_over_time({"moe": row} for row in counts).axes
    assert ax.images[0].get_array().tolist() == counts.T.tolist()


def test_a_window_pools_the_counts_of_its_steps_and_keeps_their_numbers(figures):
    history = [{"a": torch.tensor(x)} for x in ([1, 0], [0, 3], [2, 0], [1, 1], [0, 5])]
    (ax,) = plot_load_over_time(history, window=2).axes
    assert ax.lines[0].get_xydata().tolist() == [[0, 0.25], [2, 0.75], [4, 0]]
    ax, _ = plot_load_over_time(({"a": row} for row in torch.eye(20).long()[:5]), window=2).axes
    assert ax.images[0].get_array()[:5].sum(0).tolist() == [1, 1, 1]
    assert (ax.images[0].get_extent()[:2], ax.get_xlim()) == ([-0.5, 5.5], (-0.5, 4.5))


def test_without_matplotlib_the_error_says_how_to_get_it(flow, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(FlowError, match="pip install matplotlib"):
        plot_load(recorded(flow, X, TASK))
