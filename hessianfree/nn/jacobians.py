"""Linear maps that act on each row of a matrix by itself.

They are the Jacobians of nonlinearities and the Hessians of losses.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from hessianfree.backend import Array, Backend, rowwise
from hessianfree.nn.scratch import Scratch


class Jacobian(ABC):
    """One square matrix per row, in whatever form is cheapest. Its products work in place."""

    @abstractmethod
    def apply(self, backend: Backend, v: Array) -> None:
        """``v = J v``."""

    def apply_shifted(self, backend: Backend, v: Array, shift: Array) -> None:
        """``v = J (v + shift)``, where `shift` is one row."""
        backend.iadd(v, shift)
        self.apply(backend, v)

    def apply_transpose(self, backend: Backend, v: Array) -> None:
        """``v = Jᵀ v``."""
        self.apply(backend, v)

    def prepared(self, scratch: Scratch) -> "Jacobian":
        """The same map, ready for vectors from `scratch`."""
        return self

    @abstractmethod
    def to_numpy(self, backend: Backend) -> np.ndarray:
        """The derivative as ``d_activation`` would return it."""


@dataclass
class Identity(Jacobian):
    """The Jacobian of a linear layer."""

    shape: tuple[int, int]

    def apply(self, backend: Backend, v: Array) -> None:
        pass

    def to_numpy(self, backend: Backend) -> np.ndarray:
        return np.ones(self.shape, backend.dtype)


@dataclass
class Diagonal(Jacobian):
    """One factor per entry."""

    entries: Array

    def apply(self, backend: Backend, v: Array) -> None:
        backend.multiply(v, self.entries, v)

    def apply_shifted(self, backend: Backend, v: Array, shift: Array) -> None:
        backend.shift_multiply(v, shift, self.entries, v)

    def prepared(self, scratch: Scratch) -> Jacobian:
        return Diagonal(scratch.fixed(self.entries))

    def to_numpy(self, backend: Backend) -> np.ndarray:
        return backend.download(self.entries)


@dataclass
class Full(Jacobian):
    """A whole matrix per row, flattened."""

    entries: Array
    size: int
    spare: Array = None

    def apply(self, backend: Backend, v: Array) -> None:
        backend.j_dot(self.entries, v, self.spare, transpose=False)
        backend.copy(self.spare, v)

    def apply_transpose(self, backend: Backend, v: Array) -> None:
        backend.j_dot(self.entries, v, self.spare, transpose=True)
        backend.copy(self.spare, v)

    def prepared(self, scratch: Scratch) -> Jacobian:
        spare = scratch.matrix(self.entries.shape[0], self.size)
        return Full(scratch.fixed(self.entries), self.size, spare)

    def to_numpy(self, backend: Backend) -> np.ndarray:
        return backend.download(self.entries).reshape(-1, self.size, self.size)


@dataclass
class SoftmaxJacobian(Jacobian):
    """``diag(p) - p pᵀ``, times a factor per row if there is one. It is never formed.

    `p` stays at full precision: rounded, its rows would not sum to 1 and the map would be
    indefinite.
    """

    p: Array
    scale: Array = None

    def apply(self, backend: Backend, v: Array) -> None:
        backend.softmax_product(self.p, v, v, self.scale)

    def to_numpy(self, backend: Backend) -> np.ndarray:
        return rowwise.softmax_jacobian(backend.download(self.p))
