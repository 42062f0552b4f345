"""Letting a recorded kernel start while the one before it still runs.

CUDA calls this a programmatic dependent launch, and has it from Hopper on. It hides a part of the
time between launches. The kernel must itself wait: see ``follow_earlier_work`` in ``common.cuh``.
"""

from typing import Any

from hessianfree.gpu.driver.libraries import cuda, succeeded, with_edge_data

LEAST_CAPABILITY = 9, 0
_ONCE_ALL_BLOCKS_ALLOW_IT = 1  # CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC


def let_next_start_early(stream: Any) -> None:
    """Mark the stream's next launch, if that is being recorded and follows one kernel alone."""
    bindings = cuda().bindings
    status, _, _, earlier, *_ = succeeded(with_edge_data("cuStreamGetCaptureInfo")(stream.handle))
    if (
        status != bindings.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
        or len(earlier) != 1
    ):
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
