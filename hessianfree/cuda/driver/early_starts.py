"""Letting a kernel of a CUDA graph start while the one before it still runs.

CUDA calls this a programmatic dependent launch, and has it from Hopper on. It hides a part of the
time between launches. The kernel must itself wait: see ``follow_earlier_work`` in ``common.cuh``.
"""

from typing import Any

from hessianfree.cuda.driver.libraries import cuda, has_edge_data, succeeded, with_edge_data

_LEAST_CAPABILITY = 9, 0
_ONCE_ALL_BLOCKS_ALLOW_IT = 1  # CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC


def are_possible(capability: tuple[int, int]) -> bool:
    """Whether both the card and the driver have them."""
    return capability >= _LEAST_CAPABILITY and has_edge_data()


def let_next_start_early(stream: Any) -> None:
    """Mark the next launch of a stream that is being captured, if it follows one kernel alone."""
    bindings = cuda().bindings
    _, _, _, earlier, *_ = succeeded(with_edge_data("cuStreamGetCaptureInfo")(stream.handle))
    if len(earlier) != 1:
        return
    node = bindings.CUgraphNode(int(earlier[0]))  # a copy, because the driver reuses that list
    (kind,) = succeeded(bindings.cuGraphNodeGetType(node))
    if kind != bindings.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
        return
    edge = bindings.CUgraphEdgeData()
    edge.from_port = _ONCE_ALL_BLOCKS_ALLOW_IT
    edge.type = bindings.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
    replace = bindings.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
    update = with_edge_data("cuStreamUpdateCaptureDependencies")
    succeeded(update(stream.handle, [node], [edge], 1, replace))
