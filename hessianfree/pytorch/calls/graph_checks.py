"""Refusing graphs whose derivatives would silently not be those of the function."""

from collections.abc import Sequence

from torch import Tensor

from hessianfree.pytorch.calls.graph import VIEWS, Graph, nodes_behind, operation_of


def require_recorded(
    roots: Sequence[Tensor], unrecorded: Sequence[Tensor], parameters: Sequence[Tensor]
) -> None:
    """Refuse parameters that an ``autograd.Function`` uses without having been given them."""
    if not unrecorded:
        return
    known, graph = set(parameters), Graph(roots)
    used = Graph(x for x in unrecorded if x.grad_fn or x in known).leaves
    functions = [node for node in range(len(graph.nodes)) if not graph.operation(node)]
    given = set(graph.leads_to(functions, parameters))
    if hidden := [p for p in parameters if id(p) in used and p not in given]:
        raise ValueError(
            f"a parameter of shape {tuple(hidden[0].shape)} is used where autograd cannot see it, "
            "so it would never move: give checkpoint use_reentrant=False, pass it to the "
            "autograd.Function as an argument, or freeze it"
        )


def require_fresh(
    roots: Sequence[Tensor], again: Sequence[Tensor], parameters: Sequence[Tensor]
) -> None:
    """Refuse a tensor that two calls share, unless its values follow the parameters' anyway."""
    shared = (node for node in nodes_behind(roots) & nodes_behind(again) if node.next_functions)
    if not (stale := {node for node in shared if operation_of(node) not in VIEWS}):
        return
    graph = Graph(roots)
    if found := graph.leads_to(
        (n for n, node in enumerate(graph.nodes) if node in stale), parameters
    ):
        raise ValueError(
            "a stale graph: the callable has used the same tensors twice, which were computed "
            f"earlier from a parameter of shape {tuple(found[0].shape)} and do not follow it. "
            "Compute them anew inside the callable, or detach() them"
        )
