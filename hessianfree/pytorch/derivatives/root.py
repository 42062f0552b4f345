"""A root R of the Gauss-Newton matrix, G = RᵀR. With H = BBᵀ it is BᵀJ."""

import math
from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor

from hessianfree.pytorch import tuning
from hessianfree.pytorch.derivatives.jacobian import Jacobian
from hessianfree.pytorch.derivatives.linearization import Linearization
from hessianfree.pytorch.derivatives.passes import as_slice

#: Some rows of H or B, and the square blocks that lie along the diagonal there.
Stretch = tuple[range, Tensor]


class Root:
    """R in float64, whose rows come chunk by chunk. Products take vectors, or rows of them.

    Attributes
    ----------
    scales : Tensor, float or None
        The diagonal of B, if that is all of it and has no zero.
    """

    def __init__(self, linear: Linearization, stretches: list[Stretch] | None) -> None:
        self._linear, self._stretches = linear, stretches
        self.height = linear.residuals
        self.scales: Tensor | float | None = None
        if stretches is None:
            self.scales = 1.0
        elif all(blocks.shape[1] == 1 and blocks.all() for _, blocks in stretches):
            self.scales = torch.cat([blocks.flatten() for _, blocks in stretches])

    @classmethod
    def of(cls, linear: Linearization, may_be_dense: bool) -> "Root | None":
        """Most losses couple only one example's outputs. None if this does more, and may not."""
        if linear.is_sum_of_squares:
            return cls(linear, None)
        sizes = [math.prod(shape) for shape in linear.shapes]
        last_axes = [shape[-1] if len(shape) > 1 else 1 for shape in linear.shapes]
        examples = [math.prod(shape[1:]) for shape in linear.shapes]
        for widths in dict.fromkeys(map(tuple, ([1] * len(sizes), last_axes, examples))):
            is_narrow = max(widths) <= tuning.SOLVES.widest_block
            if is_narrow and _is_all_of_hessian(found := _blocks(linear, sizes, widths), linear):
                break
        else:
            if not may_be_dense:
                return None
            found = _blocks(linear, [linear.residuals], (linear.residuals,))
        return cls(linear, [(rows, _square_roots(blocks)) for rows, blocks in found])

    def chunks(self) -> Iterator[tuple[range, Tensor]]:
        """Its rows, for reading only, each time with their numbers."""
        jacobian = self._linear.jacobian
        most = jacobian.chunk if isinstance(jacobian, Jacobian) else jacobian.together
        if self._stretches is None:
            for first in range(0, self.height, most):
                some = range(first, min(first + most, self.height))
                yield some, jacobian.rows(some).double()
        for rows, blocks in self._stretches or []:
            width = blocks.shape[1]
            count = max(1, most // width)
            for first in range(0, len(rows) // width, count):
                some = rows[first * width : (first + count) * width]
                chunk = jacobian.rows(some).double().unflatten(0, (-1, width))
                yield some, (blocks[first : first + count].mT @ chunk).flatten(0, 1)

    def times(self, v: Tensor) -> Tensor:
        """``R v``."""
        return _times(self._linear.jacobian.jvp(v).double(), self._stretches, False)

    def transpose_times(self, u: Tensor) -> Tensor:
        """``Rᵀ u``."""
        return self._linear.jacobian.vjp(_times(u.double(), self._stretches, True)).double()


def _blocks(linear: Linearization, sizes: list[int], widths: tuple[int, ...]) -> list[Stretch]:
    """Those of H, if it has no others. One product gives a row of every block."""
    spans = zip(accumulate(sizes, initial=0), sizes, widths, strict=False)
    stretches = [(range(start, start + size), width) for start, size, width in spans if size]
    places = torch.cat([torch.arange(len(r), device=linear.device) % w for r, w in stretches])
    picks = torch.arange(max(widths), device=linear.device)[:, None] == places
    products = linear.hessian_times(picks.to(linear.dtype)).double()
    return [
        (rows, products[:width, as_slice(rows)].unflatten(1, (-1, width)).transpose(0, 1))
        for rows, width in stretches
    ]


def _is_all_of_hessian(stretches: list[Stretch], linear: Linearization) -> bool:
    generator = torch.Generator(linear.device).manual_seed(0)
    probe = torch.empty_like(linear.loss_gradient).normal_(generator=generator)
    expected = linear.hessian_times(probe).double()
    misfit = (_times(probe.double(), stretches, False) - expected).norm()
    return not misfit > torch.finfo(linear.dtype).eps ** 0.5 * expected.norm()


def _square_roots(blocks: Tensor) -> Tensor:
    if blocks.shape[1] == 1 or not blocks.isfinite().all():  # which will be refused
        return blocks.clamp(min=0).sqrt()
    values, vectors = torch.linalg.eigh(blocks)
    return vectors * values.clamp(min=0).sqrt()[:, None]


def _times(u: Tensor, stretches: list[Stretch] | None, is_transposed: bool) -> Tensor:
    """``u @ B`` or ``u @ Bᵀ``, where None stands for the identity."""
    if stretches is None:
        return u
    parts = []
    for rows, blocks in stretches:
        part = u[..., as_slice(rows)].unflatten(-1, (len(blocks), -1))
        parts.append(torch.einsum("...ni,nij->...nj", part, blocks.mT if is_transposed else blocks))
    return torch.cat([part.flatten(-2) for part in parts], -1)
