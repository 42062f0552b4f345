"""What the forward pass leaves of a layer.

Sequences are time-major: the rows of step 0 for all examples, then those of step 1, and so on. A
feed-forward net has one step, and only it has images, which ``shapes.py`` describes.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hessianfree.backend import Array, Backend
from hessianfree.nn.jacobians import Jacobian

ALL = slice(None)


class Examples(NamedTuple):
    """What layers may need to know of a batch. These int64 vectors are refilled for each batch."""

    #: Of each example, in its data set.
    indices: Array
    #: The steps of each sequence; None unless a layer `looks_ahead`.
    lengths: Array = None
    #: One number, which chooses the masks of dropout; None where nothing is dropped.
    draw: Array = None


_UNKNOWN = Examples(None)


@dataclass
class State:
    """One layer's arrays for a batch."""

    #: The input of the nonlinearity. Unless a loss reads it, `output` is written over it.
    logits: Array
    output: Array
    #: The number of examples.
    count: int
    differentiate: bool
    #: The net's inputs, for the first layer.
    given: Array = None
    #: Of the nonlinearity. Passes overwrite its entries; for a user's, the first creates it.
    jacobian: Jacobian | None = None
    #: The output that step 0 follows, if the sequences continue earlier ones.
    initial_output: Array = None
    #: The outputs from one step before each of its own, if something comes before the first.
    earlier: Array = None
    #: The state that a stateful nonlinearity starts from, and the one that it ended in.
    initial_memory: Any = None
    memory: Any = None
    #: For `Continuous`, matrices of its rates and of 1 minus them; `jacobian` is then its base's.
    rates: tuple[Array, Array] | None = None
    pixels: int = 1
    #: An image with a row per example, if a layer takes it so.
    flat: Array = None
    examples: Examples = _UNKNOWN
    #: Whatever the layer's `prepare` allocated. In a window, it is still that of all the steps.
    work: Any = None
    #: In a window, the step that it starts at.
    first_step: int = 0

    @property
    def steps(self) -> range:
        """All the time steps."""
        return range(self.output.shape[0] // (self.count * self.pixels))

    def rows(self, steps: range) -> slice:
        """The rows of some consecutive steps."""
        return slice(*(step * self.count * self.pixels for step in (steps.start, steps.stop)))

    def rows_at(self, step: int) -> slice:
        """The rows of one step."""
        return self.rows(range(step, step + 1))

    def part_of(self, whole: Array) -> Array:
        """The window's rows of a matrix that has all the steps."""
        return whole[self.rows(range(self.first_step, self.first_step + len(self.steps)))]

    def note_earlier(self, backend: Backend, first: Array) -> None:
        """Fill any `earlier` after a pass, whose step 0 followed the output `first`."""
        if self.earlier is not None:
            backend.copy(first, self.earlier[: self.count])
            backend.copy(self.output[: -self.count], self.earlier[self.count :])

    def window(self, steps: range) -> "State":
        """A view of some consecutive steps of a finished pass."""
        assert self.jacobian is not None
        rows, before = self.rows(steps), self.rows(range(steps.start - 1, steps.stop - 1))
        earlier = None if self.earlier is None else self.earlier[rows]
        return replace(
            self,
            logits=self.logits[rows],
            output=self.output[rows],
            jacobian=self.jacobian.rows(rows),
            rates=self.rates and (self.rates[0][rows], self.rates[1][rows]),
            earlier=self.output[before] if steps.start else earlier,
            first_step=steps.start,
        )
