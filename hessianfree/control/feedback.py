"""The linearized loop, at fixed weights: how a change of commands comes back to later ones.

The state changes as ``x[t + 1] = A x[t] + B u[t]``, the observation by ``C x[t]`` and the output by
``D x[t + 1]``. The net adds its response to the observations to `u`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from hessianfree.backend import Array, Backend, Precision
from hessianfree.control.loop import ClosedLoop, Slopes
from hessianfree.nn.linearization import Linearization
from hessianfree.nn.model import Site
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.state import State


class _Response(NamedTuple):
    """The Jacobian of the net's commands by its observations over some steps, and its signals."""

    passes: Linearization
    observations: Array
    commands: Array


class Feedback(ABC):
    """That over some consecutive steps, whose first state is fixed. It is at full precision.

    Attributes
    ----------
    commands, observations, outputs : array
        Tangents, or cotangents. `outputs` is None if the plant has none.
    """

    def __init__(
        self,
        loop: ClosedLoop,
        backend: Backend,
        weights: Array,
        states: Sequence[State],
        steps: range,
    ) -> None:
        self._backend, self._net, self._weights = backend, loop.controller, weights
        self._layers, self._steps = states[: len(self._net.layers)], steps
        self._scratch = Scratch(backend, Precision.FULL)
        first, span = states[0], states[0].rows(steps)
        self._slopes = Slopes(*(x if x is None else x[span] for x in first.work.slopes))
        self._rows = [first.rows_at(step) for step in range(len(steps))]
        rows, output = span.stop - span.start, loop.dynamics.output
        self._states = backend.matrix(first.count + rows, loop.dynamics.step.size)
        self._before, self._after = self._states[:rows], self._states[first.count :]
        self.observations = backend.matrix(rows, self._net.shapes[0].width)
        self.commands = backend.matrix(rows, self._net.shapes[-1].width)
        self.outputs = output and backend.matrix(rows, output.size)
        self._prepare()

    def refresh(self) -> None:
        """Follow a new forward pass."""
        self._scratch.refresh()

    def push_forward(self) -> None:
        """From the open loop's tangent of `commands`, fill all three with the closed loop's."""
        self._backend.fill(self._states, 0)
        self._onward()
        if self.outputs is not None:
            self._backend.j_dot(self._slopes.of_output, self._after, self.outputs, False)

    def pull_back(self) -> None:
        """The transpose: add to `commands` all that the three cotangents owe to them."""
        self._backend.fill(self._states, 0)
        if self.outputs is not None:
            self._backend.j_dot(self._slopes.of_output, self.outputs, self._after, True)
        self._backward()

    @abstractmethod
    def _prepare(self) -> None: ...

    @abstractmethod
    def _onward(self) -> None: ...

    @abstractmethod
    def _backward(self) -> None: ...

    def _response(self, start: int, stop: int) -> _Response:
        self._scratch.rewind()  # they take turns
        states = [state.window(self._steps[start:stop]) for state in self._layers]
        site = Site(self._net.last)
        passes = Linearization(self._net, self._scratch, self._weights, states, [site], True)
        return _Response(passes, passes.of_inputs, passes.signals[site])


class _ByGains(Feedback):
    """A net without memory responds by a matrix K, so the loop is one matrix, ``A + B K C``."""

    def _prepare(self) -> None:
        matrix, (rows, width) = self._backend.matrix, self.observations.shape
        self._whole = self._response(0, len(self._steps))
        self._gains = matrix(rows, self.commands.shape[1] * width)
        self._closed = matrix(*self._slopes.by_state.shape)
        self._scan = [(self._closed[at], self._before[at], self._after[at]) for at in self._rows]

    def refresh(self) -> None:
        super().refresh()
        backend, slopes, whole = self._backend, self._slopes, self._whole
        for index, gains in enumerate(_matrix_rows(self._gains, self.commands.shape[1])):
            backend.fill(whole.commands, 0)
            backend.fill(whole.commands[:, index : index + 1], 1)
            whole.passes.vjp(None)
            backend.copy(whole.observations, gains)
        backend.copy(slopes.by_state, self._closed)
        of_b, of_closed = (
            _matrix_rows(each, self._states.shape[1]) for each in (slopes.by_command, self._closed)
        )
        for by_command, closed in zip(of_b, of_closed, strict=True):
            backend.j_dot(self._gains, by_command, self.observations, True)
            backend.j_dot(slopes.of_observation, self.observations, closed, True, increment=True)

    def _onward(self) -> None:
        j_dot, slopes = self._backend.j_dot, self._slopes
        j_dot(slopes.by_command, self.commands, self._after, False)
        for closed, before, after in self._scan:
            j_dot(closed, before, after, False, increment=True)
        j_dot(slopes.of_observation, self._before, self.observations, False)
        j_dot(self._gains, self.observations, self.commands, False, increment=True)

    def _backward(self) -> None:
        j_dot, slopes = self._backend.j_dot, self._slopes
        j_dot(self._gains, self.commands, self.observations, True, increment=True)
        j_dot(slopes.of_observation, self.observations, self._before, True, increment=True)
        for closed, before, after in reversed(self._scan):
            j_dot(closed, after, before, True, increment=True)
        j_dot(slopes.by_command, self._after, self.commands, True, increment=True)


class _Turn(NamedTuple):
    """One step's views of the signals, and the response that is due at it."""

    slopes: Slopes
    before: Array
    after: Array
    observation: Array
    command: Array
    response: _Response
    #: The observations that it takes and the commands that it gives: the loop's, and its own.
    taken: tuple[Array, Array]
    given: tuple[Array, Array]


class _ByWindows(Feedback):
    """A net with memory responds through its own passes, over windows as of a truncation.

    At step t, counted from 1, let s be the largest power of two that divides t. The last s
    observations are then passed on to the next s commands. As in a Fenwick tree, that joins each
    observation to each later command just once, in about ``T log T`` steps, whatever the layers.
    """

    def _prepare(self) -> None:
        self._still = self._backend.vector(self._net.size)
        self._turns = [self._turn(step) for step in range(len(self._steps))]

    def _turn(self, step: int) -> _Turn:
        reach, rows_of, at = (step + 1) & -(step + 1), self._layers[0].rows, self._rows[step]
        start, stop = step + 1 - reach, min(step + reach, len(self._steps))
        response = self._response(start, stop)
        taken, given = rows_of(range(start, step + 1)), rows_of(range(step, stop))
        return _Turn(
            Slopes(*(each[at] for each in self._slopes[:3])),
            self._before[at],
            self._after[at],
            self.observations[at],
            self.commands[at],
            response,
            (self.observations[taken], response.observations[: taken.stop - taken.start]),
            (self.commands[given], response.commands[given.start - taken.start :]),
        )

    def _onward(self) -> None:
        backend = self._backend
        for slopes, before, after, observation, command, response, taken, given in self._turns:
            backend.j_dot(slopes.of_observation, before, observation, False)
            backend.fill(response.observations, 0)
            backend.copy(*taken)
            response.passes.jvp(self._still)
            backend.combine(1, given[0], 1, given[1], given[0])
            backend.j_dot(slopes.by_state, before, after, False)
            backend.j_dot(slopes.by_command, command, after, False, increment=True)

    def _backward(self) -> None:
        backend = self._backend
        for turn in reversed(self._turns):
            slopes, before, after, observation, command, response, taken, given = turn
            backend.j_dot(slopes.by_command, after, command, True, increment=True)
            backend.j_dot(slopes.by_state, after, before, True, increment=True)
            backend.fill(response.commands, 0)
            backend.copy(*given)
            response.passes.vjp(None)
            backend.combine(1, taken[0], 1, taken[1], taken[0])
            backend.j_dot(slopes.of_observation, observation, before, True, increment=True)


def feedback_of(
    loop: ClosedLoop, backend: Backend, weights: Array, states: Sequence[State], steps: range
) -> Feedback:
    """The kind that suits the net."""
    kind = _ByWindows if loop.controller.remembers else _ByGains
    return kind(loop, backend, weights, states, steps)


def _matrix_rows(flattened: Array, count: int) -> list[Array]:
    """Views of each of the `count` rows of matrices that are flattened."""
    width = flattened.shape[1] // count
    return [flattened[:, row * width : (row + 1) * width] for row in range(count)]
