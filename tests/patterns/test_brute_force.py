"""The matcher beside one that tries everything, on small random graphs and patterns."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from flowroute import FlowBuilder
from flowroute import patterns as P

KINDS = {"a": nn.ReLU, "b": nn.Tanh, "+": torch.add}
RARELY = st.sampled_from([False, False, False, True])
OPS = st.tuples(
    st.just("op"), st.sampled_from(["a", "b", "ab", "ab+", "+"]), RARELY, RARELY, RARELY
)
PATTERNS = st.recursive(
    OPS,
    lambda part: st.one_of(
        st.tuples(st.sampled_from(["seq", "seq", "any_of", "diamond"]), part, part),
        st.tuples(st.just("repeat"), part, st.integers(0, 2), st.sampled_from([2, 3, None])),
        st.tuples(st.just("repeat"), part, st.just(0), st.just(1)),
    ),
    max_leaves=4,
)
GRAPHS = st.lists(
    st.tuples(st.sampled_from("aab+"), st.sampled_from([0, 0, 0, 1, 2]), st.integers(0, 3)),
    min_size=1,
    max_size=8,
)


def written(tree):
    verb, *parts = tree
    if verb == "op":
        options = dict(
            zip(["commutative", "outside_uses", "inside_inputs"], parts[1:], strict=True)
        )
        return P.op(*map(KINDS.get, parts[0]), **options)
    if verb == "repeat":
        body = written(parts[0])
        return P.repeat(body, parts[1], parts[2] or (None if body.min_nodes else 9))
    a, b = map(written, parts)
    if verb == "diamond":
        return P.graph(lambda x: P.op(torch.add, commutative=True)(a(x), b(x)))
    return getattr(P, verb)(a, b)


def ways(tree, port, nodes):
    """Each (output, {(node, tied slots, outside_uses, inside_inputs)}) that starts at a port."""
    verb, *parts = tree
    if verb == "op":
        kinds, commutative, *rules = parts
        return {
            (name, frozenset([(name, (slot,), *rules)]))
            for name, (kind, reads) in nodes.items()
            for slot, read in enumerate(reads)
            if kind in kinds and read == port and (commutative or not slot)
        }
    if verb == "any_of":
        return ways(parts[0], port, nodes) | ways(parts[1], port, nodes)

    def followed(starts, part):
        return {(end, a | b) for mid, a in starts for end, b in ways(part, mid, nodes)}

    if verb == "seq":
        return followed(ways(parts[0], port, nodes), parts[1])
    if verb == "repeat":
        rounds = [{(port, frozenset())}]
        for _ in range(parts[2] or 9):
            rounds.append(followed(rounds[-1], parts[0]))
        return set().union(*rounds[parts[1] :])
    return {
        (name, a | b | {(name, (0, 1), False, False)})
        for left, a in ways(parts[0], port, nodes)
        for right, b in ways(parts[1], port, nodes)
        for name, (kind, reads) in nodes.items()
        if kind == "+" and sorted(reads) == sorted([left, right])
        if not {x[0] for x in a} & {x[0] for x in b}
    }


def is_allowed(end, taken, nodes, result):
    rules = {name: rest for name, *rest in taken}
    uses = [
        (read, name, slot) for name, (_, reads) in nodes.items() for slot, read in enumerate(reads)
    ]
    for read, user, slot in [*uses, (result, None, 0)]:
        if read in rules and user in rules and slot not in rules[user][0] and not rules[user][2]:
            return False
        if read in rules and user not in rules and read != end and not rules[read][1]:
            return False
    downstream = set()  # of the match, and outside of it
    for name, (_, reads) in nodes.items():
        if name in rules and not downstream.isdisjoint(reads):
            return False
        if name not in rules and any(read in rules or read in downstream for read in reads):
            downstream.add(name)
    return bool(rules)


@settings(max_examples=600)
@given(GRAPHS, PATTERNS)
def test_find_takes_the_longest_of_all_matches_again_and_again(layers, tree):
    builder, nodes = FlowBuilder().input("x"), {}
    for number, (kind, *backs) in enumerate(layers):
        ports = ["x", *nodes]
        reads = [ports[max(number - back, 0)] for back in backs[: 1 + (kind == "+")]]
        nodes[f"n{number}"] = kind, reads
        if kind == "+":
            builder.at(*reads).merge("add", name=f"n{number}")
        else:
            builder.at(*reads).through(KINDS[kind](), name=f"n{number}")
    everything = {
        frozenset(name for name, *_ in taken)
        for port in ("x", *nodes)
        for end, taken in ways(tree, port, nodes)
        if is_allowed(end, taken, nodes, list(nodes)[-1])
    }

    def rank(names):
        return -len(names), max(names)

    for names in sorted(
        (frozenset(x.nodes) for x in P.find(builder.build(), written(tree))), key=rank
    ):
        assert names in everything
        assert rank(names) == min(map(rank, everything))
        everything = {other for other in everything if not other & names}
    assert not everything
