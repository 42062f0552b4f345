"""What the regressor and the classifier share: parameters, and the course of a fit."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from hessianfree import nn
from hessianfree.estimators import arguments, increments
from hessianfree.estimators.gradients import GradientTrainer
from hessianfree.estimators.increments import Tally
from hessianfree.estimators.reestimation import first_block, last_block
from hessianfree.estimators.relevance import Decays, for_scaled_inputs
from hessianfree.estimators.scaling import Scaling
from hessianfree.estimators.table import Table
from hessianfree.estimators.trainer import Trainer
from hessianfree.ffnet import FFNet
from hessianfree.loss_funcs import BinaryCrossEntropy, CrossEntropy, SquaredError
from hessianfree.objective.formats import Weighted
from hessianfree.optimizers.decay import DecayState
from hessianfree.saving.estimators import SavedEstimator
from hessianfree.support import old_pickles
from hessianfree.training import laplace
from hessianfree.training.locks import NetLock

_LOSSES = {"linear": SquaredError, "logistic": BinaryCrossEntropy, "softmax": CrossEntropy}
# At a variance of 1, a column that is nearly always 0 would swamp the others where it is not.
_INPUT_REACH = 4.0
_SCALINGS, _LABELS = {"_inputs", "_targets"}, {"classes_", "feature_names_in_"}

old_pickles.provide_names(of_estimators=True)

SHARED_DOC = """
    A standardised input is shrunk further if it reaches beyond ±4, so that a rare indicator does
    not swamp the rest. A constant input is ignored, until later rows vary.

    Parameters
    ----------
    hidden_layer_sizes : int or sequence of int, default=(32,)
        The units of each hidden layer. ``()`` gives a linear model.
    activation : {"tanh", "relu", "logistic", "identity"}, default="tanh"
        The nonlinearity of the hidden layers.
    alpha : "auto" or float, default="auto"
        ``alpha / 2 * |W|²``, biases included, is added to the sum of the rows' losses. "auto"
        chooses it by the evidence, and a decay for each input with it: see `relevance_`.
    max_iter : int, default=300
        The most passes over the data.
    tol : float, default=1e-3
        Training ends when four passes with the final `alpha` lower the objective by less than
        this share of it; or when six with "auto" raise the log evidence by less, per target.
    early_stopping : bool, default=False
        Whether to hold rows out, stop when their loss no longer falls, and keep the weights with
        which it was lowest.
    validation_fraction : float, default=0.1
        The share of the distinct rows that `early_stopping` holds out.
    n_iter_no_change : int, default=10
        How many passes `early_stopping` waits for a lower validation loss.
    warm_start : bool, default=False
        Whether `fit` goes on from the last fit, with its weights, scaling and classes. A few new
        rows then add to the earlier ones, as in `partial_fit`.
    random_state : int, RandomState or None, default=None
        The source of initial weights, batches and the validation rows.
    use_gpu : bool, default=False
        Whether to compute on the GPU. It may be changed between `fit` and `predict`.
    dtype : {"float64", "float32"}, default="float64"
        The precision of the net.

    Attributes
    ----------
    net_ : FFNet
        The trained net. It works on standardised values, with each input times its relevance.
    alpha_ : float
        The `alpha` that it was trained with.
    relevance_ : ndarray of shape (features,)
        The weights of a standardised input have the decay ``alpha_ / relevance_**2``, so a useless
        one is near 0 beside the others. All are 1 if there is one decay for all.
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


class HFEstimator(SavedEstimator, BaseEstimator, ABC):
    """A chain of dense layers on standardised inputs."""

    # Of the rows so far: how many, their `Tally`, checksums of the last whole fit's, the state of
    # the optimizer that has added later ones, and the names in y. Released pickles have none.
    _observations: float = increments.ENOUGH_ROWS
    _tally: tuple[float, float] = (0, 0)
    _checksums: dict[str, int] | None = None
    _stream: dict[str, Any] | None = None
    _target_names: tuple[str, ...] | None = None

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
        X : array_like or sparse matrix of shape (rows, features)
        y : array_like of shape (rows,) or (rows, outputs)
        sample_weight : array_like of shape (rows,), optional
            How many observations each row stands for. Weights with a mean below 1 are scaled up
            to that mean.

        Returns
        -------
        self
        """
        with self._undone_on_failure():
            is_warm = self.warm_start and hasattr(self, "net_")
            table, output, tally = self._table(X, y, sample_weight, is_warm)
            is_few = table.total < increments.ENOUGH_ROWS and table.total <= self._observations
            are_new = table.checksums["inputs"] != (self._checksums or {}).get("inputs")
            if is_warm and is_few and are_new:
                self._add(table, output, tally, self.max_iter)
            else:
                self._fit(table, output, tally, is_warm)
        return self

    def partial_fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Make one pass over rows that add to all earlier ones, be they of a `fit` or not.

        Sample weights count against those of all rows so far, but lose much of their effect in
        calls of only a few rows.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.

        Returns
        -------
        self
        """
        with self._undone_on_failure():
            self._partial_fit(X, y, sample_weight)
        return self

    def fit_posterior(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Build what the error bars need, without training. `fit` has done that already.

        Parameters
        ----------
        X, y, sample_weight
            All the rows that the estimator has been trained on, as for `fit`.

        Returns
        -------
        self
        """
        check_is_fitted(self, "net_")
        with self._undone_on_failure():
            table = self._table(X, y, sample_weight, is_warm=True)[0]
            if (given := table.targets.shape[1]) != (fitted := self.net_.shape[-1]):
                raise ValueError(f"y must have {fitted} column(s), as in the fit, not {given}")
            self.net_ = self._net_for_one_call()
            self._fit_posterior(self._scaled(table))
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return _plain(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_from_plain(state))
        if "net_" in state and "relevance_" not in state:
            self._upgrade()

    def _upgrade(self) -> None:
        """A released pickle has one decay, and its warm starts may have used constant columns."""
        self.relevance_: np.ndarray = np.ones(self.n_features_in_)
        net, inputs, targets = self.net_, self._inputs, self._targets
        is_read = first_block(net).matrix(net.W).any(axis=1)
        is_written = last_block(net).whole(net.W).any(axis=0)
        self._inputs: Scaling = inputs._replace(is_constant=inputs.is_constant & ~is_read)
        self._targets: Scaling = targets._replace(is_constant=targets.is_constant & ~is_written)

    def _fitted_state(self) -> dict[str, Any]:
        state = _plain(super()._fitted_state())  # a file's arrays hold only numbers
        labels = {name: state[name] for name in _LABELS & state.keys()}
        return state | {name: (x.tolist(), x.dtype.str) for name, x in labels.items()}

    def _restore_fitted(self, state: dict[str, Any]) -> None:
        labels = {name: np.array(*state[name]) for name in _LABELS & state.keys()}
        super()._restore_fitted(_from_plain(state) | labels)

    @abstractmethod
    def _encode(self, y: np.ndarray, is_warm: bool) -> tuple[np.ndarray, str]:
        """Targets with a column for each output, and the nonlinearity of the output layer."""

    def _weights(self, targets: np.ndarray, sample_weight: np.ndarray) -> np.ndarray:
        """How much each row matters."""
        return sample_weight

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        arguments.require_valid(self.get_params(deep=False))
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__ = before
            raise

    def _table(self, X: Any, y: Any, sample_weight: Any, is_warm: bool) -> tuple[Table, str, Tally]:
        """The distinct rows in the user's units, the output layer's nonlinearity, and a tally."""
        rows, output, tally = self._rows(X, y, sample_weight, is_warm)
        return Table.merged(*rows), output, tally

    def _rows(self, X: Any, y: Any, sample_weight: Any, is_warm: bool) -> tuple[Table, str, Tally]:
        """The same, with the rows as they were given."""
        y = self._in_known_order(y, is_warm)
        X, y = validate_data(
            self, X, y, reset=not is_warm, accept_sparse="csr", dtype=np.float64, multi_output=True
        )
        X = arguments.dense(X)
        targets, output = self._encode(arguments.dense(y), is_warm)
        counts = arguments.checked_weights(sample_weight, len(X))
        weights = self._weights(targets, counts)
        tally = Tally(int(np.count_nonzero(weights)), float(weights.sum()))
        counts = weights * (counts.sum() / tally.weight)  # importance is no more evidence
        return Table(X, targets, counts), output, tally

    def _in_known_order(self, y: Any, is_warm: bool) -> Any:
        """A table of targets, with its columns in the order of the first fit's."""
        names = tuple(map(str, getattr(y, "columns", ())))
        if not is_warm:
            self._target_names = names or None
        known = self._target_names or ()
        if names == known or sorted(names) != sorted(known) or len(set(names)) < len(names):
            return y
        return np.asarray(y)[:, [names.index(name) for name in known]]

    def _start(self, table: Table, output: str) -> FFNet:
        """Forget any earlier fit, and return a new net for these rows."""
        self._seed = check_random_state(self.random_state).randint(2**31 - 1)
        self._damping, self._epochs, self._observations, self._stream = 1.0, 0, 0, None
        self._inputs, self._targets = self._scalings(table, output, 0)
        self.relevance_ = np.ones(self.n_features_in_)
        return self._new_net(table.targets.shape[1], output)

    def _scalings(self, table: Table, output: str, earlier: float) -> tuple[Scaling, Scaling]:
        """Of the inputs and the targets, for these rows and so many earlier observations."""

        def of(name: str, values: np.ndarray, reach: float = np.inf) -> Scaling:
            if earlier:
                return getattr(self, name).extended(values, table.counts, earlier, reach)
            return Scaling.of(values, table.counts, reach)

        inputs = of("_inputs", table.inputs, _INPUT_REACH)
        if output == "linear":
            return inputs, of("_targets", table.targets)
        return inputs, Scaling.identity(table.targets.shape[1])

    def _rescale_constants(self, net: FFNet, table: Table, output: str, earlier: float) -> None:
        """Columns that have been constant so far get their units from these rows."""
        inputs, targets = self._scalings(table, output, earlier)
        net.W = self._without_constants(net)
        is_new = self._inputs.is_constant & ~inputs.is_constant
        relevance = self.relevance_[~self._inputs.is_constant].max(initial=0) or 1
        self.relevance_ = np.where(is_new, relevance, self.relevance_)
        inputs = inputs._replace(scale=inputs.scale / self.relevance_)
        self._inputs = self._inputs.with_columns_of(inputs, self._inputs.is_constant)
        self._targets = self._targets.with_columns_of(targets, self._targets.is_constant)

    def _successor(self, table: Table, output: str) -> FFNet:
        """A new net with the weights of the last."""
        net = self._new_net(table.targets.shape[1], output)
        self._require_same_layers(net)
        net.W = self.net_.W.copy()
        return net

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        if self.early_stopping:
            raise ValueError("partial_fit holds no rows out, so it needs early_stopping=False")
        is_warm = hasattr(self, "net_")
        table, output, tally = self._table(X, y, sample_weight, is_warm)
        if not is_warm:
            self.net_: FFNet = self._start(table, output)
            self.alpha_: float = increments.STREAM.alpha
            self.loss_curve_: list[float] = []
        earlier = self.loss_curve_
        self._add(table, output, tally, 1)
        self.loss_curve_ = earlier + self.loss_curve_

    def _add(self, table: Table, output: str, tally: Tally, passes: int) -> None:
        """Train on rows that add to the earlier ones. `alpha` is shared among them all."""
        net = self._successor(table, output)
        if self._observations < increments.ENOUGH_ROWS and self._checksums is None:
            # A stream's first rows tell its units poorly, and the net has yet to rely on them.
            self._inputs, self._targets = self._scalings(table, output, self._observations)
        else:
            self._rescale_constants(net, table, output, self._observations)
        if self.alpha != "auto":
            self.alpha_ = float(self.alpha)
            self._weigh_inputs(net, np.ones(self.n_features_in_))
        elif self._stream is None:  # these rows may use inputs that the fit has all but dropped
            self._weigh_inputs(net, Decays(self.alpha_, self.relevance_).revived().relevance)
        self._observations += table.total
        so_far = tally.plus(self._tally)
        self._tally, emphasis = (*so_far,), tally.mean / so_far.mean
        stream = increments.Stream(net, self._stream, self.alpha_, self._observations)
        table = self._scaled(table)
        self.loss_curve_ = [stream.run(table, emphasis) for _ in range(passes)]
        self._stream = stream.state()
        self.validation_loss_curve_: list[float] | None = None
        self._keep(net, output, passes)

    def _keep(self, net: FFNet, output: str, passes: int) -> None:
        # The net that trained holds on to its last batch and to the optimizer's matrices.
        self.net_ = self._new_net(net.shape[-1], output)
        self.net_.W = net.W.copy()
        self.n_iter_, self._epochs = passes, self._epochs + passes

    def _fit(
        self, table: Table, output: str, tally: Tally, is_warm: bool, dy: np.ndarray | None = None
    ) -> None:
        if is_warm:
            net = self._successor(table, output)
            self._rescale_constants(net, table, output, 0)
            start = last = Decays(self.alpha_, self.relevance_)
            if table.checksums != self._checksums or not last.alpha:
                start = last.revived()
            self._weigh_inputs(net, np.ones(self.n_features_in_))
        else:
            net = self._start(table, output)
            net.W = self._without_constants(net)
            start = last = Decays.first(self.n_features_in_)

        trainer = self._trainer(net, table, output != "linear", is_warm)
        if dy is not None:
            trainer = self._with_gradients(trainer, table, dy)
        weights = net.W.copy()
        history, decays = trainer.train(self.alpha, self.max_iter, start, self._epochs)
        if is_warm and trainer.is_worse_than(weights):
            net.W, decays = weights, last
        if output == "linear":  # K-FAC mixes the outputs, which leaves a constant one inexact
            last_block(net).whole(net.W)[:, ~self._scaled(table).targets.any(axis=0)] = 0
        self.alpha_ = decays.alpha
        self._weigh_inputs(net, decays.relevance)

        self._keep(net, output, len(history.train_error))
        if isinstance(trainer, GradientTrainer):
            self.net_._learner.posterior = trainer.posterior(self.net_, decays)
        else:
            self._fit_posterior(trainer.table.weighed(self.relevance_))
        self.loss_curve_ = history.train_error
        self.validation_loss_curve_ = history.test_error if self.early_stopping else None
        self._decay = vars(trainer.decay) if self.alpha == "auto" else None
        self._damping, self._stream = trainer.damping, None
        self._observations, self._tally, self._checksums = table.total, (*tally,), table.checksums

    def _weigh_inputs(self, net: FFNet, relevance: np.ndarray) -> None:
        """Make it a part of the inputs' scaling, without a change to the predictions."""
        change, self.relevance_ = relevance / self.relevance_, relevance
        self._inputs = self._inputs._replace(scale=self._inputs.scale / change)
        net.W = for_scaled_inputs(net.W, first_block(net), change)

    def _fit_posterior(self, table: Table) -> None:
        decays, learner = Decays(self.alpha_, self.relevance_), self.net_._learner
        alpha = decays.of_prior if isinstance(self.net_.loss, SquaredError) else decays.alpha
        prior = laplace.Prior(alpha / table.size)
        rows = table.inputs, Weighted(table.targets, table.counts)
        learner.posterior = laplace.fit_posterior(learner, *rows, prior, is_quick=True)
        learner.let_go()

    def _new_net(self, outputs: int, output: str) -> FFNet:
        activation = "linear" if self.activation == "identity" else self.activation
        hidden = [
            nn.Dense(int(size), activation) for size in np.atleast_1d(self.hidden_layer_sizes)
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

    def _without_constants(self, net: FFNet) -> np.ndarray:
        weights = net.W.copy()
        # Zeros here have no gradient: a constant input stays unused, and a constant output exact.
        first_block(net).matrix(weights)[self._inputs.is_constant] = 0
        last_block(net).whole(weights)[:, self._targets.is_constant] = 0
        return weights

    def _scaled(self, table: Table) -> Table:
        inputs, targets = self._inputs.apply(table.inputs), self._targets.apply(table.targets)
        return table._replace(inputs=inputs, targets=targets)

    def _trainer(self, net: FFNet, table: Table, stratify: bool, is_warm: bool) -> Trainer:
        table, held_out = self._scaled(table), None
        if self.early_stopping:
            table, held_out = self._split(table, stratify)
        decay = DecayState()
        if is_warm:  # after a fit with a given alpha, the search starts from that
            last = getattr(self, "_decay", None)
            decay = DecayState(**last) if last else DecayState(self.alpha_ / table.total)
        patience = self.n_iter_no_change
        return Trainer(net, table, held_out, self.tol, patience, self._damping, decay)

    def _with_gradients(self, trainer: Trainer, table: Table, dy: np.ndarray) -> Trainer:
        """`dy` has a matrix of outputs by inputs for each of the table's rows, in their units."""
        gradients = (dy * self._inputs.scale / self._targets.scale[:, None]).swapaxes(1, 2)
        gradients[:, self._inputs.is_constant[:, None] | self._targets.is_constant] = np.nan
        if self.early_stopping:
            gradients = self._split(table._replace(inputs=gradients), False)[0].inputs
        if np.isnan(gradients).all():
            return trainer
        return GradientTrainer(**vars(trainer), gradients=gradients)

    def _split(self, table: Table, stratify: bool) -> tuple[Table, Table]:
        rng = np.random.default_rng(self._seed)  # a warm start holds out the same rows
        return table.split(self.validation_fraction, stratify, rng)

    def _units(self) -> tuple[Scaling, Scaling]:
        """The scalings of a prediction, in which constant columns play no part."""
        return self._inputs.with_constant_scale(np.inf), self._targets.with_constant_scale(0)

    def _outputs(self, X: ArrayLike) -> np.ndarray:
        outputs = self._computed(X, FFNet.predict)
        return self._units()[1].undo(outputs)

    def _derivatives(self, X: ArrayLike) -> np.ndarray:
        """Of the outputs by the inputs."""
        found, (inputs, targets) = self._computed(X, FFNet.jacobian), self._units()
        return found * targets.scale[:, None] / inputs.scale

    def _computed(self, X: ArrayLike, of: Callable[[FFNet, np.ndarray], np.ndarray]) -> np.ndarray:
        """``of(net, inputs)``, for rows in the user's units."""
        check_is_fitted(self, "net_")
        X = validate_data(self, X, reset=False, accept_sparse="csr", dtype=np.float64)
        net, units = self._net_for_one_call(), self._units()[0]
        return np.concatenate([of(net, units.apply(rows)) for rows in arguments.dense_chunks(X)])

    def _net_for_one_call(self) -> FFNet:
        net = copy.copy(self.net_)
        net._learner.lock = NetLock()  # it has buffers of its own, so threads may predict at once
        net.use_gpu = self.use_gpu
        return net

    def _require_posterior(self) -> None:
        check_is_fitted(self, "net_")
        if self.net_.posterior is None:
            raise RuntimeError(
                f"this {type(self).__name__} has no posterior, since an older version fitted it or "
                "its weights have changed after fit, as in partial_fit: call fit_posterior(X, y) "
                "with all its training data, or fit it again"
            )


def _plain(state: dict[str, Any]) -> dict[str, Any]:
    """An estimator's attributes in a form that names no private class."""
    return state | {name: tuple(state[name]) for name in _SCALINGS & state.keys()}


def _from_plain(state: dict[str, Any]) -> dict[str, Any]:
    return state | {name: Scaling(*state[name]) for name in _SCALINGS & state.keys()}
