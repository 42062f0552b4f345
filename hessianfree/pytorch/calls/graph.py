"""What autograd's graph tells of a computation."""

import math
import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

# The derivatives of operations that choose between values.
_KINKED = re.compile(
    r"(?i)relu|abs|(?<!soft)max|min|clamp|where|hard|threshold|shrink|l1|vectornorm|dist|sort"
    r"|topk|median|kthvalue|masked|margin|hinge"
)

#: The operations whose results share their operand's memory.
VIEWS = {"View", "UnsafeView", "ReshapeAlias", "Alias", "AsStrided", "Squeeze", "Unsqueeze"}
VIEWS |= {"T", "Transpose", "Permute", "Expand", "Select", "Slice", "Diagonal", "Unfold"}
VIEWS |= {"Unbind", "Split", "SplitWithSizes", "ViewAsReal", "ViewAsComplex", "Conj"}

#: A tensor in a graph: the number of the node that made it, and which of its results it is.
Edge = tuple[int, int]


class Graph:
    """The nodes behind some tensors. The same computation always numbers them alike.

    Attributes
    ----------
    nodes : list of torch.autograd.graph.Node
    roots : list of Edge
        The tensors.
    operands : list of tuple
        For each node, an `Edge` for each operand, or None if that needs no derivative.
    leaves : dict
        The number of each leaf's node, by the leaf's id.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        numbers: dict[Any, int] = {}
        self.nodes: list[Any] = []

        def edge(node: Any, result: int) -> Edge | None:
            if node is None:
                return None
            if (number := numbers.setdefault(node, len(numbers))) == len(self.nodes):
                self.nodes.append(node)
            return number, result

        ends = (torch.autograd.graph.get_gradient_edge(tensor) for tensor in tensors)
        self.roots: list[Any] = [edge(end.node, end.output_nr) for end in ends]
        # The list grows while it is read.
        self.operands = [tuple([edge(*e) for e in node.next_functions]) for node in self.nodes]
        self.kinds: list[Any] = [type(node) for node in self.nodes]
        self.leaves = {
            id(node.variable): number
            for number, node in enumerate(self.nodes)
            if not self.operands[number] and hasattr(node, "variable")
        }

    @property
    def has_kinks(self) -> bool:
        """Whether any operation may not be smooth. Those that users define count too."""
        return any(map(_has_kinks, set(self.kinds)))

    def values(self, edges: Iterable[Edge]) -> int:
        """The entries of all results on the way to some, which is about what a pass allocates."""
        results = (result for n in self.behind(edges) for result in self.nodes[n]._input_metadata)
        return sum(math.prod(result.shape) for result in results if not result.is_nested_tensor)

    def rows(self) -> int:
        """A guess at the examples behind a loss: the rows of the first tensor that has several."""
        shapes = (self.shape((number, 0)) for number in range(len(self.nodes)))
        return next((shape[0] for shape in shapes if shape and shape[0] > 1), 1)

    def dtypes(self) -> set[torch.dtype]:
        """Those of all results on the way."""
        dtypes = {result.dtype for node in self.nodes for result in node._input_metadata}
        return {dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex}

    def operation(self, number: int) -> str:
        """The name of a node's operation, such as "Addmm"; empty if a user has defined it."""
        return operation_of(self.nodes[number])

    def shape(self, edge: Edge) -> tuple[int, ...]:
        """That of a tensor. A nested one has none."""
        result = self.nodes[edge[0]]._input_metadata[edge[1]]
        return () if result.is_nested_tensor else tuple(result.shape)

    def behind(self, edges: Iterable[Edge | None]) -> set[int]:
        """The nodes that some tensors depend on."""
        found: set[int] = set()
        waiting = list(edges)
        while waiting:
            if (edge := waiting.pop()) is not None and edge[0] not in found:
                found.add(edge[0])
                waiting += self.operands[edge[0]]
        return found

    def leads_to(self, nodes: Iterable[int], tensors: Iterable[Tensor]) -> list[Tensor]:
        """Those of some leaves that some nodes depend on."""
        behind = self.behind((node, 0) for node in nodes)
        return [tensor for tensor in tensors if self.leaves.get(id(tensor)) in behind]

    def gradients(
        self, output: Tensor, cotangent: Tensor, edges: Sequence[Edge]
    ) -> Sequence[Tensor | None]:
        """One backward pass, which goes no further than these tensors."""
        inputs = [self.gradient_edge(edge) for edge in edges]
        return torch.autograd.grad(output, inputs, cotangent, retain_graph=True, allow_unused=True)

    def gradient_edge(self, edge: Edge) -> Any:
        """What stands for a tensor in ``torch.autograd.grad``."""
        return torch.autograd.graph.GradientEdge(self.nodes[edge[0]], edge[1])


def nodes_behind(tensors: Iterable[Tensor]) -> set[Any]:
    """Those of their `Graph`, found far more quickly."""
    found: set[Any] = {None}
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [operand for operand, _ in node.next_functions]
    return found - {None}


def operation_of(node: Any) -> str:
    """As `Graph.operation`."""
    kind: Any = type(node)
    return _operation(kind)


@cache
def _operation(kind: type) -> str:
    return "" if issubclass(kind, BackwardCFunction) else kind.__name__.partition("Backward")[0]


@cache
def _has_kinks(kind: type) -> bool:
    return issubclass(kind, BackwardCFunction) or bool(_KINKED.search(kind.__name__))
