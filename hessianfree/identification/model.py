"""What users call."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, NamedTuple, Self, cast

import numpy as np

from hessianfree import nn
from hessianfree.backend import Backend
from hessianfree.identification import arguments, plotting, tuning
from hessianfree.identification.arguments import Units
from hessianfree.identification.records import Records, Windows, delay, interpolated
from hessianfree.identification.search import Search
from hessianfree.identification.states import initial_states
from hessianfree.identification.system import System
from hessianfree.objective.starts import SequenceState
from hessianfree.rnnet import RNNet
from hessianfree.saving.estimators import SavedEstimator
from hessianfree.support import pictures, validation
from hessianfree.support.pipeline import Form, Pipeline

_LEAST_MEASUREMENTS = 10


class ModelState(NamedTuple):
    """Where a simulation stands, in the net's units."""

    state: np.ndarray
    #: The latest inputs, which the dead times still hold back.
    inputs: np.ndarray


@dataclass(eq=False)
class StateSpaceModel(SavedEstimator):
    """A model of a dynamical system: a linear state-space system with a small net beside it.

    It minimises the error of a free-running simulation. Whatever is not given is chosen from the
    records, by how probable it makes them. It follows scikit-learn's conventions, and does not
    need it.

    Parameters
    ----------
    order : int, optional
        The number of states. Dead times need none.
    hidden : int, optional
        The units of the net; 0 for a linear model.
    max_time : float, optional
        Seconds after which `fit` ends with the best model so far. It is checked between updates.
    random_state : int, RandomState or Generator, optional
        With one, a fit repeats exactly, unless `max_time` cuts it short.
    use_gpu : bool
        Whether the simulations and their derivatives run on the GPU.

    Attributes
    ----------
    order_, hidden_ : int
    delays_ : ndarray of int
        The dead time of each input, in steps.
    rmse_ : ndarray
        Of each output on the training records, in windows of up to 1,024 steps.
    net_ : RNNet
        One `nn.StateSpace`. It works on standardised values, and on inputs that have been delayed.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Only if `u` had names for its columns.
    """

    order: int | None = None
    _: KW_ONLY
    hidden: int | None = None
    max_time: float | None = None
    random_state: Any = None
    use_gpu: bool = False

    def fit(self, u: Any, y: Any) -> Self:
        """Identify the system. If that fails or is interrupted, the model stays as it was.

        Parameters
        ----------
        u, y : array_like of shape (steps,) or (steps, columns), or lists of them
            The inputs and the outputs of one record or of several, at one even rate. NaN is a
            missing measurement; an input is interpolated across it.

        Returns
        -------
        self
        """
        order, hidden, seconds = self._checked_parameters()
        inputs, outputs = arguments.matrices("u", u), arguments.matrices("y", y)
        arguments.require_paired("y", inputs, outputs)
        input_units, output_units = Units.of("u", inputs), Units.of("y", outputs)
        records = Records(
            [interpolated(input_units.apply(each)) for each in inputs],
            [output_units.apply(each) for each in outputs],
        )
        _require_enough(records)
        blank = self._net(inputs[0].shape[1], nn.StateSpace(outputs[0].shape[1], 1, 0), None)
        names = blank._learner.format.named_after(arguments.as_list(u), arguments.as_list(y))
        arguments.require_same_order(u, y, names.input_columns)
        with _device_of(blank) as device:
            search = Search(
                device, order, hidden, seconds, np.random.default_rng(self.random_state)
            )
            fit = search.run(records)
            head = tuning.FIT.head + search.delays.max()
            starts = Windows.of(
                [delay(each[:head], search.delays) for each in records.inputs],
                [each[:head] for each in records.outputs],
            )
            first = _first_states(device, fit.system, fit.errors.noise, starts)
        net = self._net(inputs[0].shape[1], fit.system.layer, fit.system.weights())
        net.W[-fit.system.order :] = first.mean(axis=0)
        net.input_columns, net.target_columns = names.names
        self.net_, self.delays_ = net, search.delays
        self.rmse_ = fit.errors.rms * output_units.scale
        self._units = (*input_units,), (*output_units,)
        self._noise, self._gives_vectors = fit.errors.noise, np.ndim(arguments.as_list(y)[0]) == 1
        return self

    @property
    def order_(self) -> int:
        """The number of states."""
        return self._system().order

    @property
    def hidden_(self) -> int:
        """The units of the net."""
        return self._system().hidden

    @property
    def n_features_in_(self) -> int:
        """The number of inputs."""
        return self._fitted_net().shape[0]

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the inputs."""
        if (names := self._fitted_net().input_columns) is None:
            raise AttributeError("the model was fitted on inputs without names")
        return np.array(names, object)

    def simulate(self, u: Any, y_init: Any = None) -> Any:
        """Compute the outputs from the inputs alone.

        Parameters
        ----------
        u : array_like, or a list of them
            As for `fit`.
        y_init : array_like, or a list of them, optional
            The outputs at the first steps, from which the initial state is estimated. Without
            them it is the mean of those that the training records started in.

        Returns
        -------
        ndarray, or a list of them
            With a row for each of `u`.

        Raises
        ------
        OverflowError
            If the simulation diverges.
        """
        results = [self._as_given(outputs) for outputs, _ in self._runs(u, y_init)]
        return results if arguments.are_several(u) else results[0]

    def predict(self, u: Any) -> Any:
        """The same as ``simulate(u)``."""
        return self.simulate(u)

    def final_state(self, u: Any, y_init: Any = None) -> Any:
        """Where ``simulate(u, y_init)`` ends, for `step` to go on from."""
        results = [state for _, state in self._runs(u, y_init)]
        return results if arguments.are_several(u) else results[0]

    def step(self, u: Any, state: ModelState | None = None) -> tuple[Any, ModelState]:
        """Advance by one sample, for use in a live loop.

        Parameters
        ----------
        u : float, or array_like of shape (inputs,)
        state : optional
            From the last call or from `final_state`; None starts as `simulate` does. It is not
            changed.

        Returns
        -------
        output : float, or ndarray of shape (outputs,)
        state
        """
        net = self._fitted_net()
        given = validation.real_array("u", net._learner.format.input_columns.matched("u", u), float)
        if given.ndim > 1 or given.size != net.shape[0]:
            raise ValueError(f"u must have shape ({net.shape[0]},), not {given.shape}")
        validation.require_finite("u", given.ravel())
        if not isinstance(state, ModelState | None):
            raise TypeError("state must be None, or what step or final_state returned")
        now = Units(*self._units[0]).apply(given.reshape(1, -1))
        inputs = now if state is None else np.vstack([state.inputs, now])
        outputs, end = self._advance(inputs, len(inputs) - 1, state and state.state)
        return self._as_given(outputs)[0], end

    def score(self, u: Any, y: Any) -> float:
        """R² of a simulation, as the mean over the outputs that have been measured.

        The first 50 steps of each record, or its first half if that is less, set the initial state
        and are not scored.
        """
        measured, simulated, heads = self._compared(u, y)
        y, y_sim = (
            np.concatenate([each[head:] for each, head in zip(records, heads, strict=True)])
            for records in (measured, simulated)
        )
        if not (is_measured := ~np.isnan(y).all(axis=0)).any():
            raise ValueError("y has no measurement after the steps that set the initial state")
        y, y_sim = y[:, is_measured], y_sim[:, is_measured]
        errors, variances = np.nanmean((y - y_sim) ** 2, axis=0), np.nanvar(y, axis=0)
        shares = np.divide(errors, variances, out=1.0 * (errors > 0), where=variances > 0)
        return float(1 - shares.mean())

    def plot(self, u: Any, y: Any, path: pictures.Destination = False) -> Any:
        """Draw the simulation that `score` judges beside the measurement, with their difference.

        Parameters
        ----------
        u, y : array_like, or lists of them
        path : path, optional
            A file to save the picture to. Otherwise it is left open, for ``pyplot.show()``.

        Returns
        -------
        matplotlib.figure.Figure
        """
        figure = plotting.comparison(*self._compared(u, y), self.net_.target_columns)
        if path:
            pictures.present(figure, path, "simulation")
        return figure

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def set_params(self, **params: Any) -> Self:
        """Change some of the constructor's arguments."""
        if unknown := sorted(params.keys() - self.get_params().keys()):
            raise ValueError(f"{unknown} are not among the parameters {list(self.get_params())}")
        vars(self).update(params)
        return self

    def __sklearn_tags__(self) -> Any:
        from sklearn import utils

        return utils.Tags(
            "regressor",
            utils.TargetTags(required=True, multi_output=True),
            regressor_tags=utils.RegressorTags(),
            input_tags=utils.InputTags(one_d_array=True, allow_nan=True),
        )

    def _checked_parameters(self) -> tuple[int | None, int | None, float]:
        order, hidden, seconds = self.order, self.hidden, self.max_time
        return (
            None if order is None else validation.whole_number("order", order, 1),
            None if hidden is None else validation.whole_number("hidden", hidden, 0),
            math.inf
            if seconds in (None, math.inf)
            else validation.non_negative("max_time", seconds),
        )

    def _net(self, inputs: int, layer: nn.StateSpace, weights: np.ndarray | None) -> RNNet:
        layers = [nn.Input(inputs), layer]
        return RNNet(layers, load_weights=weights, dtype=np.float64, use_gpu=self.use_gpu, rng=0)

    def _fitted_net(self) -> RNNet:
        net = super()._fitted_net()
        net.use_gpu = self.use_gpu
        return net

    def _restore_fitted(self, state: dict[str, Any]) -> None:
        for name in "delays_", "rmse_", "_units", "_noise", "_gives_vectors":
            setattr(self, name, state[name])

    def _pipeline(self) -> Pipeline:
        net, ((mean, scale), outputs) = self._fitted_net(), self._units
        inputs = mean, np.where(scale, scale, np.inf)
        form: Form = "vector" if self._gives_vectors else "columns"
        return Pipeline(net, inputs, outputs, form, self.delays_.tolist())

    def _system(self) -> System:
        net = self._fitted_net()
        return System.of(cast(nn.StateSpace, net._learner.model.layers[1]), net.W)

    def _runs(self, u: Any, y_init: Any) -> Iterator[tuple[np.ndarray, ModelState]]:
        """For each record, the outputs in the net's units and the final state."""
        columns, (input_units, output_units) = self._fitted_net()._learner.format, self._units
        inputs, heads = arguments.matrices("u", u, columns.input_columns), None
        if y_init is not None:
            heads = arguments.matrices("y_init", y_init, columns.target_columns)
            arguments.require_paired("y_init", inputs, heads, may_be_shorter=True)
        for index, record in enumerate(inputs):
            record = interpolated(Units(*input_units).apply(record))
            if heads is None:
                yield self._advance(record, 0, None)
                continue
            head, most = Units(*output_units).apply(heads[index]), self.delays_.max()
            outputs, end = self._advance(record, 0, self._estimated(record, head, 0))
            # The first steps are driven by inputs from before the record, which are not known.
            if most and np.isfinite(head[most:]).sum() > 2 * self.order_:
                outputs[most:], end = self._advance(
                    record, most, self._estimated(record, head, most)
                )
            yield outputs, end

    def _estimated(self, inputs: np.ndarray, outputs: np.ndarray, step: int) -> np.ndarray:
        """The state at a step, from the outputs that follow."""
        windows = Windows.of([delay(inputs, self.delays_)[step : len(outputs)]], [outputs[step:]])
        with _device_of(self.net_) as device:
            return _first_states(device, self._system(), self._noise, windows)[0]

    def _advance(self, inputs: np.ndarray, step: int, state: Any) -> tuple[np.ndarray, ModelState]:
        """Simulate from the state at a step; the inputs before it only fill the dead times."""
        start = None if state is None else SequenceState([None, None], [None, state])
        with _device_of(self.net_):
            outputs, end = self.net_._advance(delay(inputs, self.delays_)[None, step:], None, start)
        if not np.isfinite(outputs[1]).all():
            raise OverflowError("the simulation diverges: the inputs may lie far outside the fit's")
        held = inputs[max(len(inputs) - self.delays_.max(), 0) :].copy()
        return outputs[1][0], ModelState(end.memories[1][0], held)

    def _as_given(self, outputs: np.ndarray) -> np.ndarray:
        values = Units(*self._units[1]).undo(outputs)
        return values[:, 0] if self._gives_vectors else values

    def _compared(self, u: Any, y: Any) -> tuple[list[np.ndarray], list[np.ndarray], list[int]]:
        """The measured and the simulated records, and the steps that have set their states."""
        columns = self._fitted_net()._learner.format
        inputs = arguments.matrices("u", u, columns.input_columns)
        measured = arguments.matrices("y", y, columns.target_columns)
        arguments.require_paired("y", inputs, measured)
        arguments.require_same_order(u, y, columns.input_columns)
        heads = [min(tuning.FIT.head + self.delays_.max(), (len(x) + 1) // 2) for x in measured]
        runs = self._runs(inputs, [each[:head] for each, head in zip(measured, heads, strict=True)])
        return measured, [Units(*self._units[1]).undo(outputs) for outputs, _ in runs], heads


@contextmanager
def _device_of(net: RNNet) -> Iterator[Backend]:
    with net._learner.locked():
        yield net._learner.backend


def _first_states(
    device: Backend, system: System, noise: np.ndarray, windows: Windows
) -> np.ndarray:
    """From several guesses, since a sensor that saturates shows no way from a poor one."""
    guesses = np.random.default_rng(0).standard_normal((tuning.FIT.guesses, system.order))
    guesses[0] = 0
    return initial_states(device, system, windows, noise, guesses if system.hidden else guesses[:1])


def _require_enough(records: Records) -> None:
    known = sum((~np.isnan(y)).any(axis=1).sum() for y in records.outputs if len(y) > 1)
    if known < _LEAST_MEASUREMENTS:
        raise ValueError(
            f"y must have at least {_LEAST_MEASUREMENTS} steps with a measurement, in records of "
            f"two steps or more, not {known}. A record has a row for each step"
        )
