"""Products with a Jacobian by backward passes. They serve for any computation."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hessianfree.pytorch import tuning
from hessianfree.pytorch.flat import length, pulled_back


class Passes:
    """The Jacobian of one tensor by others, all seen as vectors of the type of `like`.

    Every product takes a vector, or a matrix with a vector in each row.

    Parameters
    ----------
    output : Tensor or torch.autograd.graph.GradientEdge
    inputs : sequence of Tensor
    like : Tensor
    together : int
        How many vectors may share a pass.
    """

    def __init__(self, output: Any, inputs: Sequence[Tensor], like: Tensor, together: int) -> None:
        self._output, self._inputs, self._like, self.together = output, inputs, like, together
        if not isinstance(output, Tensor):
            output = output.node._input_metadata[output.output_nr]
        self._shape = torch.Size(output.shape)
        self.shape = self._shape.numel(), sum(map(length, inputs))

    def vjp(self, u: Tensor) -> Tensor:
        """``Jᵀ u``."""
        return self._each(self._pulled, u)

    def jvp(self, v: Tensor) -> Tensor:
        """``J v``."""
        cotangent, pulled = self._transposed
        return self._each(lambda row: pulled_back(pulled, [cotangent], row, self._like), v)

    def rows(self, rows: range) -> Tensor:
        """Some rows of J, from a pass for each of them or for each column, whichever are fewer."""
        height, width = self.shape
        # Columns need a second graph, which takes longer to build than a tiny one takes to pass.
        if len(rows) <= max(width, self.together * tuning.JACOBIAN.tiny_share):
            return torch.cat([self.vjp(u) for u in self.basis(rows, height)])
        columns = (self.jvp(v) for v in self.basis(range(width), width))
        return torch.cat([chunk[:, as_slice(rows)] for chunk in columns]).T

    def basis(self, rows: range, side: int) -> Iterator[Tensor]:
        """Some rows of the identity, as many at a time as share a pass."""
        together = self.together  # which a pass that cannot be batched lowers
        for start in range(0, len(rows), together):
            some = rows[start : start + together]
            chunk = self._like.new_zeros(len(some), side)
            chunk[:, as_slice(some)].diagonal().fill_(1)
            yield chunk

    @cached_property
    def _transposed(self) -> tuple[Tensor, Tensor]:
        """A cotangent u, and the graph of ``Jᵀ u``, whose backward pass is a product with J.

        Unlike forward mode, that needs no new call, and lets the call use autograd.
        """
        cotangent = self._like.new_zeros(self.shape[0], requires_grad=True)
        with torch.enable_grad():
            return cotangent, self._pulled(cotangent, differentiable=True)

    def _pulled(self, u: Tensor, differentiable: bool = False) -> Tensor:
        cotangent = u.reshape(self._shape)
        return pulled_back(self._output, self._inputs, cotangent, self._like, differentiable)

    def _each(self, product: Callable[[Tensor], Tensor], vectors: Tensor) -> Tensor:
        if vectors.ndim == 1:
            return product(vectors)
        if min(len(vectors), self.together) > 1:
            size = self.together if len(vectors) > self.together else None
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    return torch.vmap(product, chunk_size=size)(vectors)
            except RuntimeError:  # not every backward can be batched; any other fault will recur
                self.together = 1
        return torch.stack([product(vector) for vector in vectors])


def as_slice(indices: range) -> slice:
    """The same indices, in the form that gives a view of a tensor."""
    return slice(indices.start, indices.stop, indices.step)
