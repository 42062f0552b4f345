"""A net and a plant as one model, and its forward pass.

At each step the net observes the state, and its command moves the state on. The plant's outputs
after that step are the model's last layer, which is where a loss looks for them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hessianfree.backend import Array, Backend
from hessianfree.control.maps import Map, Point
from hessianfree.nn import Input
from hessianfree.nn.layer import Wiring
from hessianfree.nn.model import Model
from hessianfree.nn.shapes import Shape
from hessianfree.nn.state import Examples, State
from hessianfree.nonlinearities import Linear, Nonlinearity
from hessianfree.nonlinearities.base import is_plain


class Dynamics(NamedTuple):
    """A plant's functions. If there are `signals`, those are a last argument of each."""

    #: Of the state and the command.
    step: Map
    #: Of the state. Without `output`, the loss is on the net's own last layer.
    observe: Map
    output: Map | None
    signals: int

    @property
    def maps(self) -> list[Map]:
        """All that it has."""
        return [each for each in (self.step, self.observe, self.output) if each is not None]


class ClosedLoop(Model):
    """Its inputs are the starting state, which only step 0 has, and beside that the signals.

    It has the net's weights, and starts with its layers. A `PlantPass` is the first one's work.
    """

    def __init__(self, net: Model, dynamics: Dynamics) -> None:
        first = net.layers[0]
        if first.recurs or not is_plain(first.activation, Linear):
            raise ValueError(
                f"in a closed loop, the net's first layer must pass its inputs on as they are, and "
                f"{first!r} does not: leave that to the plant, or to the next layer"
            )
        net.require_causal("a plant")
        outputs = [] if dynamics.output is None else [Input(dynamics.output.size)]
        super().__init__([*net.layers, *outputs], net.conns, sequential=True)
        self.controller, self.dynamics = Model(net.layers, net.conns, sequential=True), dynamics
        self.given = Shape(dynamics.step.size + dynamics.signals)
        self.remembers, self.drops = True, net.drops

    @property
    def recordable(self) -> bool:
        return super().recordable and all(each.is_recordable for each in self.dynamics.maps)

    def with_activations(self, activations: Sequence[Nonlinearity]) -> "ClosedLoop":
        own = activations[: len(self.controller.layers)]
        return ClosedLoop(self.controller.with_activations(own), self.dynamics)

    def new_states(
        self,
        backend: Backend,
        inputs: Array,
        examples: Examples,
        differentiate: bool,
        keep_logits: bool,
    ) -> list[State]:
        observations = backend.matrix(inputs.shape[0], self.shapes[0].width)
        states = super().new_states(backend, observations, examples, differentiate, keep_logits)
        states[0].work = PlantPass(backend, self, inputs, states)
        return states

    def forward(self, backend: Backend, wirings: Sequence[Wiring], states: Sequence[State]) -> None:
        rollout, own = states[0].work, slice(len(self.controller.layers))
        self.controller.roll_out(backend, wirings[own], states[own], rollout.feed)
        rollout.finish()


class Slopes(NamedTuple):
    """The plant's A, B, C and D. A row holds the matrix of one example at one step, flattened."""

    by_state: Array
    by_command: Array
    of_observation: Array
    of_output: Array = None


class PlantPass:
    """The plant's side of a forward pass.

    Attributes
    ----------
    slopes : Slopes
        If the pass differentiates.
    """

    def __init__(
        self, backend: Backend, loop: ClosedLoop, inputs: Array, layers: Sequence[State]
    ) -> None:
        step, observe, output, _ = loop.dynamics
        rows, count, size = inputs.shape[0], layers[0].count, step.size
        states = backend.matrix(count + rows, size)
        signals = [inputs[:, size:]] if loop.dynamics.signals else []
        before, after, commands = states[:rows], states[count:], layers[loop.controller.last].output
        self._backend, self._start = backend, (inputs[:count, :size], states[:count])
        self._stepping = Point([before, commands, *signals], after, ())
        self._observing = Point([before, *signals], layers[0].output, ())
        self._scoring = Point([after, *signals], layers[-1].output, ())
        self._step, self._observe = (each.evaluator(backend, count) for each in (step, observe))
        self._output = output and output.evaluator(backend, rows)
        self._rows = [layers[0].rows_at(each) for each in layers[0].steps]
        self._differentiators: list[Callable[[], None]] = []
        if layers[0].differentiate:
            self.slopes = Slopes(
                *self._jacobians(step, self._stepping, 2),
                *self._jacobians(observe, self._observing, 1),
                *(self._jacobians(output, self._scoring, 1) if output else ()),
            )

    def feed(self, step: int) -> None:
        """Bring the plant to a step, and show it to the net."""
        if step:
            self._step(*_part(self._stepping, self._rows[step - 1]))
        else:
            self._backend.copy(*self._start)
        self._observe(*_part(self._observing, self._rows[step]))

    def finish(self) -> None:
        """Carry out the last command, and do what can be done for all steps at once."""
        self._step(*_part(self._stepping, self._rows[-1]))
        if self._output:
            self._output(self._scoring.arguments, self._scoring.values)
        for differentiate in self._differentiators:
            differentiate()

    def _jacobians(self, function: Map, point: Point, varying: int) -> list[Array]:
        shapes = (each.shape for each in point.arguments[:varying])
        found = [self._backend.matrix(rows, function.size * width) for rows, width in shapes]
        point = point._replace(jacobians=found)
        self._differentiators.append(function.differentiator(self._backend, point))
        return found


def _part(point: Point, rows: slice) -> tuple[list[Array], Array]:
    return [each[rows] for each in point.arguments], point.values[rows]
