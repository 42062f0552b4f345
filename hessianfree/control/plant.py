"""A plant that is given by its step function, with the task that a net is to do with it."""

import copy
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from hessianfree.control.formula_map import FormulaMap
from hessianfree.control.loop import Dynamics
from hessianfree.control.maps import FunctionMap, Map, side_by_side
from hessianfree.formulas.language import as_text, require_usable_name
from hessianfree.formulas.systems import names_in
from hessianfree.support import validation

Drawn: TypeAlias = ArrayLike | Callable[[np.random.Generator], ArrayLike]
Formulas: TypeAlias = str | Sequence[str]

# A function is first tried on a number of rows that no plant has columns, to show a transposition.
_TRIAL_ROWS = 211


class Trajectories(NamedTuple):
    """What a rollout went through. Each array is of shape (starts, steps, columns)."""

    #: After each step.
    states: np.ndarray
    outputs: np.ndarray
    #: At each step, what the net was shown, and what it answered.
    observations: np.ndarray
    commands: np.ndarray


class StepPlant:
    """A system for a net to control. Pass it as ``inputs``, with ``targets=None``.

    The net's inputs are the observations, and its outputs are the commands. The loss compares the
    plant's outputs after each step with the `goal`, and is differentiated round the loop.

    Parameters
    ----------
    step : dict or callable
        For each state's name, the formula of its next value. Or a NumPy function ``step(x, u)`` of
        a row of states and of commands for each start, which returns the next states.
    starts : array_like of shape (starts, states), or callable
        A function ``starts(rng)`` draws new ones for each update. Errors are then measured on one
        draw that no update sees.
    steps : int
    goal : array_like
        The wanted outputs, broadcast to (starts, steps, outputs). NaN leaves one free.
    settle : int
        The first steps, whose outputs do not count.
    effort : float, or one for each command
        Adds ``effort / 2 * command²`` to the loss at every step. ``test_err`` leaves it out.
    commands : str or list of str
        What the formulas call the net's outputs.
    observe, output : list of str, or callable
        Formulas, or a function ``f(x)``, for what the net sees and for what the loss sees. Both
        are the state by default, which for the net is followed by the signals.
    signals : dict
        What comes from outside, such as a reference or a disturbance: for each name, values that
        broadcast to (starts, steps), or a function of ``rng`` that draws them. Formulas use the
        names, and functions get the signals as the columns of one more argument.
    define : dict
        Names for numbers and for parts of formulas. Each may use the ones before it. Letter case
        matters in all names of your own.

    Attributes
    ----------
    starts, steps, goal, settle, effort, signals
        They may be set or edited at any time, by a callback too.
    """

    def __init__(
        self,
        step: Mapping[str, str] | Callable[..., Any],
        starts: Drawn,
        steps: int,
        *,
        goal: ArrayLike = 0.0,
        settle: int = 0,
        effort: ArrayLike = 0.0,
        commands: Formulas = "u",
        observe: Formulas | Callable[..., Any] | None = None,
        output: Formulas | Callable[..., Any] | None = None,
        signals: Mapping[str, Drawn] | None = None,
        define: Mapping[str, str | float] | None = None,
    ) -> None:
        if not isinstance(signals, Mapping | None) or not isinstance(define, Mapping | None):
            raise TypeError("signals and define must be dicts, from names to their values")
        self.starts, self.steps, self.signals = starts, steps, dict(signals or {})
        self.goal, self.settle, self.effort = goal, settle, effort
        self._signal_names = tuple(self.signals)
        self._formulas = None
        if isinstance(step, Mapping):
            self._formulas = _Formulas(tuple(step), _listed(commands), tuple(self.signals), define)
            self._step: Map = self._formulas.of_step(list(step.values()))
        elif callable(step):
            self._step = FunctionMap("step", step)
        else:
            raise TypeError(
                'step must be a dict of formulas, such as {"x": "x + 0.1 * u"}, or a function '
                f"step(x, u), not {step!r}"
            )
        size = self._step.size or self._drawn_starts(np.random.default_rng(0)).shape[1]
        vars(self._step).update(size=size)
        widths = [size, len(self.signals)] if self.signals else [size]
        self._observe = self._of_state("observe", observe) or side_by_side(*widths)
        self._output = self._of_state("output", output) or side_by_side(size)
        self._scores_state = output is None
        self._targets(*self._inputs(np.random.default_rng(0)).shape[:2])  # refuses bad ones now
        self._effort()

    def simulate(
        self,
        net: Any,
        starts: Drawn | None = None,
        steps: int | None = None,
        signals: Mapping[str, Drawn] | None = None,
    ) -> Trajectories:
        """Let a net control the plant.

        Parameters
        ----------
        net : FFNet or RNNet
        starts, steps, signals : optional
            To use instead of the plant's own. Signals that are not named stay as they are.

        Returns
        -------
        Trajectories
            The `states`, `outputs`, `observations` and `commands`, each of shape
            (starts, steps, columns).
        """
        other = copy.copy(self)
        other.starts = self.starts if starts is None else starts
        other.steps = self.steps if steps is None else steps
        other.signals = self.signals | dict(signals or {})
        other._output = side_by_side(size := self._step.size)
        inputs = other._inputs(np.random.default_rng(0))
        other.starts, given = inputs[:, 0, :size], inputs[..., size:]
        other.signals = dict(zip(other.signals, np.moveaxis(given, -1, 0), strict=True))
        observations, *_, commands, states = net.forward(other)
        arguments = (x.reshape(-1, x.shape[-1]).astype(float) for x in (states, given) if x.size)
        outputs = self._output(*arguments).reshape(*states.shape[:2], -1).astype(states.dtype)
        return Trajectories(states, outputs, observations, commands)

    def __repr__(self) -> str:
        states = ", ".join(self._formulas.states) if self._formulas else f"{self._step.size} states"
        return f"<StepPlant of {states}, over {self.steps} steps>"

    @property
    def _draws(self) -> list[Callable[..., Any]]:
        """The functions that draw its starts and signals."""
        return [each for each in (self.starts, *self.signals.values()) if callable(each)]

    def _checksum(self) -> int:
        """Of its formulas and settings as they are now. Functions cannot be told apart."""
        settings = {x: getattr(self, x) for x in ("starts", "steps", "goal", "settle", "effort")}
        settings |= {f"signals[{name!r}]": values for name, values in self.signals.items()}
        maps = self._step, self._observe, self._output
        total = zlib.crc32(repr([x for x in maps if isinstance(x, FormulaMap)]).encode())
        for name, given in sorted(settings.items()):
            values = validation.real_array(name, [] if callable(given) else given, np.float64)
            total = zlib.crc32(f"{name}{values.shape}".encode() + values.tobytes(), total)
        return total

    def _dynamics(self, inputs: int, outputs: int) -> Dynamics:
        """Its functions, for a net with so many inputs and outputs."""
        if inputs != self._observe.size:
            raise ValueError(
                f"the plant shows the net {self._observe.size} values, so the net must have as "
                f"many inputs, not {inputs}"
            )
        if self._formulas and outputs != len(names := self._formulas.commands):
            raise ValueError(
                f"the net must have an output for each of the plant's commands, {list(names)}, "
                f"not {outputs}"
            )
        if np.shape(self._effort()) not in ((), (outputs,)):
            raise ValueError(f"effort must be one number, or one for each of {outputs} commands")
        if not self._formulas:
            state, *signals = self._trial_arguments()
            with np.errstate(all="ignore"):
                self._step(state, np.zeros((len(state), outputs)), *signals)
        return Dynamics(self._step, self._observe, self._output, len(self.signals))

    def _inputs(self, rng: np.random.Generator) -> np.ndarray:
        """Those of a `ClosedLoop`."""
        starts, steps = self._drawn_starts(rng), validation.whole_number("steps", self.steps, 1)
        if sorted(self.signals) != sorted(names := self._signal_names):
            raise ValueError(f"the plant's signals are {list(names)}, not {list(self.signals)}")
        count, size = starts.shape
        inputs = np.zeros((count, steps, size + len(names)))
        inputs[:, 0, :size] = starts
        for column, name in enumerate(names, size):
            label = f"signals[{name!r}]"
            values = _drawn(label, self.signals[name], rng)
            inputs[..., column] = _broadcast(label, values, "starts, steps", (count, steps))
        return inputs

    def _targets(self, count: int, steps: int) -> np.ndarray:
        """Those of the first steps. If these are not all, it has that much less time to settle."""
        goal = validation.real_array("goal", self.goal, np.float64)
        validation.require_finite("goal", goal, allow_nan=True)
        shape = count, int(self.steps), self._output.size
        goal = goal[..., None] if shape[2] == 1 and goal.shape[-1:] == (self.steps,) else goal
        targets = _broadcast("goal", goal, "starts, steps, outputs", shape).copy()
        is_free = np.isnan(targets)
        is_free[:, : validation.whole_number("settle", self.settle, 0)] = True
        if is_free.all():
            raise ValueError(
                "nothing is wanted of the plant: the goal must not be all NaN, and settle, "
                f"{self.settle}, must be less than steps, {self.steps}"
            )
        if steps < shape[1]:
            is_free = is_free[:, np.arange(1, steps + 1) * shape[1] // steps - 1]
            for step in reversed(range(shape[1] - 1)):  # where there is no goal, aim at the next
                np.copyto(targets[:, step], targets[:, step + 1], where=np.isnan(targets[:, step]))
        return np.where(is_free, np.nan, targets[:, :steps])

    def _likely_observations(self, most_starts: int) -> np.ndarray:
        """Those of starts that stand still, or go straight to any goal of the state."""
        inputs, size = self._inputs(np.random.default_rng(0)), self._step.size
        targets = self._targets(*inputs.shape[:2])[:most_starts, -1:]
        inputs = inputs[:most_starts]
        starts = inputs[:, :1, :size]
        way = np.nan_to_num(targets - starts) if self._scores_state else 0
        inputs[..., :size] = starts + np.linspace(0, 1, inputs.shape[1])[:, None] * way
        with np.errstate(all="ignore"):
            seen = self._observe(*self._split(inputs.reshape(-1, inputs.shape[-1])))
        return np.where(np.isfinite(seen), seen, np.nan)

    def _split(self, rows: np.ndarray) -> list[np.ndarray]:
        """The states, and the signals if there are any."""
        return [part for part in np.split(rows, [self._step.size], axis=1) if part.size]

    def _effort(self) -> Any:
        return validation.non_negative_each("effort", self.effort)

    def _drawn_starts(self, rng: np.random.Generator) -> np.ndarray:
        starts, size = _drawn("starts", self.starts, rng), self._step.size
        if starts.ndim == 1 and size:
            starts = starts[:, None] if size == 1 else starts[None]
        if starts.ndim != 2 or not starts.size or starts.shape[1] != (size or starts.shape[1]):
            raise ValueError(
                f"starts must have shape (starts, {size or 'states'}), not {starts.shape}"
            )
        return starts

    def _trial_arguments(self) -> list[np.ndarray]:
        first = self._inputs(np.random.default_rng(0))[:, 0]
        return self._split(first[np.arange(_TRIAL_ROWS) % len(first)])

    def _of_state(self, name: str, given: Any) -> Map | None:
        if callable(given):
            function = FunctionMap(name, given)
            with np.errstate(all="ignore"):
                function.size = function(*self._trial_arguments()).shape[1]
            return function
        if given is None:
            return None
        if self._formulas is None:
            raise TypeError(f"{name} must be a function, like step, whose states have no names")
        return self._formulas.of_state(name, given)


class _Formulas:
    """The names that a plant's formulas share."""

    def __init__(
        self,
        states: tuple[str, ...],
        commands: tuple[str, ...],
        signals: tuple[str, ...],
        define: Mapping[str, str | float] | None,
    ) -> None:
        self.states, self.commands, self._signals = states, commands, signals
        self._definitions = [(name, _text(value)) for name, value in (define or {}).items()]
        self._names = [*states, *commands, *signals, *(define or {})]
        for name in self._names:
            require_usable_name(name)
            if self._names.count(name) > 1:
                raise ValueError(f"the plant has two things called {name!r}")

    def of_step(self, given: Sequence[Any]) -> Map:
        """The map of the state and the commands."""
        texts = tuple(map(_text, given))
        if idle := [name for name in self.commands if name not in self._needed_by(texts)]:
            raise ValueError(
                f"no formula of step uses the command {idle[0]!r}: name the net's outputs in "
                "commands="
            )
        return self._map(texts, self.states, self.commands)

    def of_state(self, name: str, given: Any) -> Map:
        """A map of the state alone."""
        texts = tuple(map(_text, _listed(given)))
        if used := sorted(self._needed_by(texts) & set(self.commands)):
            raise ValueError(
                f"{name} cannot use the command {used[0]!r}: keep it in a state of its own, as "
                f'in "last_{used[0]}": "{used[0]}"'
            )
        return self._map(texts, self.states)

    def _map(self, texts: tuple[str, ...], *varying: tuple[str, ...]) -> Map:
        needed = self._needed_by(texts)
        definitions = tuple(pair for pair in self._definitions if pair[0] in needed)
        return FormulaMap(texts, (*varying, self._signals), len(varying), definitions)

    def _needed_by(self, texts: Sequence[str]) -> set[str]:
        needed = set().union(*(names_in(text, self._names) for text in texts))
        for name, text in reversed(self._definitions):
            needed |= names_in(text, self._names) if name in needed else set()
        return needed


def _listed(given: Any) -> tuple[Any, ...]:
    listed = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not listed:
        raise ValueError("commands, observe and output must each have at least one entry")
    return listed


def _text(given: Any) -> str:
    return repr(float(given)) if isinstance(given, int | float | np.number) else as_text(given)


def _drawn(name: str, given: Drawn, rng: np.random.Generator) -> np.ndarray:
    values = validation.real_array(name, given(rng) if callable(given) else given, np.float64)
    validation.require_finite(name, values)
    return values


def _broadcast(name: str, values: np.ndarray, axes: str, shape: tuple[int, ...]) -> np.ndarray:
    try:
        return np.broadcast_to(values, shape)
    except ValueError:
        raise ValueError(
            f"{name} must broadcast to ({axes}), which is {shape}, and has shape {values.shape}"
        ) from None
