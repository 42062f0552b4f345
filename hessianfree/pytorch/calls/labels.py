"""Telling a classifier's loss from others."""

from typing import Any

from hessianfree.pytorch.calls.graph import Graph
from hessianfree.pytorch.calls.problem import Problem


def cross_entropies(problem: Problem) -> list[Any]:
    """The nodes in its graph that belong to one."""
    graph, names = Graph(problem.start.roots), ("NllLoss", "BinaryCrossEntropy", "LogSoftmax")
    return [node for n, node in enumerate(graph.nodes) if graph.operation(n).startswith(names)]
