"""How Muon and SOAP turn a matrix's gradient into a step.

`direction` runs inside a CUDA graph, and `refresh` between replays, so both change state in place.
"""

import math

import torch

_MOMENTUM = 0.95
# The quintic of Jordan et al. (2024), which pushes singular values toward 1.
_QUINTIC, _QUINTIC_STEPS = (3.4445, -4.775, 2.0315), 5
_MEMORY = 0.99  # of SOAP's second moments
_LONGEST_ROTATED_SIDE = 1100  # beyond it, the QR costs more than the rotation gains


class Muon:
    """Nesterov's momentum, orthogonalised (Jordan et al. 2024)."""

    least_side = 3

    def __init__(self, like: torch.Tensor) -> None:
        self._momentum = like.new_zeros(like.shape)
        # This size of step matches Adam's (Liu et al. 2025), so one rate serves both.
        self.gain = 0.2 * math.sqrt(max(like.shape))

    def direction(self, gradient: torch.Tensor) -> torch.Tensor:
        self._momentum.lerp_(gradient, 1 - _MOMENTUM)
        return _orthogonalised(gradient.lerp(self._momentum, _MOMENTUM))

    def refresh(self) -> None:
        """It has nothing to renew."""


class Soap:
    """Adam in the eigenvectors of the gradient's two Gram matrices (Vyas et al. 2024)."""

    least_side, gain = 1, 1.0

    def __init__(self, like: torch.Tensor) -> None:
        self._momentum, self._squares = like.new_zeros(like.shape), like.new_zeros(like.shape)
        self._count = like.new_zeros(())
        sides = {axis: n for axis, n in enumerate(like.shape) if n <= _LONGEST_ROTATED_SIDE}
        self._grams = {axis: like.new_zeros(n, n) for axis, n in sides.items()}
        self._bases = {axis: torch.eye(n, device=like.device) for axis, n in sides.items()}
        self._has_eigenvectors = False

    def direction(self, gradient: torch.Tensor) -> torch.Tensor:
        self._count.add_(1)
        self._momentum.lerp_(gradient, 1 - _MOMENTUM)
        self._squares.lerp_(self._rotated(gradient).square(), 1 - _MEMORY)
        for axis, gram in self._grams.items():
            rows = gradient.T if axis else gradient
            gram.addmm_(rows, rows.T, beta=_MEMORY, alpha=1 - _MEMORY)
        scaled = self._rotated(self._momentum) / (self._squares.sqrt() + 1e-12)
        unbiasing = (1 - _MEMORY**self._count).sqrt() / (1 - _MOMENTUM**self._count)
        return self._rotated(scaled, back=True) * unbiasing

    def refresh(self) -> None:
        """Find the eigenvectors the first time, and later follow them by one power iteration."""
        for axis, gram in self._grams.items():
            basis, size = self._bases[axis], gram.diagonal().mean()
            if self._has_eigenvectors:
                image = gram @ basis
                order = (basis * image).sum(0).argsort(descending=True)
                self._squares.copy_(self._squares.index_select(axis, order))
                basis.copy_(torch.linalg.qr(image[:, order] / size).Q)
            else:
                basis.copy_(torch.linalg.eigh(gram + 1e-6 * size * basis).eigenvectors.flip(1))
                self._squares.fill_(self._squares.mean())
        self._has_eigenvectors = True

    def _rotated(self, matrix: torch.Tensor, back: bool = False) -> torch.Tensor:
        for axis, basis in self._bases.items():
            turn = basis.T if back else basis
            matrix = matrix @ turn if axis else turn.T @ matrix
        return matrix


def _orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    linear, cubic, quintic = _QUINTIC
    x = matrix.bfloat16() if matrix.is_cuda else matrix  # many CPUs only emulate it
    x = x / x.norm().clamp_min(1e-12)
    for _ in range(_QUINTIC_STEPS):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
