"""Linear maps that act on each row of a matrix by itself.

They are the Jacobians of nonlinearities and the Hessians of losses.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from hessianfree.backend import Array, Backend, Diagonals, rowwise
from hessianfree.nn.scratch import Scratch
from hessianfree.nonlinearities.stateful import stack_stateful


class Jacobian(ABC):
    """One square matrix per row, in whatever form is cheapest. Its products work in place."""

    @abstractmethod
    def apply(self, backend: Backend, v: Array) -> None:
        """``v = J v``."""

    def apply_shifted(self, backend: Backend, v: Array, shift: Array | None) -> None:
        """``v = J (v + shift)``, where `shift` is one row or None."""
        if shift is not None:
            backend.iadd(v, shift)
        self.apply(backend, v)

    def apply_transpose(self, backend: Backend, v: Array) -> None:
        """``v = Jᵀ v``."""
        self.apply(backend, v)

    def restart(self, backend: Backend) -> None:  # noqa: B027
        """Forget the earlier steps of a pass through time."""

    @abstractmethod
    def rows(self, rows: slice) -> "Jacobian":
        """The map of some rows, as a view."""

    def prepared(self, scratch: Scratch) -> "Jacobian":
        """The same map, ready for vectors from `scratch`."""
        return self

    def diagonals(self) -> Diagonals | None:
        """The form that a backend's scan takes, if the map has it."""
        return None

    @abstractmethod
    def to_numpy(self, backend: Backend) -> np.ndarray:
        """The derivative as ``d_activation`` would return it."""


@dataclass
class Identity(Jacobian):
    """The Jacobian of a linear layer."""

    shape: tuple[int, int]

    def apply(self, backend: Backend, v: Array) -> None:
        pass

    def rows(self, rows: slice) -> Jacobian:
        return Identity((len(range(self.shape[0])[rows]), self.shape[1]))

    def diagonals(self) -> Diagonals:
        return Diagonals(None)

    def to_numpy(self, backend: Backend) -> np.ndarray:
        return np.ones(self.shape, backend.dtype)


@dataclass
class Diagonal(Jacobian):
    """One factor per entry."""

    entries: Array

    def apply(self, backend: Backend, v: Array) -> None:
        backend.multiply(v, self.entries, v)

    apply_transpose = apply

    def apply_shifted(self, backend: Backend, v: Array, shift: Array | None) -> None:
        if shift is None:
            self.apply(backend, v)
        else:
            backend.shift_multiply(v, shift, self.entries, v)

    def rows(self, rows: slice) -> Jacobian:
        return Diagonal(self.entries[rows])

    def prepared(self, scratch: Scratch) -> Jacobian:
        return Diagonal(scratch.fixed(self.entries))

    def diagonals(self) -> Diagonals:
        return Diagonals(self.entries)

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

    def rows(self, rows: slice) -> Jacobian:
        return Full(self.entries[rows], self.size, _rows_of(self.spare, rows))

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

    def rows(self, rows: slice) -> Jacobian:
        return SoftmaxJacobian(self.p[rows], _rows_of(self.scale, rows))

    def to_numpy(self, backend: Backend) -> np.ndarray:
        return rowwise.softmax_jacobian(backend.download(self.p))


@dataclass
class LogSoftmaxJacobian(Jacobian):
    """``I - 1 pᵀ``, where `log_p` is the layer's output. It is never formed."""

    log_p: Array

    def apply(self, backend: Backend, v: Array) -> None:
        backend.log_softmax_product(self.log_p, v, v, transpose=False)

    def apply_transpose(self, backend: Backend, v: Array) -> None:
        backend.log_softmax_product(self.log_p, v, v, transpose=True)

    def rows(self, rows: slice) -> Jacobian:
        return LogSoftmaxJacobian(self.log_p[rows])

    def to_numpy(self, backend: Backend) -> np.ndarray:
        return rowwise.log_softmax_jacobian(backend.download(self.log_p))


@dataclass
class Stateful(Jacobian):
    """The Jacobian of a nonlinearity with a state, to be applied one time step after another.

    The state's tangent is ``into · input + keep · previous state``; the output's is ``readout``
    times that.
    """

    into: Jacobian
    keep: Jacobian
    readout: Jacobian
    step_shape: tuple[int, int]
    #: What one step hands to the next, in either direction.
    carried: Array = None

    def apply(self, backend: Backend, v: Array) -> None:
        self.into.apply(backend, v)
        self.keep.apply(backend, self.carried)
        self._add_and_carry(backend, v)
        self.readout.apply(backend, v)

    def apply_transpose(self, backend: Backend, v: Array) -> None:
        self.readout.apply_transpose(backend, v)
        self._add_and_carry(backend, v)
        self.keep.apply_transpose(backend, self.carried)
        self.into.apply_transpose(backend, v)

    def restart(self, backend: Backend) -> None:
        backend.fill(self.carried, 0)

    def rows(self, rows: slice) -> Jacobian:
        into, keep, readout = (part.rows(rows) for part in self.parts)
        return Stateful(into, keep, readout, self.step_shape, self.carried)

    def prepared(self, scratch: Scratch) -> Jacobian:
        into, keep, readout = (part.prepared(scratch) for part in self.parts)
        return Stateful(into, keep, readout, self.step_shape, scratch.matrix(*self.step_shape))

    def diagonals(self) -> Diagonals | None:
        into, keep, readout = (part.diagonals() for part in self.parts)
        return Diagonals(into[0], keep[0], readout[0]) if into and keep and readout else None

    def to_numpy(self, backend: Backend) -> np.ndarray:
        return stack_stateful(*(part.to_numpy(backend) for part in self.parts))

    @property
    def parts(self) -> tuple[Jacobian, Jacobian, Jacobian]:
        """The three maps, in the order of the last axis of ``d_activation``."""
        return self.into, self.keep, self.readout

    def _add_and_carry(self, backend: Backend, v: Array) -> None:
        backend.combine(1, v, 1, self.carried, v)
        backend.copy(v, self.carried)


def _rows_of(array: Array | None, rows: slice) -> Array | None:
    return None if array is None else array[rows]
