"""K-FAC for a PyTorch model, whose layers are found in autograd's graph."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hessianfree.backend import Precision
from hessianfree.curvature.inverse import diagonal_blocks
from hessianfree.curvature.kfac import KFACFactors, KFACSettings, LayerFactors
from hessianfree.curvature.kfac_inverse import KFACInverse
from hessianfree.optimizers.preconditioners import Point, Preconditioner
from hessianfree.pytorch import tuning
from hessianfree.pytorch.backend import TorchMatrices
from hessianfree.pytorch.calls.graph import Graph
from hessianfree.pytorch.calls.problem import Problem, WholeProblem
from hessianfree.pytorch.derivatives.linearization import Linearization, WholeLinearization
from hessianfree.pytorch.derivatives.sites import Site, sites_at
from hessianfree.pytorch.flat import joined, joined_gradients
from hessianfree.pytorch.layout import Layer, Layout


class TorchKFAC(Preconditioner[Any]):
    """Factors of one batch for linear, convolutional and embedding layers, and a diagonal.

    Attributes
    ----------
    diagonal : Tensor
        An estimate of that of G, before any scaling.
    factors : KFACFactors
        Those of the layers in a `Layout` that the graph has shown a use of.
    """

    backend: TorchMatrices

    def __init__(self, problem: WholeProblem, linear: WholeLinearization, seed: int) -> None:
        super().__init__(TorchMatrices(linear.dtype, linear.device), linear.size)
        layout = Layout(problem.parameters)
        counts = linear.sum(partial(_count_uses, layout)).tolist()
        self._layers = list(compress(layout.layers, counts))
        self._order = layout.order(linear.device)
        settings = KFACSettings(largest_side=tuning.LAYERS.largest_side)
        self.factors = KFACFactors(self.backend, settings)
        self.factors.allocate([(layer.block,) for layer in self._layers], [])
        self.factors.weight = tuning.LAYERS.samples
        self.diagonal = linear.sum(partial(self._sample, layout, seed))
        for factor in self.factors.sums:
            linear.all_reduce(factor)

    def _sample(self, layout: Layout, seed: int, part: Linearization) -> Tensor:
        """Add a part of the batch to the factors, and return its share of the diagonal."""
        problem, samples = part.problem, tuning.LAYERS.samples
        graph, uses = problem.graph, list(_uses(problem, layout))
        diagonal = torch.zeros_like(problem.weights, dtype=torch.float64)
        with torch.enable_grad():
            outputs = joined([*problem.start.outputs, *problem.direct], problem.weights)
        ends = [graph.gradient_edge((site.node, 0)) for _, site, _ in uses]
        for product in part.hessian_times(part.signs(samples, seed)):
            cotangent = product.sign() * product.abs().sqrt()  # as for `sampled_diagonal`
            found = torch.autograd.grad(
                outputs, [*ends, *problem.parameters], cotangent, True, allow_unused=True
            )
            whole = joined_gradients(found[len(ends) :], problem.parameters, diagonal)
            diagonal.addcmul_(whole, whole, value=1 / samples)
            for (layer, site, is_transposed), gradient in zip(uses, found, strict=False):
                _add(self.factors.layers[layer.block,], graph, site, is_transposed, gradient)
        return diagonal

    def rescale(self, units: Tensor) -> Tensor:
        """Stand for ``diag(u) G diag(u)``, and return that u. It is called once.

        The factors can only follow units that an input's weights share, so those take their least.
        """
        ordered = units[self._order]
        for layer in self._layers:
            matrix = layer.block.whole(ordered)
            least = matrix.where(matrix > 0, torch.inf).amin(1, keepdim=True).nan_to_num(posinf=0)
            matrix.copy_(least * (matrix > 0))
            for span, square in diagonal_blocks(self.factors.layers[layer.block,].inputs):
                square.mul_(least[span]).mul_(least[span].T)
        units = torch.empty_like(units).index_copy_(0, self._order, ordered)
        self._scaled = (self.diagonal * units * units)[self._order].to(units.dtype)
        self._inverse = KFACInverse(self.factors)
        return units

    def fit(self, point: Point[Any], shift: float) -> None:
        self._shift = shift
        self._inverse.start(point.objective, point.precision, shift)
        self._inverse.finish()

    def apply(self, residual: Tensor, out: Tensor) -> None:
        ordered = residual[self._order]
        product = ordered / (self._scaled + self._shift)
        self._inverse.apply(ordered, product, Precision.FULL)
        out.index_copy_(0, self._order, product)

    def replay_key(self) -> None:
        return None


def has_layers(problem: Problem) -> bool:
    """Whether most weights are in layers that the graph shows, and so can have factors."""
    layout = Layout(problem.parameters)
    blocks = {layer.block for layer, _, _ in _uses(problem, layout)}
    return 2 * sum(block.stop - block.start for block in blocks) >= layout.size


def _count_uses(layout: Layout, part: Linearization) -> Tensor:
    used = Counter(layer for layer, _, _ in _uses(part.problem, layout))
    return torch.tensor([used[layer] for layer in layout.layers], device=part.device)


def _uses(problem: Problem, layout: Layout) -> Iterator[tuple[Layer, Site, bool]]:
    """Where the layers' weights are operands, and whether as their transposes."""
    graph = problem.graph
    layers = {graph.leaves.get(id(problem.parameters[each.weight])): each for each in layout.layers}
    for number, node in enumerate(graph.nodes):
        operation, sites = graph.operation(number), []
        if operation in ("Mm", "Addmm", "Mv", "Addmv"):
            sites = [site for site in sites_at(graph, number) if site.side is not None]
        elif operation == "Embedding":
            sites = [Site(number, 0, None)]
        elif operation == "Convolution" and node._saved_groups == 1 and not node._saved_transposed:
            sites = [Site(number, 1, None)]
        for site in sites:
            edge, is_transposed = graph.operands[number][site.operand], False
            while edge and graph.operation(edge[0]) in ("T", "ToCopy"):
                is_transposed ^= graph.operation(edge[0]) == "T"
                edge = graph.operands[edge[0]][0]
            if edge and (layer := layers.get(edge[0])) and layer.block.cols == graph.shape(edge)[0]:
                yield layer, site, is_transposed


def _add(factors: LayerFactors, graph: Graph, site: Site, is_transposed: bool, d: Tensor) -> None:
    """Add one use of a layer, whose result has the gradient `d`."""
    node, operation, like = graph.nodes[site.node], graph.operation(site.node), factors.inputs
    stands_for = 1.0
    if operation == "Embedding":  # the table's rows are the units, and each is used alone
        inputs, rows = d.reshape(-1, d.shape[-1]).to(like), node._saved_indices.flatten().long()
        places = rows, rows % factors.gradients.shape[1]
        weights = inputs.square().sum(1)
        factors.gradients.index_put_(places, weights, accumulate=True)
        sides = [(factors.inputs, _with_ones(inputs, len(factors.inputs)))]
    else:
        if operation == "Convolution":
            count = max(1, tuning.LAYERS.most_patches // d[0, 0].numel())
            inputs, stands_for = _patches(node, count), max(1, len(d) / count)
            gradients = d[:count].movedim(1, -1).flatten(0, -2)
        else:
            gradients, inputs = site.factors(graph, d)[:: -1 if is_transposed else 1]
        inputs, gradients = _with_ones(inputs.to(like), len(factors.inputs)), gradients.to(like)
        weighted = inputs * gradients.norm(dim=1, keepdim=True)
        sides = [(factors.inputs, weighted), (factors.gradients, gradients)]
    for factor, values in sides:
        for span, square in diagonal_blocks(factor):
            square.addmm_(values[:, span].T, values[:, span], alpha=stands_for)


def _with_ones(inputs: Tensor, width: int) -> Tensor:
    """A bias reads an input of 1."""
    return functional.pad(inputs, (0, width - inputs.shape[1]), value=1)


def _patches(node: Any, count: int) -> Tensor:
    """What a convolution reads of its first examples, with a row for each place of the kernel."""
    padding = [side for side in reversed(node._saved_padding) for _ in range(2)]
    patches = functional.pad(node._saved_input[:count].detach(), padding)
    kernel = node._saved_weight.shape[2:]
    axes = zip(kernel, node._saved_stride, node._saved_dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(axes, 2):
        patches = patches.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return patches.movedim(1, 1 + len(kernel)).flatten(0, len(kernel)).flatten(1)
