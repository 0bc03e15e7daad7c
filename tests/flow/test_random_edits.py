"""Random edits to random graphs, beside a model of the graph that is a few dicts."""

import copy
import pickle

from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from flowroute import Flow, FlowError, capture

NAMES = list("abcdef")


class Term(nn.Module):
    """Returns the whole expression that it stands for, so any wrong edge shows in the result."""

    def __init__(self, label):
        super().__init__()
        self.label = label

    def forward(self, first, second=None, *, key=None):
        return self.label, first, second, key


class Model:
    def __init__(self):
        self.labels, self.edges, self.orders, self.outputs = {}, {}, set(), {"x": "x"}

    def apply(self, verb, a, b, slot, label):
        """Make the change, or return False if the call has to raise."""
        is_new, is_port, target = a not in self.labels, b in (*self.labels, "x"), (a, slot)
        used = a in [*self.outputs.values(), *self.edges.values()]
        if verb in ("add", "after") and is_new and is_port:
            if verb == "after":
                self.redirect(b, a)
            self.labels[a], self.edges[a, 0] = label, b
        elif verb == "prune":
            self.drop(set(self.labels) - self.reach(self.outputs.values()))
        elif is_new:
            return False
        elif verb == "replace":
            self.labels[a] = label
        elif verb == "connect" and is_port and a != b and self.edges.get(target, b) == b:
            self.edges[target] = b
        elif verb == "disconnect" and self.edges.get(target) == b:
            del self.edges[target]
        elif verb == "order" and b in self.labels and a != b:
            self.orders.add((b, a))
        elif verb == "output" and str(slot) not in self.outputs:
            self.outputs[str(slot)] = a
        elif verb == "remove" and not used:
            self.drop([a])
        elif verb == "bypass" and (a, 0) in self.edges:
            self.bypass(a)
        else:
            return False
        return True

    def redirect(self, old, new):
        for table in (self.edges, self.outputs):
            table.update({key: new for key, port in table.items() if port == old})

    def bypass(self, name):
        source = self.edges[name, 0]
        firsts = [first for first, then in self.orders if then == name]
        thens = [then for first, then in self.orders if first == name]
        readers = [node for (node, _), port in self.edges.items() if port == name]
        pairs = {(first, then) for first in firsts for then in thens + readers}
        pairs |= {(source, then) for then in thens if source != "x"}
        self.orders |= {(first, then) for first, then in pairs if first != then}
        self.redirect(name, source)
        self.edges = {key: port for key, port in self.edges.items() if key[0] != port}
        self.drop([name])

    def drop(self, names):
        self.labels = {name: x for name, x in self.labels.items() if name not in names}
        self.edges = {key: port for key, port in self.edges.items() if key[0] not in names}
        self.orders = {pair for pair in self.orders if set(pair).isdisjoint(names)}

    def reach(self, names, orders=()):
        pairs, found = (
            [*((port, node) for (node, _), port in self.edges.items()), *orders],
            {*names},
        )
        for _ in self.labels:
            found |= {first for first, then in pairs if then in found}
        return found

    def before(self, name):
        direct = [port for (node, _), port in self.edges.items() if node == name]
        direct += [first for first, then in self.orders if then == name]
        return self.reach(direct, self.orders) - {"x"}

    def is_valid(self):
        return all(
            (name, 0) in self.edges and name not in self.before(name) for name in self.labels
        )

    def value(self, port):
        if port not in self.labels:
            return port
        return self.labels[port], *(self.value(self.edges.get((port, s))) for s in (0, 1, "key"))


def edit(g, verb, a, b, slot, label):
    if verb == "add":
        g.tag("probe", b)  # refuses an unknown port before the node is there
        g.remove("probe")
        g.add(a, Term(label))
        g.connect(b, a)
    else:
        {
            "after": lambda: g.insert(a, Term(label), after=b),
            "replace": lambda: g.replace(a, Term(label)),
            "connect": lambda: g.connect(b, f"{a}:{slot}"),
            "disconnect": lambda: g.disconnect(b, f"{a}:{slot}"),
            "order": lambda: g.order(b, a),
            "output": lambda: g.add_output(str(slot), a),
            "prune": g.prune,
            "remove": lambda: g.remove(a),
            "bypass": lambda: g.remove(a, bypass=True),
        }[verb]()


VERBS = "add after replace connect connect connect disconnect order output remove bypass prune"
CHANGES = st.tuples(
    st.sampled_from(VERBS.split()),
    st.sampled_from(NAMES),
    st.sampled_from(["x", *NAMES]),
    st.sampled_from([0, 1, "key"]),
    st.integers(0, 99),
)


@settings(max_examples=300)
@given(st.lists(st.integers(0, 5), max_size=5), st.lists(st.lists(CHANGES, max_size=5), max_size=8))
def test_the_generated_code_computes_what_the_edits_say(parents, transactions):
    flow, model = Flow(), Model()
    with flow.edit() as g:
        g.add_input("x")
        g.add_output("x", "x")
    start = [("add", NAMES[i], ["x", *NAMES][p % (i + 1)], 0, i) for i, p in enumerate(parents)]
    start += [("output", name, "x", 0, 0) for name in NAMES[: len(parents)][-1:]]

    for changes in (start, *transactions):
        staged = copy.deepcopy(model)
        try:
            with flow.edit() as g:
                for change in changes:
                    try:
                        edit(g, *change)
                    except FlowError:
                        assert not staged.apply(*change)
                    else:
                        assert staged.apply(*change)
        except FlowError:
            assert not staged.is_valid()
        else:
            assert staged.is_valid()
            model = staged

        expected = {name: model.value(port) for name, port in model.outputs.items()}
        assert flow("x") == pickle.loads(pickle.dumps(flow))("x") == expected
        with capture(flow, "x", *model.labels) as values:
            assert flow("x") == expected
        order = flow.graph.topological_order()
        assert sorted(order) == sorted(model.labels) == sorted(dict(flow.named_children()))
        for position, name in enumerate(order):
            assert values[name] == model.value(name)
            assert set(flow.graph.dependencies(name)) == model.before(name) <= {*order[:position]}
