"""The backend contract.

Arrays are vectors or matrices with ``shape``, ``dtype``, ``T``, slices and ``reshape``; anything
else goes through a backend. A primitive writes to ``out``, which may be its input unless it says
otherwise, and allocates nothing on the device. A fused primitive has a default body made of plain
ones, which is the test oracle of a backend that replaces it.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hessianfree.backend.chains import ChainPrimitives
from hessianfree.backend.factors import FactorPrimitives
from hessianfree.backend.gates import GatePrimitives
from hessianfree.backend.images import ImagePrimitives
from hessianfree.backend.matrices import MatrixBackend
from hessianfree.backend.memory import MemoryFacts
from hessianfree.backend.mixed_scale import MixedScalePrimitives
from hessianfree.backend.state_space import StateSpacePrimitives
from hessianfree.backend.vectors import Array, Precision

_Pointwise: TypeAlias = Callable[[np.ndarray, Any], Any]


class Activation(NamedTuple):
    """A pointwise nonlinearity: its name in ``activations.cuh``, and its NumPy form."""

    name: str
    constants: tuple[float, ...]
    value: Callable[[np.ndarray], np.ndarray]
    derivative: _Pointwise
    #: For a user's formula, the CUDA code that a kernel runs whatever the name.
    source: str = ""


class Penalty(NamedTuple):
    """A pointwise loss of a value and a target: its name in ``penalty.cu``, and its NumPy form."""

    name: str
    value: _Pointwise
    derivative: _Pointwise
    curvature: _Pointwise
    #: As for an `Activation`.
    source: str = ""


class Diagonals(NamedTuple):
    """The diagonal Jacobians of a nonlinearity at every step. None stands for ones.

    With `keep`, there is a state: ``s = into * x + keep * previous s``, and ``y = readout * s``.
    """

    into: Array | None
    keep: Array | None = None
    readout: Array | None = None


class Backend(
    MatrixBackend,
    ChainPrimitives,
    FactorPrimitives,
    GatePrimitives,
    ImagePrimitives,
    MixedScalePrimitives,
    StateSpacePrimitives,
    MemoryFacts,
):
    """The operations of one device, in one floating-point type."""

    # Memory

    def side_by_side(
        self, rows: int, widths: tuple[int, int], precision: Precision
    ) -> tuple[Array, Array, Array]:
        """Allocate a `matrix`, and return it with its two parts. Zeros may stand between them."""
        whole = self.matrix(rows, sum(widths), precision)
        return whole, whole[:, : widths[0]], whole[:, widths[0] :]

    def operand(self, source: Array, precision: Precision) -> Array:
        """Return `source` if products at `precision` read it at full speed, else room for a copy.

        Products are fastest when they sum along the rows of such a matrix.
        """
        return source

    # Scheduling

    def enter(self) -> None:
        """Make the device usable from the calling thread."""

    # Plain primitives

    def clear_padding(self, out: Array) -> None:
        """Undo an overflow in the padding of a matrix that no product will overwrite."""

    @abstractmethod
    def take_rows(self, source: Array, indices: Array, out: Array) -> None:
        """Gather examples. A row of `source` holds all steps of one; `out` is time-major."""

    @abstractmethod
    def iadd(self, a: Array, row: Array) -> None:
        """Add a vector to every row of `a`."""

    @abstractmethod
    def scale_columns(self, a: Array, row: Array) -> None:
        """Multiply every row of `a` by a vector."""

    @abstractmethod
    def sum_cols(self, a: Array, out: Array, increment: bool = False) -> None:
        """``out = a.sum(axis=0)``, or ``+=``."""

    @abstractmethod
    def j_dot(
        self, matrices: Array, v: Array, out: Array, transpose: bool, increment: bool = False
    ) -> None:
        """Multiply each row of `v` by its own matrix, flattened in `matrices`. `out` is not `v`."""

    # Nonlinearities

    @abstractmethod
    def activate(
        self, f: Activation, x: Array, bias: Array | None, out: Array, derivative: Array | None
    ) -> None:
        """Evaluate a nonlinearity, and its derivative if asked, at ``x + bias``. May change `x`."""

    @abstractmethod
    def softmax(self, x: Array, out: Array) -> None:
        """Apply softmax to each row."""

    @abstractmethod
    def softmax_product(self, p: Array, v: Array, out: Array, scale: Array | None = None) -> None:
        """Multiply each row of `v` by ``diag(p) - p pᵀ``, and by its entry of a column `scale`."""

    @abstractmethod
    def log_softmax(self, x: Array, out: Array) -> None:
        """Apply the logarithm of softmax to each row."""

    @abstractmethod
    def log_softmax_product(self, log_p: Array, v: Array, out: Array, transpose: bool) -> None:
        """Multiply each row of `v` by ``I - 1 pᵀ``, the Jacobian at the output `log_p`."""

    # Losses. Each adds `scale` times its result to its outputs; a NaN target adds nothing. A
    # penalty's targets may be one number, or one column, for all units.

    @abstractmethod
    def add_penalty(
        self,
        penalty: Penalty,
        x: Array,
        targets: Array | float,
        scale: float,
        total: Array,
        weights: Array = None,
    ) -> None:
        """Add the sum of a pointwise loss to the float64 ``total[0]``.

        In all three of these, the column `weights` has a factor for each row.
        """

    @abstractmethod
    def add_penalty_gradient(
        self,
        penalty: Penalty,
        x: Array,
        targets: Array | float,
        scale: float,
        out: Array,
        weights: Array = None,
    ) -> None:
        """Add the derivative of a pointwise loss."""

    @abstractmethod
    def add_penalty_curvature(
        self,
        penalty: Penalty,
        x: Array,
        targets: Array | float,
        scale: float,
        out: Array,
        weights: Array = None,
    ) -> None:
        """Add the curvature of a pointwise loss."""

    @abstractmethod
    def add_cross_entropy(self, logits: Array, targets: Array, scale: float, total: Array) -> None:
        """Add the cross-entropy of ``softmax(logits)`` to the float64 ``total[0]``."""

    @abstractmethod
    def add_cross_entropy_gradient(
        self, p: Array, targets: Array, scale: float, out: Array
    ) -> None:
        """Add the derivative by the logits, given their softmax `p`."""

    @abstractmethod
    def add_target_mass(self, targets: Array, scale: float, out: Array) -> None:
        """Add each row's sum of targets to the column `out`."""

    @abstractmethod
    def add_misclassified(self, x: Array, targets: Array, scale: float, total: Array) -> None:
        """Add the number of rows whose largest entry is not where the largest target is."""

    # Fused primitives

    def shift_multiply(self, x: Array, row: Array, factor: Array, out: Array) -> None:
        """``out = (x + row) * factor``. May change `x`."""
        self.iadd(x, row)
        self.multiply(x, factor, out)

    def convolve_and_activate(
        self, source: Any, filters: Array, f: Activation, bias: Array, out: Array, derivative: Array
    ) -> None:
        """`activate` what the `Convolution` `source` makes of `filters`."""
        source.apply(filters, out)
        self.activate(f, out, bias, out, derivative)

    # Primitives whose numbers are on the device, so that one replay serves as they change

    def combine_by(self, factors: Array, x: Array, y: Array, out: Array) -> None:
        """`combine`, with its two factors in a float64 vector."""
        a, b = self.download(factors).tolist()
        self.combine(a, x, b, y, out)

    @abstractmethod
    def approach(self, share: Array, target: Array, out: Array) -> None:
        """``out += share[0] * (target - out)``, where `share` is float64. A share of 0 is free."""

    def read_next(self, tape: Array, out: Array) -> None:
        """Copy the next record to `out`, whose entries have 8 bytes like those of the int64 tape.

        ``tape[0]`` is the position of that record, and moves on.
        """
        (start,), count = self.download(tape[:1]), out.shape[0]
        self.upload(self.download(tape[start : start + count]).view(out.dtype), out)
        self.upload(np.array([start + count]), tape[:1])

    # Scans through time, in place on time-major rows of `count` examples. They are optional:
    # ``nn/recurrence.py`` has the same loops in the primitives above.

    def can_scan(self, width: int, count: int, precision: Precision, stateful: bool) -> bool:
        """Whether `scan_linear` serves a layer."""
        return False

    def can_scan_forward(self, f: Activation, x: Array, count: int, stateful: bool) -> bool:
        """Whether `scan_forward` does."""
        return self.can_scan(x.shape[1], count, Precision.FULL, stateful)

    def scan_forward(
        self,
        f: Activation,
        x: Array,
        count: int,
        bias: Array | None,
        matrix: Array | None,
        leak: tuple[Array, Array] | None,
        derivative: Array | None,
    ) -> None:
        """``x[t] = f(x[t] + bias + x[t - 1] @ matrix)``, and its derivative if asked.

        With `leak`, a row of rates and a state that is updated, `f` is of a leaky integral.
        """
        raise NotImplementedError

    def scan_linear(
        self,
        x: Array,
        count: int,
        bias: Array | None,
        matrix: Array | None,
        jacobian: Diagonals,
        reverse: bool,
        precision: Precision,
    ) -> None:
        """``x[t] = jacobian[t] (x[t] + bias + x[t - 1] @ matrix)``.

        In `reverse`, it runs from the last step to the first, through the transposed Jacobians.
        `matrix` is the transpose of an `operand`.
        """
        raise NotImplementedError
