"""Patterns of nodes, to find in a flow and to rewrite. Import it as `P`."""

from .contributions import expert_scores
from .explanation import explain
from .folding import fold_batch_norm, remove_fixed_switches, remove_identities
from .grouping import group_branches
from .language import any_of, graph, op, optional, repeat, seq
from .matches import find
from .pruning import prune_experts
from .quantizing import quantize_experts
from .rewriting import rewrite
from .upcycling import upcycle

__all__ = [
    "any_of",
    "expert_scores",
    "explain",
    "find",
    "fold_batch_norm",
    "graph",
    "group_branches",
    "op",
    "optional",
    "prune_experts",
    "quantize_experts",
    "remove_fixed_switches",
    "remove_identities",
    "repeat",
    "rewrite",
    "seq",
    "upcycle",
]
