"""What autograd's graph tells of a computation."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction

# The derivatives of operations that choose between values.
_KINKED = re.compile(
    r"(?i)relu|abs|(?<!soft)max|min|clamp|where|hard|threshold|shrink|l1|vectornorm|dist|sort"
    r"|topk|median|kthvalue|masked|margin|hinge"
)


class Survey(NamedTuple):
    """The graph behind some tensors."""

    #: The ids of the leaves that they depend on.
    leaves: set[int]
    #: The entries of all results on the way, which is about what a pass allocates.
    values: int
    #: Whether any operation may not be smooth. Those that users define count too.
    has_kinks: bool


def survey(tensors: Iterable[Tensor]) -> Survey:
    """Walk the graph behind tensors that require gradients."""
    tensors = list(tensors)
    leaves, values = {id(tensor) for tensor in tensors if tensor.is_leaf}, 0
    waiting = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if (leaf := getattr(node, "variable", None)) is not None:
            leaves.add(id(leaf))
        results = (result for result in node._input_metadata if not result.is_nested_tensor)
        values += sum(math.prod(result.shape) for result in results)
        waiting += [source for source, _ in node.next_functions]
    has_kinks = any(
        isinstance(node, BackwardCFunction) or _KINKED.search(type(node).__name__)
        for node in {type(node): node for node in seen}.values()
    )
    return Survey(leaves, values, has_kinks)
