"""What the regressor and the classifier share: parameters, and the course of a fit."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted, validate_data

from hessianfree import nn
from hessianfree.estimators.scaling import Scaling
from hessianfree.estimators.table import Table
from hessianfree.estimators.trainer import Trainer
from hessianfree.ffnet import FFNet
from hessianfree.loss_funcs import BinaryCrossEntropy, CrossEntropy, SquaredError
from hessianfree.optimizers.decay import DecayState
from hessianfree.support import old_pickles, validation
from hessianfree.training.locks import NetLock

_LOSSES = {"linear": SquaredError, "logistic": BinaryCrossEntropy, "softmax": CrossEntropy}
# At a variance of 1, a column that is nearly always 0 would swamp the others where it is not.
_INPUT_REACH = 4.0
_SCALINGS = {"_inputs", "_targets"}

old_pickles.provide_names(of_estimators=True)

SHARED_DOC = """
    Parameters
    ----------
    hidden_layer_sizes : int or sequence of int, default=(32,)
        The units of each hidden layer. ``()`` gives a linear model.
    activation : {"tanh", "relu", "logistic", "identity"}, default="tanh"
        The nonlinearity of the hidden layers.
    alpha : "auto" or float, default="auto"
        ``alpha / 2 * |W|²``, biases included, is added to the sum of the rows' losses. "auto"
        chooses it as ``HessianFree`` does its weight decay, and leaves it 0 if there is no noise.
    max_iter : int, default=300
        The most passes over the data.
    tol : float, default=1e-3
        Training ends when four passes with the final `alpha` lower the objective by less than
        this share of it.
    early_stopping : bool, default=False
        Whether to hold rows out, stop when their loss no longer falls, and keep the weights with
        which it was lowest.
    validation_fraction : float, default=0.1
        The share of the distinct rows that `early_stopping` holds out.
    n_iter_no_change : int, default=10
        How many passes `early_stopping` waits for a lower validation loss.
    warm_start : bool, default=False
        Whether `fit` goes on from the last fit, with its weights, scaling and classes.
    random_state : int, RandomState or None, default=None
        The source of initial weights, batches and the validation rows.
    use_gpu : bool, default=False
        Whether to compute on the GPU. It may be changed between `fit` and `predict`.
    dtype : {"float64", "float32"}, default="float64"
        The precision of the net.

    Attributes
    ----------
    net_ : FFNet
        The trained net. It works on standardised values.
    alpha_ : float
        The `alpha` that it was trained with.
    n_iter_ : int
        The passes that the last fit made.
    loss_curve_ : list of float
        The mean training loss after each of them, without the penalty.
    validation_loss_curve_ : list of float or None
        The same on the validation rows; None without `early_stopping`.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Only if `X` had names for its columns.
"""


class HFEstimator(BaseEstimator, ABC):
    """A chain of dense layers on standardised inputs."""

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "hidden_layer_sizes": ["array-like", Interval(Integral, 1, None, closed="left")],
        "activation": [StrOptions({"tanh", "relu", "logistic", "identity"})],
        "alpha": [StrOptions({"auto"}), Interval(Real, 0, None, closed="left")],
        "max_iter": [Interval(Integral, 1, None, closed="left")],
        "tol": [Interval(Real, 0, None, closed="left")],
        "early_stopping": ["boolean"],
        "validation_fraction": [Interval(Real, 0, 1, closed="neither")],
        "n_iter_no_change": [Interval(Integral, 1, None, closed="left")],
        "warm_start": ["boolean"],
        "random_state": ["random_state"],
        "use_gpu": ["boolean"],
        "dtype": [StrOptions({"float64", "float32"})],
    }

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = (32,),
        activation: str = "tanh",
        *,
        alpha: float | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-3,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 10,
        warm_start: bool = False,
        random_state: int | np.random.RandomState | None = None,
        use_gpu: bool = False,
        dtype: str = "float64",
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.activation = activation
        self.alpha = alpha
        self.max_iter = max_iter
        self.tol = tol
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.warm_start = warm_start
        self.random_state = random_state
        self.use_gpu = use_gpu
        self.dtype = dtype

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train a net. If that fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        X : array_like of shape (rows, features)
        y : array_like of shape (rows,) or (rows, outputs)
        sample_weight : array_like of shape (rows,), optional
            How many observations each row stands for. Weights with a mean below 1 are scaled up
            to that mean.

        Returns
        -------
        self
        """
        self._validate_params()
        before = dict(vars(self))
        try:
            self._fit(X, y, sample_weight, self.warm_start and hasattr(self, "net_"))
        except BaseException:
            self.__dict__ = before
            raise
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # so that a pickle names no private class
        return state | {name: tuple(state[name]) for name in _SCALINGS & state.keys()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        scalings = {name: Scaling(*state[name]) for name in _SCALINGS & state.keys()}
        super().__setstate__(state | scalings)

    @abstractmethod
    def _encode(self, y: np.ndarray, is_warm: bool) -> tuple[np.ndarray, str]:
        """Targets with a column for each output, and the nonlinearity of the output layer."""

    def _fit(self, X: Any, y: Any, sample_weight: Any, is_warm: bool) -> None:
        X, y = validate_data(self, X, y, reset=not is_warm, dtype=np.float64, multi_output=True)
        targets, output = self._encode(y, is_warm)
        table = Table.merged(X, targets, _checked_weights(sample_weight, len(X)))
        if not is_warm:
            self._seed = check_random_state(self.random_state).randint(2**31 - 1)
            self._damping, self._epochs = 1.0, 0
            self._inputs = Scaling.of(table.inputs, table.counts, _INPUT_REACH)
            self._targets = Scaling.identity(targets.shape[1])
            if output == "linear":
                self._targets = Scaling.of(table.targets, table.counts)
        net = self._new_net(targets.shape[1], output)
        if is_warm:
            self._require_same_layers(net)
        net.W = self.net_.W.copy() if is_warm else self._fresh_weights(net)

        trainer = self._trainer(net, table, output != "linear", is_warm)
        history, alpha = trainer.train(self.alpha, self.max_iter)
        if is_warm and trainer.is_worse_than(self.net_.W):
            net.W = self.net_.W
        else:
            self.alpha_: float = alpha if self.alpha == "auto" else float(self.alpha)

        # The net that trained holds on to its last batch and to the optimizer's matrices.
        self.net_: FFNet = self._new_net(targets.shape[1], output)
        self.net_.W = net.W.copy()
        self.n_iter_ = len(history.train_error)
        self.loss_curve_ = history.train_error
        self.validation_loss_curve_ = history.test_error if self.early_stopping else None
        self._decay = vars(trainer.decay) if self.alpha == "auto" else None
        self._damping, self._epochs = trainer.damping, self._epochs + self.n_iter_

    def _new_net(self, outputs: int, output: str) -> FFNet:
        activation = "linear" if self.activation == "identity" else self.activation
        hidden = [
            nn.Dense(validation.whole_number("each of hidden_layer_sizes", size, 1), activation)
            for size in np.atleast_1d(self.hidden_layer_sizes).tolist()
        ]
        return FFNet(
            [nn.Input(self.n_features_in_), *hidden, nn.Dense(outputs, output)],
            loss_type=_LOSSES[output](),
            W_init_params={"coeff": 1},  # the data is standardised already
            rng=np.random.default_rng([self._seed, self._epochs]),
            dtype=self.dtype,
            use_gpu=self.use_gpu,
        )

    def _require_same_layers(self, net: FFNet) -> None:
        old, new = (
            [
                f"{size} {type(kind).__name__}"
                for size, kind in zip(each.shape, each.layers, strict=True)
            ]
            for each in (self.net_, net)
        )
        if old != new:
            raise ValueError(
                f"warm_start needs the layers of the last fit, {old[1:]}, but the parameters and "
                f"y now ask for {new[1:]}"
            )

    def _fresh_weights(self, net: FFNet) -> np.ndarray:
        weights = net.W.copy()
        layers: list[Any] = [net.get_weights(weights, link) for link in sorted(net.offsets)]
        # Zeros here have no gradient: a constant input stays unused, and a constant output exact.
        layers[0][0][self._inputs.is_constant] = 0
        layers[-1][0][:, self._targets.is_constant] = 0
        return weights

    def _trainer(self, net: FFNet, table: Table, stratify: bool, is_warm: bool) -> Trainer:
        table = Table(
            self._inputs.apply(table.inputs), self._targets.apply(table.targets), table.counts
        )
        held_out = None
        if self.early_stopping:
            rng = np.random.default_rng(self._seed)  # a warm start holds out the same rows
            table, held_out = table.split(self.validation_fraction, stratify, rng)
        decay = DecayState()
        if is_warm:  # after a fit with a given alpha, the search starts from that
            last = getattr(self, "_decay", None)
            decay = DecayState(**last) if last else DecayState(self.alpha_ / table.total)
        patience = self.n_iter_no_change
        return Trainer(net, table, held_out, self.tol, patience, self._damping, decay)

    def _outputs(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self, "net_")
        inputs = self._inputs.apply(validate_data(self, X, reset=False, dtype=np.float64))
        net = copy.copy(self.net_)
        net._learner.lock = NetLock()  # it has buffers of its own, so threads may predict at once
        net.use_gpu = self.use_gpu
        return self._targets.undo(net.predict(inputs))


def _checked_weights(sample_weight: Any, rows: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(rows)
    if isinstance(sample_weight, Real):
        sample_weight = np.full(rows, sample_weight)
    weights = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight must have shape ({rows},), not {weights.shape}")
    if weights.min() < 0:
        raise ValueError(f"sample_weight must be at least 0, not {weights.min()}")
    if not weights.any():
        raise ValueError("sample_weight must not be zero for every row")
    return weights
