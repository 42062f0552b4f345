"""A graph does the same work in the same order, with kernels for memsets and with early starts."""

from types import SimpleNamespace

import numpy as np
import pytest

from hessianfree.cuda.backend import GpuBackend, runtime
from hessianfree.cuda.driver import early_starts, libraries, memsets
from hessianfree.cuda.driver.device import current_device
from tests.conftest import EMULATED


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_replay_clears_between_its_neighbours(gpu, dtype):
    backend = GpuBackend(dtype)
    first, x, y = (backend.vector(100_003) for _ in range(3))

    def work():
        backend.fill(first, 0)
        backend.fill(x, 2)
        with backend.branch():
            backend.fill(x[1:50_000], 0)
        backend.join()
        backend.combine(1, x, 1, first, y)

    replay, expected = backend.record(work), np.full(100_003, 2)
    expected[1:50_000] = 0
    for _ in range(3):
        backend.fill(first, 7)
        replay()
        np.testing.assert_array_equal(backend.download(y), expected)


def test_a_kernel_clears_whole_elements_only(gpu):
    backend = GpuBackend(np.float32)
    x = backend.to_device(np.ones(6, np.float32))
    context = backend.device.kernels, backend.stream.raw, backend.dtype
    assert runtime._clearing(*context, x.pointer + 2, 8) is None
    assert runtime._clearing(*context, x.pointer, 6) is None
    runtime._clearing(*context, x.pointer + 4, 12)()
    np.testing.assert_array_equal(backend.download(x), [1, 0, 0, 0, 1, 1])


class Bindings:
    """A graph is a dict from nodes to their memset, or None; there is one set of edges."""

    CUgraphNodeType = SimpleNamespace(
        CU_GRAPH_NODE_TYPE_MEMSET="memset", CU_GRAPH_NODE_TYPE_MEM_ALLOC="allocation"
    )

    def __init__(self, graph, edges):
        self.graph, self.edges = graph, edges

    @staticmethod
    def _list(nodes, count):
        return 0, nodes[:count], len(nodes)

    def cuGraphGetNodes(self, graph, count):
        return self._list(list(graph), count)

    def cuGraphNodeGetDependencies(self, node, count):
        return self._list([a for a, b in self.edges if b == node], count)

    def cuGraphNodeGetDependentNodes(self, node, count):
        return self._list([b for a, b in self.edges if a == node], count)

    def cuGraphNodeGetType(self, node):
        return 0, "memset" if self.graph[node] else node

    def cuGraphMemsetNodeGetParams(self, node):
        return 0, self.graph[node]

    def cuGraphKernelNodeGetParams(self, node):
        return 0, node

    def cuGraphAddKernelNode(self, graph, before, count, launch):
        graph[launch] = None
        self.edges |= {(node, launch) for node in before or []}
        return 0, launch

    def cuGraphAddDependencies(self, graph, sources, targets, data, count):
        self.edges |= set(zip(sources, targets, strict=True))
        return (0,)

    def cuGraphDestroyNode(self, node):
        del self.graph[node]
        self.edges = {edge for edge in self.edges if node not in edge}
        return (0,)

    def cuGraphDestroy(self, graph):
        return (0,)


def test_kernels_take_over_the_edges_of_memsets(monkeypatch):
    def memset(dst, value=0, height=1):
        return SimpleNamespace(dst=dst, value=value, height=height, width=2, elementSize=4)

    def capture_clearing(address, count):
        return None if address == 3 else {f"{count} at {address}": None}

    kept = {"ones": memset(4, value=1), "rows": memset(5, height=2), "odd": memset(3)}
    graph = {"a": None, "b": None, "one": memset(1), "two": memset(2)} | kept
    bindings = Bindings(graph, {("a", "one"), ("one", "two"), ("one", "odd"), ("two", "b")})
    for module in memsets, libraries:
        monkeypatch.setattr(module, "cuda", lambda: SimpleNamespace(bindings=bindings))
    graph["allocation"] = None
    memsets.replace_memsets(graph, capture_clearing)
    assert "one" in graph
    del graph["allocation"]
    memsets.replace_memsets(graph, capture_clearing)
    one, two = "8 at 1", "8 at 2"
    assert set(graph) == {"a", "b", one, two, *kept}
    assert bindings.edges == {("a", one), (one, two), (one, "odd"), (two, "b")}


def test_a_kernel_that_starts_early_sees_all_of_the_last_ones_results(gpu):
    backend, size, rounds = GpuBackend(np.float32), 64 if EMULATED else 3_000_000, 20
    one, x = (backend.to_device(np.ones(size, np.float32)) for _ in range(2))
    last = x[size - 4 :]
    total = backend.vector(4)

    def work():
        for _ in range(rounds):
            backend.combine(1, x, 1, one, x)
            backend.combine(1, total, 1, last, total)  # what the last block writes, read at once

    replay = backend.record(work)
    for _ in range(4):
        replay()
    np.testing.assert_array_equal(backend.download(total), sum(range(2, 4 * rounds + 2)))


def test_only_a_waiting_kernel_after_one_kernel_starts_early(gpu, monkeypatch):
    if EMULATED or not early_starts.are_possible(current_device().capability):
        pytest.skip("only a card's driver has the edges")
    bindings, edges = libraries.cuda().bindings, []

    def read_edges(graph, _):
        listed = libraries.with_edge_data("cuGraphGetEdges")
        edges.extend(int(edge.type) for edge in listed(graph, listed(graph, 0)[-1])[3])

    monkeypatch.setattr("hessianfree.cuda.driver.graphs.replace_memsets", read_edges)
    backend = GpuBackend(np.float32)
    x = backend.vector(8)

    def work():
        backend.fill(x, 0)  # a memset
        backend.combine(1, x, 1, x, x)
        backend.fill(x, 1)  # a kernel that does not wait
        backend.combine(1, x, 1, x, x)

    replay = backend.record(work)
    replay()
    replay()
    early = int(bindings.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
    assert sorted(edges) == [0, 0, early]
