"""Turning a graph's memsets into kernels.

A memset between two kernels leaves the device idle for about 7 µs, where a kernel would take 2.
cuBLAS puts one before each large TF32 product, so they can only be removed after the capture.
"""

from collections.abc import Callable
from typing import Any

from hessianfree.cuda.driver.libraries import cuda, succeeded, with_edge_data


def replace_memsets(graph: Any, capture_clearing: Callable[[int, int], Any]) -> None:
    """Replace those that write zeros.

    ``capture_clearing(address, bytes)`` returns a graph of one kernel that does so, or None.
    """
    bindings = cuda().bindings
    nodes, types = _listed(bindings.cuGraphGetNodes, graph), bindings.CUgraphNodeType
    kinds = [succeeded(bindings.cuGraphNodeGetType(node))[0] for node in nodes]
    if types.CU_GRAPH_NODE_TYPE_MEM_ALLOC in kinds:  # such a graph cannot lose a node
        return
    for node, kind in zip(nodes, kinds, strict=True):
        if kind != types.CU_GRAPH_NODE_TYPE_MEMSET:
            continue
        (memset,) = succeeded(bindings.cuGraphMemsetNodeGetParams(node))
        if memset.value or memset.height > 1:
            continue
        clearing = capture_clearing(int(memset.dst), memset.width * memset.elementSize)
        if clearing is not None:
            try:
                (kernel,) = _listed(bindings.cuGraphGetNodes, clearing)
                _replace(graph, node, *succeeded(bindings.cuGraphKernelNodeGetParams(kernel)))
            finally:
                bindings.cuGraphDestroy(clearing)


def _replace(graph: Any, node: Any, launch: Any) -> None:
    bindings = cuda().bindings
    before = _listed(bindings.cuGraphNodeGetDependencies, node)
    after = _listed(bindings.cuGraphNodeGetDependentNodes, node)
    (kernel,) = succeeded(bindings.cuGraphAddKernelNode(graph, before or None, len(before), launch))
    for later in after:
        succeeded(with_edge_data("cuGraphAddDependencies")(graph, [kernel], [later], None, 1))
    succeeded(bindings.cuGraphDestroyNode(node))


def _listed(query: Callable[..., Any], of: Any) -> list[Any]:
    """The nodes that a query finds. Asked for none, it only counts them."""
    count = succeeded(query(of, 0))[-1]
    return list(succeeded(query(of, count))[0]) if count else []
