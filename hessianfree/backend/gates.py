"""The part of the backend contract for gated and bidirectional recurrences.

The gates of a cell lie side by side in a matrix, each as wide as the layer. Rows are time-major.

Linearised, either cell treats each unit by itself, so the forward pass leaves its whole Jacobian as
`derivatives`: a factor for each gate, and then the share of the memory that is lost. An LSTM's end
with the output's derivative by the memory. A GRU's memory is its output, and its derivatives end
with the factor on its own product in the last gate.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple


class Cell(Enum):
    """A kind of gated cell. The values are the numbers of gates."""

    LSTM = 4
    GRU = 3

    @property
    def gates(self) -> int:
        """The number of gates."""
        return self.value

    @property
    def derivatives(self) -> int:
        """The number of derivatives of a unit."""
        return self.value + 2


class CellValues(NamedTuple):
    """Consecutive steps of a forward pass. None stands for zeros, or for what is not wanted."""

    #: What the gates get from other layers, and from the layer's own connection.
    drive: Any
    bias: Any
    own_bias: Any
    #: At the step before the first.
    last_output: Any
    last_memory: Any
    #: The results. A GRU's `memory` is its `output`.
    output: Any
    memory: Any
    derivatives: Any


class CellSignals(NamedTuple):
    """Consecutive steps of a derivative pass, from the gates to the output or back."""

    drive: Any
    #: The share of the layer's own connection. An LSTM only needs the sum, so this is `drive`.
    own: Any
    output: Any
    derivatives: Any

    def rows(self, rows: slice) -> "CellSignals":
        """A view of some steps."""
        return CellSignals(*(array[rows] for array in self))

    def add_biases(self, backend: Any, biases: Sequence[Any]) -> None:
        """Add the first to `drive`, and any second to `own`. None adds nothing."""
        for out, bias in zip((self.drive, self.own), biases, strict=False):
            if bias is not None:
                backend.iadd(out, bias)


class GatePrimitives(ABC):
    """Primitives for gated and bidirectional recurrences."""

    @abstractmethod
    def flip_steps(self, source: Any, lengths: Any, out: Any, increment: bool = False) -> None:
        """Reverse each sequence within its length; padding stays put. `out` is not `source`."""

    @abstractmethod
    def cell_step(self, cell: Cell, values: CellValues, product: Any) -> None:
        """One step, given the `product` of the last output and the matrix. May change its inputs.

        `product` is None if there is no last output.
        """

    @abstractmethod
    def linear_cell_step(self, cell: Cell, signals: CellSignals, carried: Any, back: bool) -> None:
        """One step of a tangent, or `back` of a cotangent. May change its inputs.

        `carried` is what the memory hands from step to step.
        """

    # Scans through time, of `count` examples. They are optional: ``nn/gated.py`` has the same loops
    # in the primitives above.

    def can_scan_cell(
        self, shape: tuple[int, int], count: int, precision: Any, is_linear: bool
    ) -> bool:
        """Whether the linear scan below, or else the other, serves an output of this shape."""
        return False

    def scan_operand(
        self, cell: Cell, matrix: Any, back: bool, precision: Any
    ) -> tuple[Any, Callable[[], None]]:
        """Allocate the `matrix` of a scan; return it, and the work that fills it from this one."""
        raise NotImplementedError

    def scan_cell(
        self, cell: Cell, values: CellValues, count: int, matrix: Any, precision: Any
    ) -> None:
        """`cell_step` at every step, with its product."""
        raise NotImplementedError

    def scan_linear_cell(
        self,
        cell: Cell,
        signals: CellSignals,
        biases: Sequence[Any],
        count: int,
        matrix: Any,
        back: bool,
        precision: Any,
    ) -> None:
        """`linear_cell_step` at every step, after adding the last one's result times `matrix`.

        `biases` are those that a tangent's `drive`, and a GRU's `own`, have yet to get, or None.
        """
        raise NotImplementedError
