"""Dense layers that carry derivatives by the inputs beside their values, to train on those too.

An example is a sequence: a point at step 0, and a direction at each later step. The output at such
a step is the derivative along its direction. The weights lie as those of the plain dense layers do.
"""

from collections.abc import Sequence

from hessianfree.backend import Array, Backend
from hessianfree.nn.affine import AffinePasses, affine
from hessianfree.nn.dense import Input
from hessianfree.nn.layer import Layer, Wiring
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.staged import DrivePasses, Staged
from hessianfree.nn.state import State
from hessianfree.nn.weightless import LinearMap, Weightless
from hessianfree.nonlinearities import Linear, Logistic, Nonlinearity, ReLU, Tanh
from hessianfree.nonlinearities.base import formula_of

# For each nonlinearity f, the a and b with f'' = (a + b f) f'.
_BENDS: dict[type, tuple[int, int]] = {Tanh: (0, -2), Logistic: (1, -2), ReLU: (0, 0)}


def with_tangents(layers: Sequence[Layer]) -> list[Layer]:
    """The twin of a chain of dense layers."""
    twins: list[Layer] = [Input(layers[0].size)]
    for layer in layers[1:]:
        twins.append(TangentAffine(layer.size))
        if not isinstance(layer.activation, Linear):
            twins.append(TangentActivation(layer.activation))
    return twins


class TangentAffine(Staged):
    """``x @ W``, and at step 0 a bias."""

    def drive(self, backend: Backend, wiring: Wiring, state: State, rows: slice) -> None:
        backend.iadd(state.logits[state.rows_at(0)], affine(backend, wiring, state, rows))

    def linearize_drive(self, scratch: Scratch, wiring: Wiring, state: State) -> DrivePasses:
        return AffinePasses(scratch, wiring, state, bias_rows=state.rows_at(0))


class TangentActivation(Weightless):
    """``f(z)`` at step 0, and the later steps times ``f'(z)``."""

    def __init__(self, function: Nonlinearity) -> None:
        super().__init__()
        self.function = function

    def prepare(self, scratch: Scratch, wiring: Wiring, state: State) -> None:
        # Each step's derivative by its own input, and by that of step 0.
        state.work = [scratch.backend.matrix(*state.output.shape) for _ in range(2)]

    def drive(self, backend: Backend, wiring: Wiring, state: State, rows: slice) -> None:
        source, out, (slopes, bends) = wiring.links[0].source, state.logits, state.work
        (first, *later), formula = map(state.rows_at, state.steps), formula_of(self.function)
        assert formula is not None
        backend.activate(formula, source[first], None, out[first], slopes[first])
        constant, factor = _BENDS[type(self.function)]
        backend.fill(ratio := bends[first], constant)
        backend.combine(1, ratio, factor, out[first], ratio)
        for step in later:
            backend.copy(slopes[first], slopes[step])
            backend.multiply(source[step], slopes[step], out[step])
            backend.multiply(out[step], ratio, bends[step])

    def jacobian(self, scratch: Scratch, wiring: Wiring, state: State) -> LinearMap:
        multiply, (slopes, bends) = scratch.backend.multiply, map(scratch.fixed, state.work)
        first, *later = map(state.rows_at, state.steps)

        def apply(v: Array, out: Array) -> None:
            multiply(v, slopes, out)
            for step in later:
                multiply(v[first], bends[step], out[step], True)

        def transpose(u: Array, out: Array, increment: bool) -> None:
            multiply(u, slopes, out, increment)
            for step in later:
                multiply(u[step], bends[step], out[first], True)

        return LinearMap(apply, transpose)

    def __repr__(self) -> str:
        return f"TangentActivation({self.function!r})"
