"""Stands in for the graph, event, pointer and occupancy functions of `cuda.bindings.driver`."""

from functools import partial, wraps
from types import SimpleNamespace

from tests.emulator.driver import Event, default_stream_barrier, module_from_buffer
from tests.emulator.machine import KERNEL, MEMSET, DriverError, Node, Queue, machine

CUstreamCaptureMode = SimpleNamespace(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL=1)
CUgraphNodeType = SimpleNamespace(
    CU_GRAPH_NODE_TYPE_KERNEL=KERNEL,
    CU_GRAPH_NODE_TYPE_MEMSET=MEMSET,
    CU_GRAPH_NODE_TYPE_MEM_ALLOC=10,
)
CUgraphDependencyType = SimpleNamespace(CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC=1)
CUstreamUpdateCaptureDependencies_flags = SimpleNamespace(CU_STREAM_SET_CAPTURE_DEPENDENCIES=1)
CUfunction_attribute = SimpleNamespace(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=8)
CUgraphEdgeData = CUlaunchConfig = SimpleNamespace
CUevent_flags = SimpleNamespace(CU_EVENT_DISABLE_TIMING=2)
CUpointer_attribute = SimpleNamespace(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL=9)
SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, UNJOINED = 0, 1, 2, 904
DEFAULT_STREAM = 1


class Capture:
    """A queue for each stream that takes part. Its work holds its arguments by value."""

    def __init__(self, origin):
        self.origin = origin
        self.queues = {origin: Queue()}
        self.joined = {}

    def queue_of(self, stream):
        if stream not in self.queues:
            raise DriverError("work on a stream that is not part of the capture")
        return self.queues[stream]

    def admit(self, stream, awaited, position):
        if awaited not in self.queues.values():
            raise DriverError("a capture cannot wait for work from before it")
        self.queues.setdefault(stream, Queue())
        if stream is self.origin:
            self.joined[awaited] = position

    def is_joined(self):
        sides = (queue for stream, queue in self.queues.items() if stream is not self.origin)
        return all(self.joined.get(queue) == queue.submitted for queue in sides)


def cuStreamBeginCapture(handle, mode):
    machine.refuse_in_capture("another capture")
    machine.counts["captures"] += 1
    machine.capture = Capture(machine.streams[handle])
    return (SUCCESS,)


def cuStreamEndCapture(handle):
    capture, machine.capture = machine.capture, None
    return SUCCESS if capture.is_joined() else UNJOINED, capture


def cuGraphInstantiate(capture, flags):
    work = {queue: list(queue.queue) for queue in capture.queues.values()}
    return SUCCESS, partial(_replay, work, capture.queues[capture.origin])


def _replay(work, origin):
    for queue, items in work.items():
        queue.queue.clear()
        queue.queue.extend(items)
        queue.completed = 0
    origin.run()


def cuGraphLaunch(executable, handle):
    machine.refuse_in_capture("a graph launch")
    machine.counts["graph launches"] += 1
    machine.streams[handle].enqueue(executable)
    return (SUCCESS,)


def cuGraphDestroy(graph):
    return (SUCCESS,)


cuGraphExecDestroy = cuEventDestroy = cuModuleUnload = cuGraphDestroy


def cuPointerGetAttribute(attribute, address):
    return (SUCCESS, machine.card_of(address)) if address else (INVALID_VALUE, None)


def cuModuleLoadData(cubin):
    return SUCCESS, module_from_buffer(cubin)


def cuModuleGetFunction(module, name):
    return SUCCESS, module.get_function(name.decode())


def cuFuncSetAttribute(function, attribute, value):
    function.most_shared_bytes = value
    return (SUCCESS if value <= machine.shared_bytes else INVALID_VALUE,)


def cuOccupancyMaxPotentialClusterSize(function, launch):
    if not machine.largest_cluster or launch.sharedMemBytes > function.most_shared_bytes:
        return INVALID_VALUE, None
    return SUCCESS, function.cluster or machine.largest_cluster


def cuEventCreate(flags):
    return SUCCESS, Event(flags)


def cuEventRecord(event, handle):
    if handle == DEFAULT_STREAM:
        default_stream_barrier()
    else:
        event.record(machine.streams[handle])
    return (SUCCESS,)


def cuStreamWaitEvent(handle, event, flags):
    if handle == DEFAULT_STREAM:
        event.queue.run(event.position)
    else:
        machine.streams[handle].wait_for_event(event)
    return (SUCCESS,)


def _nodes(*queues):
    shown = queues if machine.shows_nodes else []
    return [work for queue in shown for work in queue.queue if isinstance(work, Node)]


def cuGraphGetNodes(graph, count):
    nodes = _nodes(*graph.queues.values())
    return SUCCESS, nodes[:count], len(nodes)


def CUgraphNode(handle):
    return next(node for node in _nodes(*machine.capture.queues.values()) if int(node) == handle)


def cuGraphNodeGetType(node):
    return SUCCESS, node.kind


def cuGraphMemsetNodeGetParams(node):
    return SUCCESS, node


cuGraphKernelNodeGetParams = cuGraphMemsetNodeGetParams

# Queues stand for the edges, so an added node takes the place of the next one that is destroyed.
_added = []


def cuGraphAddKernelNode(graph, before, count, launch):
    _added.append(launch)
    return SUCCESS, launch


def cuGraphDestroyNode(node):
    machine.counts["replaced nodes"] += 1
    vars(node).update(vars(_added.pop()))
    return (SUCCESS,)


def _with_edge_data(function):
    """cuda-bindings 13 always has it, and finds out at the call whether the driver does."""

    @wraps(function)
    def call(*arguments):
        if machine.driver < (12, 3):
            raise RuntimeError(f'Function "{function.__name__}" not found')
        return function(*arguments)

    return call


@_with_edge_data
def cuGraphNodeGetDependencies(node, count):
    return SUCCESS, [], [], 0


cuGraphNodeGetDependentNodes = cuGraphNodeGetDependencies


@_with_edge_data
def cuStreamGetCaptureInfo(handle):
    machine.counts["capture queries"] += 1
    capture = machine.capture
    last = _nodes(capture.queue_of(machine.streams[handle]))[-1:] if capture else []
    return SUCCESS, int(capture is not None), 0, capture, last, [], len(last)


@_with_edge_data
def cuStreamUpdateCaptureDependencies(handle, nodes, edges, count, flags):
    machine.counts["early starts"] += 1
    return (SUCCESS if machine.capability >= (9, 0) else INVALID_VALUE,)
