"""The recurrent net."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hessianfree.backend import Array
from hessianfree.ffnet import FFNet
from hessianfree.nn import Layer, blueprint
from hessianfree.nn.model import Model
from hessianfree.nonlinearities.stateful import is_plain_continuous
from hessianfree.objective.data import Dataset, Source
from hessianfree.objective.forward import ForwardPass
from hessianfree.objective.results import collected
from hessianfree.objective.starts import SequenceState, WithState
from hessianfree.objective.truncation import Truncation
from hessianfree.support import validation
from hessianfree.support.overrides import built_in, is_overridden
from hessianfree.training.access import from_learner, locked


@built_in
class RNNet(FFNet):
    """A recurrent neural network.

    Its data are arrays of shape (sequences, steps, features), lists of (steps, features) arrays
    that differ in length, or a plant. `WithState` gives sequences their initial states.

    Parameters
    ----------
    shape : list of int, or list of nn.Layer
        As for `FFNet`. Among layer objects, `nn.Recurrent`, `nn.LSTM`, `nn.GRU` and
        `nn.StateSpace` recur.
    rec_layers : list of int, optional
        The layers that recur: by default the hidden ones. Not for layer objects.
    W_rec_params : dict, optional
        Keywords of `init_weights` for the recurrent matrices. By default they are orthogonal, and
        a disturbance fades slowly.
    truncation : (n, k), optional
        Cuts derivatives off at the starts of windows of `k` steps, which end every `n` steps and at
        the last. A target belongs to the first window that holds it. At steps in no window, a
        target is refused, and losses on hidden layers are not trained.
    **kwargs
        As for `FFNet`.

    Attributes
    ----------
    rec_layers : list of int
    """

    truncation = from_learner("truncation", "The windows of truncated derivatives, or None.")

    def __init__(
        self,
        shape: Sequence[int] | Sequence[Layer],
        rec_layers: Sequence[int] | None = None,
        W_rec_params: Mapping[str, Any] | None = None,
        truncation: tuple[int, int] | None = None,
        **kwargs: Any,
    ) -> None:
        Truncation.parse(truncation)
        self.rec_layers: Any = rec_layers
        self._W_rec_params = W_rec_params
        super().__init__(shape, **kwargs)
        if truncation is not None:
            self._learner.model.require_causal("a truncation")
        self.truncation = truncation

    @locked
    def predict(self, x: Any, return_std: bool = False, *, state: Any = None, **kwargs: Any) -> Any:
        """Compute the output layer at every step.

        Parameters
        ----------
        x : array_like, or list of arrays
        state : (activations, memories), optional
            What the sequences go on from, as `final_state` or `step` gave it.
        return_std, **kwargs
            As for `FFNet.predict`.

        Returns
        -------
        ndarray, or a list of them
        """
        if isinstance(x, WithState) and state is None and is_overridden(self, "forward"):
            x, state = x.inputs, x.state
        if state is None or return_std or kwargs:
            return super().predict(
                x if state is None else WithState(x, state), return_std, **kwargs
            )
        if not isinstance(state, tuple | list) or len(state) != 2:
            raise TypeError("state must be a pair (activations, memories), as final_state gives")
        return self.forward(x, self.W, init_activations=state[0], init_state=state[1])[-1]

    @locked
    def forward(
        self,
        inputs: Any,
        params: ArrayLike | None = None,
        deriv: bool = False,
        init_activations: Sequence[Any] | None = None,
        init_state: Sequence[Any] | None = None,
    ) -> Any:
        """Compute every layer's output at every step.

        Afterwards each stateful nonlinearity's ``state`` is the one that it ended in.

        Parameters
        ----------
        inputs : array_like, list of arrays, or Plant
        params : array_like, optional
            Weights to use instead of `W`.
        deriv : bool
            Whether to return the derivatives of the nonlinearities too.
        init_activations : list, optional
            For each layer, None or its output at the step before the first.
        init_state : list, optional
            For each layer, None or the state of its nonlinearity, LSTM cells or `nn.StateSpace`.

        Returns
        -------
        list of ndarray, or two of them with `deriv`
            For sequences that differ in length, each layer has a list of arrays.
        """
        start = self._start(init_activations, init_state)
        data = self._learner.format.unlabelled("inputs", inputs)
        weights = self._weights_on_device(params, "params")
        evaluator = self._learner.evaluator(data)

        def of(part: Source) -> Any:
            return collected(part, evaluator.forward_passes(part, weights, deriv, start), deriv)

        if not any(nonlinearity.stateful for nonlinearity in self.layers):
            return evaluator.by_groups(data, of) if start is None else of(data)
        # In one piece, so that the states that are left are those of all the sequences.
        (forward,) = evaluator.forward_passes(data, weights, deriv, start, whole=True)
        result = collected(data, [forward], deriv)
        memories = self._final_state(forward, data, weights, start).memories
        for nonlinearity, memory in zip(self.layers, memories, strict=True):
            if is_plain_continuous(nonlinearity):
                nonlinearity.state = memory
        return result

    @locked
    def final_state(
        self,
        inputs: Any,
        init_activations: Sequence[Any] | None = None,
        init_state: Sequence[Any] | None = None,
    ) -> SequenceState:
        """Run sequences, and return where each stands after its own last step.

        Parameters
        ----------
        inputs, init_activations, init_state
            As for `forward`.

        Returns
        -------
        activations : list of ndarray
            Each layer's last output, of shape (sequences, units). The second half of a
            bidirectional layer ends at the first step.
        memories : list
            For each layer, an LSTM's cells in the same form, a nonlinearity's state, or None.
            The two suit ``init_activations`` and ``init_state``, and together `step`.
        """
        start = self._start(init_activations, init_state)
        data = self._learner.format.unlabelled("inputs", inputs)
        weights = self._weights_on_device(None)
        if is_overridden(self, "forward"):
            raise TypeError("a net that replaces forward has no final_state: use step")
        on_host = [each for each in self.layers if each.stateful and not is_plain_continuous(each)]
        if on_host and isinstance(data, Dataset) and data.lengths is not None:
            raise ValueError(f"the final state of {on_host[0]!r} needs sequences of one length")
        (forward,) = self._learner.evaluator(data).forward_passes(
            data, weights, start=start, whole=True
        )
        return self._final_state(forward, data, weights, start)

    @locked
    def step(self, x: ArrayLike, state: SequenceState | None = None) -> tuple[np.ndarray, Any]:
        """Advance by one time step, for use in a live loop.

        Parameters
        ----------
        x : array_like of shape (features,) or (sequences, features)
        state : optional
            What the previous call returned; None starts new sequences. It is not changed.

        Returns
        -------
        output : ndarray
            With as many axes as `x`.
        state
            For the next call.
        """
        self._learner.model.require_causal("one step at a time")
        x = self._learner.format.input_columns.matched("x", x)
        given = np.asarray(self._learner.format.array("x", x))
        if given.ndim > 2 or np.atleast_1d(given).shape[-1] != self.shape[0]:
            size = self.shape[0]
            raise ValueError(
                f"x must have shape ({size},) or (sequences, {size}), not {given.shape}"
            )
        validation.require_finite("x", given)
        if state is not None and not (
            isinstance(state, SequenceState) and len(state.activations) == self.n_layers
        ):
            raise TypeError("state must be None, or what this net's last step returned")
        outputs, state = self._advance(given.reshape(-1, 1, self.shape[0]), None, state)
        return np.array(outputs[-1][:, 0] if given.ndim == 2 else outputs[-1][0, 0]), state

    def _advance(
        self, inputs: np.ndarray, params: Any, start: SequenceState | None
    ) -> tuple[list[np.ndarray], SequenceState]:
        """Continue sequences; return every layer's outputs, and where they stand after."""
        if is_overridden(self, "forward"):
            if any(layer.keeps_memory for layer in self._learner.model.layers):
                raise TypeError("a net that replaces forward cannot carry an LSTM's cells on")
            activations, memories = start or (None, None)
            weights = self.W if params is None else params
            outputs = self.forward(
                inputs, weights, init_activations=activations, init_state=memories
            )
            memories = [copy.deepcopy(getattr(each, "state", None)) for each in self.layers]
            end = SequenceState([output[:, -1] for output in outputs], memories)
        else:
            data, weights = Dataset(inputs, None), self._weights_on_device(params)
            (forward,) = self._learner.evaluator().forward_passes(
                data, weights, start=start, whole=True
            )
            end = forward.final_state()
            is_one_step = inputs.shape[1] == 1  # then there is no more to fetch
            outputs = [x[:, None] for x in end.activations] if is_one_step else forward.outputs()
        for nonlinearity, memory in zip(self.layers, end.memories, strict=True):
            if nonlinearity.stateful and memory is None:
                raise TypeError(
                    f"to continue sequences, {nonlinearity!r} must keep its state in `state`"
                )
        return outputs, end

    def _start(self, activations: Any, memories: Any) -> SequenceState | None:
        if activations is None and memories is None:
            return None
        for name, values in ("init_activations", activations), ("init_state", memories):
            if values is not None and len(values) != self.n_layers:
                raise ValueError(
                    f"{name} must have an array or None for each of {self.n_layers} layers"
                )
        blank = [None] * self.n_layers
        return SequenceState(*(blank if each is None else each for each in (activations, memories)))

    def _final_state(
        self, forward: ForwardPass, data: Source, weights: Array, start: SequenceState | None
    ) -> SequenceState:
        """Where the sequences of a finished pass stand after their own last steps."""
        lengths = data.lengths if isinstance(data, Dataset) else None
        end = forward.final_state(lengths)
        layers = [index for index, each in enumerate(self.layers) if is_plain_continuous(each)]
        if layers and isinstance(data, Dataset) and lengths is not None:
            # The shorter sequences ran on through their padding, so run as far as each length.
            for length in np.unique(lengths)[:-1]:
                (shorter,) = self._learner.evaluator().forward_passes(
                    Dataset(data.inputs[:, :length], None, starts=data.starts),
                    weights,
                    start=start,
                    whole=True,
                )
                ending, states = lengths == length, shorter.final_state().memories
                for layer in layers:
                    end.memories[layer][ending] = states[layer][ending]
        return end

    def _build_model(self, shape: Any, activations: Any, conns: Any) -> Model:
        layers = blueprint.parse_layers(shape, activations)
        if not blueprint.has_layer_objects(shape):
            layers = blueprint.made_recurrent(layers, self.rec_layers)
        elif self.rec_layers is not None:
            raise ValueError("rec_layers= cannot be given beside layer objects: use nn.Recurrent")
        self.rec_layers = [index for index, layer in enumerate(layers) if layer.recurs]
        return Model(layers, blueprint.parse_conns(conns, len(layers)), sequential=True)
