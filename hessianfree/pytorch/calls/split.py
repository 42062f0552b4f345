"""A scalar loss as outputs and a convex loss of them, which is what a Gauss-Newton step needs."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hessianfree.pytorch import tuning
from hessianfree.pytorch.calls.graph import Graph
from hessianfree.pytorch.calls.terms import Convex, Square, Terms
from hessianfree.pytorch.flat import pulled_back

#: Whether the terms that were found along a path through a graph had the loss's gradient.
Verdicts = dict[Hashable, bool]


class Split(NamedTuple):
    """Its attributes are those of an `Evaluation`. Without outputs, `loss` is all the problem."""

    outputs: list[Tensor]
    leaves: list[Tensor]
    loss: Tensor
    is_sum_of_squares: bool
    #: The loss that it was found in.
    whole: Tensor

    @classmethod
    def of(cls, loss: Tensor, terms: Terms | None) -> "Split":
        """Squares alone become residuals. Other terms become their quadratic model."""
        if terms is None:
            return cls([], [], loss, False, loss)
        tensors = [square.tensor for square in terms.squares] + [
            term.tensor for term in terms.others
        ]
        # A penalty reads the parameters directly, unless there is nothing else.
        has_direct = len({tensor.is_leaf and tensor.requires_grad for tensor in tensors}) > 1
        if not terms.others and not has_direct:
            residuals = [_residuals(square) for square in terms.squares]
            return cls(residuals, [], loss.detach(), True, loss)
        found, model = _all_convex(terms), loss.detach()
        outputs = dict.fromkeys(t.tensor for t in found if not (has_direct and t.tensor.is_leaf))
        leaves = {output: torch.zeros_like(output, requires_grad=True) for output in outputs}
        for term in found:
            tensor = term.tensor
            model = model + _modelled(
                term, leaves[tensor] if tensor in leaves else tensor - tensor.detach()
            )
        return cls(list(outputs), list(leaves.values()), model, False, loss)


def is_sound(terms: Terms, loss: Tensor, parameters: Sequence[Tensor], verdicts: Verdicts) -> bool:
    """Whether autograd bears them out. A hook, for one, does not show in a graph."""
    if not all(_cancel(pair, _opposed(pair[0]), parameters) for pair in terms.twins):
        return False
    if (path := tuple(terms.path)) not in verdicts:
        found = _all_convex(terms)
        tensors = [loss, *(term.tensor for term in found)]
        cotangents = [-torch.ones_like(loss), *(term.gradient for term in found)]
        verdicts[path] = _cancel(tensors, cotangents, parameters)
    return verdicts[path]


def _residuals(square: Square) -> Tensor:
    with torch._C.DisableTorchFunction():  # to a trace, the weights are an input
        scales = (2 * square.weights).sqrt()
    return square.difference() * scales


def _all_convex(terms: Terms) -> list[Convex]:
    found = []
    for square in terms.squares:
        tensor, curvature = square.difference(), 2 * square.weights
        found.append(Convex(tensor, curvature * tensor.detach(), curvature))
    return found + terms.others


def _modelled(term: Convex, change: Tensor) -> Tensor:
    """The term's change, to second order."""
    slope = (term.gradient.conj() * change).real.sum()
    if term.axes:  # a softmax ignores a change that all logits share
        total = term.curvature.sum(term.axes, keepdim=True)
        chances = torch.where(total > 0, term.curvature / total, 0)
        change = change - (chances * change).sum(term.axes, keepdim=True)
    squares = (change.conj() * change).real if change.is_complex() else change.square()
    return slope + (term.curvature * squares).sum() / 2


def _opposed(like: Tensor) -> list[Tensor]:
    return [noise := _noise(like), -noise]


def _noise(like: Tensor) -> Tensor:
    return torch.empty_like(like).normal_(generator=torch.Generator(like.device).manual_seed(0))


def _cancel(
    tensors: Sequence[Tensor], cotangents: Sequence[Tensor], parameters: Sequence[Tensor]
) -> bool:
    """Whether their gradients sum to no more than rounding. It is sized with random factors."""
    like = tensors[0].new_empty(0, dtype=torch.float64)

    def size(factors: Sequence[Tensor]) -> Tensor:
        vector = torch.cat([tensor.flatten().to(factors[0].device) for tensor in tensors])
        cotangent = torch.cat([factor.flatten().to(vector) for factor in factors])
        return pulled_back(vector, parameters, cotangent, like).norm()

    scattered = [0 * cotangents[0], *(each * _noise(each) for each in cotangents[1:])]
    usual = size(scattered) + size([0 * cotangents[0], *cotangents[1:]])
    mismatch = max(map(tuning.JACOBIAN.mismatch, Graph(tensors).dtypes()))
    return not size(cotangents) > mismatch * usual
