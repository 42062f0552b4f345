"""Stands in for the graph, event and pointer functions of `cuda.bindings.driver`."""

from functools import partial
from types import SimpleNamespace

from tests.emulator.driver import Event, default_stream_barrier
from tests.emulator.machine import DriverError, Queue, machine

CUstreamCaptureMode = SimpleNamespace(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL=1)
CUgraphNodeType = SimpleNamespace(CU_GRAPH_NODE_TYPE_MEMSET=2, CU_GRAPH_NODE_TYPE_MEM_ALLOC=10)
CUstreamCaptureStatus = SimpleNamespace(CU_STREAM_CAPTURE_STATUS_ACTIVE=1)
CUevent_flags = SimpleNamespace(CU_EVENT_DISABLE_TIMING=2)
CUpointer_attribute = SimpleNamespace(
    CU_POINTER_ATTRIBUTE_DEVICE_POINTER=3, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL=9
)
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


cuGraphExecDestroy = cuEventDestroy = cuGraphDestroy


def cuPointerGetAttribute(attribute, address):
    is_elsewhere = address in machine.on_second_card
    if attribute == CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        return SUCCESS, int(is_elsewhere)
    return (INVALID_VALUE, None) if is_elsewhere else (SUCCESS, address)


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


def cuGraphGetNodes(graph, count):
    return SUCCESS, [], 0


def cuStreamGetCaptureInfo(handle):
    return SUCCESS, int(machine.capture is not None), 0, machine.capture, [], [], 0
