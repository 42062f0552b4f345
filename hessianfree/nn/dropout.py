"""Dropout, with one mask for a whole update."""

from hessianfree.backend import Backend
from hessianfree.backend.images import checked_probability, mask_key
from hessianfree.nn.layer import Wiring
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.state import State
from hessianfree.nn.weightless import LinearMap, Weightless
from hessianfree.support import validation


class Dropout(Weightless):
    """In training, sets values to zero at random, and scales the others by ``1 / (1 - p)``.

    The gradient, the curvature and every trial of one update share a mask. Predictions and
    reported errors drop nothing.

    Parameters
    ----------
    p : float
        The probability of a zero, from 0 and below 1.
    seed : int
        With it, the masks depend only on the layer's place, the update and the example.
    """

    drops = keeps_units = True
    _arguments = "p", "seed"

    def __init__(self, p: float = 0.5, seed: int = 0) -> None:
        super().__init__()
        self.p = checked_probability(p)
        self.seed = validation.whole_number("seed", seed, 0)

    def prepare(self, scratch: Scratch, wiring: Wiring, state: State) -> None:
        if state.examples.draw is not None:
            state.work = scratch.backend.matrix(*state.output.shape)

    def drive(self, backend: Backend, wiring: Wiring, state: State, rows: slice) -> None:
        source, mask, examples = wiring.links[0].source[rows], state.work, state.examples
        if mask is None:
            backend.copy(source, state.logits[rows])
            return
        if rows.start == 0:
            key = mask_key(self.seed, wiring.layer)
            backend.dropout_mask(self.p, key, examples.draw, examples.indices, mask)
        backend.multiply(source, mask[rows], state.logits[rows])

    def jacobian(self, scratch: Scratch, wiring: Wiring, state: State) -> LinearMap:
        if state.work is None:
            rows, cols = state.output.shape
            mask = scratch.backend.matrix(rows, cols, scratch.precision)
            scratch.backend.fill(mask, 1)
        else:
            mask = scratch.fixed(state.part_of(state.work))
        multiply = scratch.backend.multiply
        return LinearMap(
            lambda v, out: multiply(v, mask, out),
            lambda u, out, increment: multiply(u, mask, out, increment),
        )

    def __repr__(self) -> str:
        return f"Dropout({self.p}{f', seed={self.seed}' if self.seed else ''})"
