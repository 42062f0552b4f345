"""Reading a loss as a sum of convex terms, from autograd's graph.

The loss's derivative is passed down through sums and scalings, and so arrives at each square or
other convex operation as that operation's weights.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hessianfree.pytorch import tuning
from hessianfree.pytorch.calls.graph import VIEWS, operation_of

_LINEAR = VIEWS | {"Add", "Sub", "Rsub", "Neg", "Sum", "Nansum", "Mean", "Cumsum", "Trace"}
_LINEAR |= {"Stack", "Cat", "Repeat", "Clone", "ToCopy", "Copy", "CopySlices", "Tril", "Triu"}
_LINEAR |= {"Index", "IndexPut", "IndexSelect", "Gather", "MaskedSelect", "MaskedFill", "Where"}
_LINEAR |= {"NllLoss", "NllLoss2D", "Flip", "Roll", "ConstantPadNd"}
# The names under which autograd saves the two factors.
_PRODUCTS = {"Mul": "other", "Dot": "tensor", "Mv": "vec", "Mm": "mat2", "Bmm": "mat2"}
# Such a function lies below its tangent, so whatever lowers the tangent lowers it too.
_CONCAVE = {"Sqrt", "Log", "Log2", "Log10", "Log1P"}
_ELEMENTWISE = {"HuberLoss", "SmoothL1Loss", "SoftMarginLoss", "BinaryCrossEntropyWithLogits"}
_ELEMENTWISE |= {"Softplus", "LogSigmoid"}
_NORMS = {"LinalgVectorNorm", "Norm", "Dist"}

#: A tensor in a graph: the node that made it, and which of its results it is.
_Edge = tuple[Any, int]


class NotConvexError(Exception):
    """The loss is no sum of terms that are known to be convex."""


class Square(NamedTuple):
    """``(weights * abs(tensor - target) ** 2).sum()``."""

    tensor: Tensor
    weights: Tensor
    target: Tensor | None = None

    def difference(self) -> Tensor:
        """What is squared."""
        return self.tensor if self.target is None else self.tensor - self.target


class Convex(NamedTuple):
    """Any other term, by its derivatives at a tensor."""

    tensor: Tensor
    gradient: Tensor
    #: The diagonal of the Hessian; or for a softmax, its scale times the probabilities.
    curvature: Tensor
    #: Those that a softmax sums over.
    axes: tuple[int, ...] = ()


class Terms:
    """Those of a loss, but for constants.

    Attributes
    ----------
    squares : list of Square
    others : list of Convex
    is_reweighted : bool
        Whether some only touch the loss from above, as in iteratively reweighted least squares.
    path : list of type
        The kinds of node that have been read.
    twins : list of tuple of Tensor
        Factors with equal values that count as a square. Their derivatives are yet to be compared.

    Raises
    ------
    NotConvexError
    """

    def __init__(self, loss: Tensor, parameters: Sequence[Tensor]) -> None:
        self.squares: list[Square] = []
        self.others: list[Convex] = []
        self.is_reweighted = False
        self.path: list[type] = []
        self.twins: list[tuple[Tensor, Tensor]] = []
        self._parameters = {id(parameter) for parameter in parameters}
        self._weights: dict[Any, dict[int, Tensor]] = {}
        self._waiting: list[tuple[int, int, Any]] = []
        self._stops: dict[_Edge, Tensor] = {}
        self._send(_edge_of(loss), torch.ones_like(loss))
        with torch.no_grad():
            while self._waiting:
                *_, node = heapq.heappop(self._waiting)
                self._read(node, self._weights.pop(node))
        if not self.squares and not any(term.curvature.ndim for term in self.others):
            raise NotConvexError

    def _send(self, edge: _Edge, weights: Tensor) -> None:
        node, result = edge
        if node not in self._weights:  # later nodes come first, so each is read once
            order = 0 if hasattr(node, "variable") else -node._sequence_nr()
            heapq.heappush(self._waiting, (order, id(node), node))
        weights, arrived = _fitted(weights, edge), self._weights.setdefault(node, {})
        arrived[result] = arrived[result] + weights if result in arrived else weights

    def _read(self, node: Any, arrived: dict[int, Tensor]) -> None:
        self.path.append(type(node))
        for result in list(arrived):
            tensor = self._stops.get((node, result), getattr(node, "variable", None))
            if tensor is not None:  # it enters the loss linearly too
                self.others.append(Convex(tensor, w := arrived.pop(result), w.new_zeros(())))
        if not arrived:
            return
        if self._is_passable(node, arrived):
            slopes = node(*(arrived.get(i) for i in range(len(node._input_metadata))))
            slopes = slopes if isinstance(slopes, tuple) else (slopes,)
            for edge, slope in zip(node.next_functions, slopes, strict=True):
                if edge[0] is not None and slope is not None:
                    self._send(edge, slope)
        elif self._follows_parameters(node):
            if 0 not in arrived or arrived[0].is_complex():
                raise NotConvexError
            self._read_term(node, arrived[0])

    def _is_passable(self, node: Any, arrived: dict[int, Tensor]) -> bool:
        operation = operation_of(node)
        if operation in _PRODUCTS or operation == "Div":
            return self._scaled_operand(node) is not None
        if operation in _CONCAVE or 0 < _exponent(node) < 1:
            is_concave = _are_weights(arrived[0])
            self.is_reweighted |= is_concave
            return is_concave
        return operation in _LINEAR or _exponent(node) == 1

    def _read_term(self, node: Any, weights: Tensor) -> None:
        operation, (first, *others) = operation_of(node), node.next_functions
        if operation == "MseLoss":
            share = 1 / max(1, node._saved_self.numel()) if node._saved_reduction == 1 else 1
            self._add_square(node._saved_self, weights * share, node._saved_target)
        elif operation in _PRODUCTS:
            self._read_product(node, weights)
        elif any(self._follows_parameters(other) for other, _ in others):
            raise NotConvexError
        elif _exponent(node) == 2:
            self._read_square(node._saved_self, weights)
        elif operation == "Abs" or (operation in _NORMS - {"Dist"} and _order(node) == 1):
            self._read_absolute(node._saved_self, _spread(node, weights))
        elif operation in _NORMS and _order(node) == 2:  # the tangent of a square root
            norms, self.is_reweighted = node._saved_result, True
            self._read_norm(node, torch.where(norms > 0, weights / (2 * norms), 0))
        elif operation == "LogSoftmax":
            self._read_softmax(node._saved_result, weights, node._saved_dim)
        elif operation == "Log" and operation_of(first[0]) == "Softmax":
            with torch.enable_grad():
                self._read_softmax(node._saved_self.log(), weights, first[0]._saved_dim)
        elif operation == "Logsumexp":
            gradient = node(weights)
            self._add(node._saved_self, gradient, gradient, tuple(map(_signed, node._saved_dim)))
        elif operation == "BinaryCrossEntropy":
            self._read_probabilities(node, weights)
        elif operation in _ELEMENTWISE:
            with torch.enable_grad():
                gradient = _first(node(weights))
                (curvature,) = torch.autograd.grad(gradient.sum(), node._saved_self)
            self._add(node._saved_self, gradient.detach(), curvature)
        elif weights.any():
            raise NotConvexError

    def _read_square(self, tensor: Tensor, weights: Tensor) -> None:
        """A norm that is squared stands for its entries, and not for one residual."""
        for (node, _), scale in self._multiples(tensor):
            operation = operation_of(node)
            if operation == "Sqrt" or _exponent(node) == 0.5:
                return self._send(node.next_functions[0], weights * scale**2)
            if operation == "Abs" or (operation in _NORMS and _order(node) == 2):
                return self._read_norm(node, _fitted(weights * scale**2, (node, 0)))
        self._add_square(tensor, weights)

    def _read_norm(self, node: Any, weights: Tensor) -> None:
        target = getattr(node, "_saved_other", None)
        self._add_square(node._saved_self, _spread(node, weights), target)

    def _read_product(self, node: Any, weights: Tensor) -> None:
        """It is a square if one factor is a multiple of the other, as in ``w * r * r``."""
        operation = operation_of(node)
        left, right = node._saved_self, getattr(node, "_saved_" + _PRODUCTS[operation])
        is_inner = left.numel() == right.numel() == weights.numel() * math.prod(left.shape[-1:])
        if left.is_complex() or not (operation == "Mul" or is_inner):
            raise NotConvexError
        readings = [
            (edge == _edge_of(other), one, scale, other)
            for one, other in [(left, right), (right, left)]
            for edge, scale in self._multiples(one)
        ]
        for is_shown, one, scale, other in sorted(readings, key=lambda each: not each[0]):
            with torch.enable_grad():
                other = other if operation == "Mul" else other.reshape(one.shape)
                is_square = is_shown or self._are_twins(one, scale * other)
            if is_square:
                return self._read_square(other, _fitted(weights * scale, _edge_of(other)))
        raise NotConvexError

    def _are_twins(self, one: Tensor, other: Tensor) -> bool:
        """Whether they may be one thing that has been computed twice."""
        rounding = 8 * torch.finfo(one.dtype).eps
        if one.shape != other.shape or not torch.allclose(one, other.to(one), rounding, 0):
            return False
        self.twins.append((one, other))
        return True

    def _read_absolute(self, tensor: Tensor, weights: Tensor) -> None:
        """It gets the curvature of the parabola that touches it from above."""
        sizes, self.is_reweighted = tensor.abs(), True
        floor = tuning.SPLIT.least_size * sizes.mean()
        curvature = torch.where(floor > 0, weights / sizes.clamp(min=floor), 0)
        self._add(tensor, weights * tensor.sgn(), curvature)

    def _read_softmax(self, logs: Tensor, weights: Tensor, axis: int) -> None:
        """Log-probabilities are logits too, and the only ones that autograd has kept."""
        curvature = -weights.sum(axis := _signed(axis), keepdim=True) * logs.detach().exp()
        self._add(logs, weights + curvature, curvature, (axis,))

    def _read_probabilities(self, node: Any, weights: Tensor) -> None:
        """Fisher's information is the curvature that their logits would have."""
        chances, own = node._saved_self, node._saved_weight
        share = 1 / chances.numel() if node._saved_reduction == 1 else 1
        variances = (chances * (1 - chances)).clamp(min=1e-12)  # as in PyTorch's own derivative
        curvature = weights * share * (1 if own is None else own) / variances
        self._add(chances, _first(node(weights)), curvature)

    def _add_square(self, tensor: Tensor, weights: Tensor, target: Tensor | None = None) -> None:
        if not _are_weights(weights):
            raise NotConvexError
        self.squares.append(Square(tensor, weights, target))

    def _add(
        self, tensor: Tensor, gradient: Tensor, curvature: Tensor, axes: tuple[int, ...] = ()
    ) -> None:
        if tensor.is_complex() or not _are_weights(curvature):
            raise NotConvexError
        self.others.append(Convex(tensor, gradient, torch.atleast_1d(curvature), axes))
        self._stops[_edge_of(tensor)] = tensor

    def _multiples(self, tensor: Tensor) -> Iterator[tuple[_Edge, Any]]:
        """What a tensor is a constant multiple of, and by how much. The first is itself."""
        edge, scale = _edge_of(tensor), 1.0
        while True:
            yield edge, scale
            node = edge[0]
            if operation_of(node) not in ("Mul", "Div"):
                return
            if (place := self._scaled_operand(node)) is None:
                return
            edge, result = node.next_functions[place], node._input_metadata[0]
            slopes = node(torch.ones(result.shape, dtype=result.dtype, device=result.device))
            scale = scale * (slopes[place] if isinstance(slopes, tuple) else slopes)

    def _scaled_operand(self, node: Any) -> int | None:
        """Which operand a product or a quotient is linear in, if the other one is a constant."""
        places = [place for place, (each, _) in enumerate(node.next_functions) if each is not None]
        if len(places) > 1:
            places = [p for p in places if self._follows_parameters(node.next_functions[p][0])]
        is_divisor = places == [1] and operation_of(node) == "Div"
        return places[0] if len(places) == 1 and not is_divisor else None

    def _follows_parameters(self, node: Any) -> bool:
        """A graph may lead only to a net's inputs, or to another optimizer's parameters."""
        waiting, seen = [node], {None}
        while waiting:
            if (node := waiting.pop()) not in seen:
                if id(getattr(node, "variable", None)) in self._parameters:
                    return True
                seen.add(node)
                waiting += (operand for operand, _ in node.next_functions)
        return False


def _edge_of(tensor: Tensor) -> _Edge:
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    return torch.autograd.graph.get_gradient_edge(tensor).node, 0


def _fitted(weights: Tensor, edge: _Edge) -> Tensor:
    """A node leaves it to autograd's engine to undo broadcasts and changes of type."""
    like = edge[0]._input_metadata[edge[1]]
    if weights.shape != (shape := tuple(like.shape)):
        weights = weights.expand(torch.broadcast_shapes(weights.shape, shape)).sum_to_size(shape)
    if weights.dtype != like.dtype:
        weights = (weights if like.dtype.is_complex else weights.real).to(like.dtype)
    return weights


def _spread(node: Any, weights: Tensor) -> Tensor:
    """The weights of a norm's results, in a shape that broadcasts to its entries."""
    if weights.ndim and getattr(node, "_saved_dim", None) and not node._saved_keepdim:
        for axis in sorted(_signed(axis) % node._saved_self.ndim for axis in node._saved_dim):
            weights = weights.unsqueeze(axis)
    return weights


def _are_weights(values: Tensor) -> bool:
    return not values.is_complex() and bool(((values >= 0) & (values < torch.inf)).all())


def _exponent(node: Any) -> float:
    """That of a power, if it is one real number."""
    if operation_of(node) != "Pow" or any(each for each, _ in node.next_functions[1:]):
        return torch.nan
    exponent = node._saved_exponent
    if isinstance(exponent, Tensor):
        exponent = exponent.item() if not (exponent.ndim or exponent.requires_grad) else None
    return exponent if isinstance(exponent, int | float) else torch.nan


def _order(node: Any) -> float:
    return node._saved_ord if hasattr(node, "_saved_ord") else node._saved_p


def _signed(axis: int) -> int:
    """Autograd gives a negative one as an unsigned number."""
    return axis - 2**64 if axis >= 2**63 else axis


def _first(slopes: Any) -> Tensor:
    return slopes[0] if isinstance(slopes, tuple) else slopes
