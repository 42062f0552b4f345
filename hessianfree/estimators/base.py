"""What the regressor and the classifier share: parameters, and the course of a fit."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from hessianfree.estimators import arguments
from hessianfree.estimators.chain import (
    BALANCE,
    DEPTH,
    START,
    ScaledNet,
    is_far_from_linear,
    last_block,
    new_net,
    start_smoothly,
)
from hessianfree.estimators.gradients import merged_with_gradients, with_gradients
from hessianfree.estimators.increments import ENOUGH_ROWS, STREAM, Stream, Tally
from hessianfree.estimators.relevance import Decays
from hessianfree.estimators.scaling import Scaling
from hessianfree.estimators.storage import StoredEstimator
from hessianfree.estimators.table import Table
from hessianfree.estimators.trainer import Trainer, posterior_of
from hessianfree.ffnet import FFNet
from hessianfree.optimizers.decay import DecayState
from hessianfree.training.locks import NetLock


class _Rows(NamedTuple):
    """Those of one call, in the user's units."""

    table: Table
    tally: Tally
    #: The nonlinearity of the output layer that the targets need.
    output: str
    #: Any derivatives, with a matrix of outputs by inputs for each of the table's rows.
    dy: np.ndarray | None


class HFEstimator(StoredEstimator, ABC):
    """A chain of dense layers on standardised inputs."""

    net_: FFNet
    alpha_: float
    n_iter_: int
    loss_curve_: list[float]
    validation_loss_curve_: list[float] | None

    # Of the rows so far: how many, their `Tally`, checksums of the last whole fit's, the state of
    # the `Stream` that has added later ones, and the names in y. Released pickles have none.
    _observations: float = ENOUGH_ROWS
    _tally: tuple[float, float] = (0, 0)
    _checksums: dict[str, int] | None = None
    _stream: dict[str, Any] | None = None
    _target_names: tuple[str, ...] | None = None

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] | str = "auto",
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
        return self._fit(X, y, sample_weight)

    def partial_fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Make one pass over rows that add to all earlier ones, be they of a `fit` or not.

        Sample weights count against those of all rows so far.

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
            table = self._read(X, y, sample_weight, is_warm=True).table
            if (given := table.targets.shape[1]) != (fitted := self.net_.shape[-1]):
                raise ValueError(f"y must have {fitted} column(s), as in the fit, not {given}")
            self.net_ = self._net_for_one_call()
            table, decays = self._fitted().scaled(table), Decays(self.alpha_, self.relevance_)
            self.net_._learner.posterior = posterior_of(self.net_, table, decays)
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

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

    # Reading the rows

    def _read(self, X: Any, y: Any, sample_weight: Any, is_warm: bool, dy: Any = None) -> _Rows:
        if order := self._known_order(y, is_warm):
            y = np.asarray(y)[:, order]
        X, y = validate_data(
            self, X, y, reset=not is_warm, accept_sparse="csr", dtype=np.float64, multi_output=True
        )
        X = arguments.dense(X)
        targets, output = self._encode(arguments.dense(y), is_warm)
        counts = arguments.checked_weights(sample_weight, len(X))
        weights = self._weights(targets, counts)
        tally = Tally(int(np.count_nonzero(weights)), float(weights.sum()))
        counts = weights * (counts.sum() / tally.weight)  # importance is no more evidence
        if dy is None:
            return _Rows(Table.merged(X, targets, counts), tally, output, None)
        names = getattr(self, "feature_names_in_", None)
        dy = arguments.checked_gradients(dy, (*targets.shape, X.shape[1]), names)
        dy = dy[:, order] if order else dy
        table, dy = merged_with_gradients(X, targets, counts, dy)
        return _Rows(table, tally, output, None if np.isnan(dy).all() else dy)

    def _known_order(self, y: Any, is_warm: bool) -> list[int] | None:
        """Where a table of targets has the first fit's columns, if they are in another order."""
        names = tuple(map(str, getattr(y, "columns", ())))
        if not is_warm:
            self._target_names = names or None
        known = self._target_names or ()
        if names == known or sorted(names) != sorted(known) or len(set(names)) < len(names):
            return None
        return [names.index(name) for name in known]

    # Training

    def _fit(self, X: Any, y: Any, sample_weight: Any, dy: Any = None) -> Self:
        with self._undone_on_failure():
            is_warm = self.warm_start and hasattr(self, "net_")
            rows = self._read(X, y, sample_weight, is_warm, dy)
            model = self._model_for(rows, is_warm)
            if is_warm and dy is None and self._are_few_and_new(rows.table):
                self._add(model, rows, self.max_iter)
                return self
            evidence = self._train(model, rows, self.max_iter, is_warm)
            if evidence is not None and model.is_regression:
                evidence = self._balance_targets(rows, evidence)
                if isinstance(self.hidden_layer_sizes, str) and not is_warm:
                    self._try_deeper(rows, evidence)
        return self

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        if self.early_stopping:
            raise ValueError("partial_fit holds no rows out, so it needs early_stopping=False")
        if not (is_warm := hasattr(self, "net_")):
            self.alpha_, self.loss_curve_ = STREAM.alpha, []
        rows, earlier = self._read(X, y, sample_weight, is_warm), self.loss_curve_
        self._add(self._model_for(rows, is_warm), rows, passes=1)
        self.loss_curve_ = earlier + self.loss_curve_

    def _balance_targets(self, rows: _Rows, evidence: float) -> float:
        """Train on with each target weighted by its own noise; return the log evidence."""
        for _ in range(BALANCE.stages if rows.table.targets.shape[1] > 1 else 0):
            model, posterior = self._model_for(rows, is_warm=True), self.net_.posterior
            assert posterior is not None and posterior.noise_std is not None
            spent, losses, held_out = self.n_iter_, self.loss_curve_, self.validation_loss_curve_
            if spent == self.max_iter or not model.balance(rows.table, posterior.noise_std):
                break
            evidence = self._train(model, rows, self.max_iter - spent, is_warm=True) or evidence
            self.n_iter_, self.loss_curve_ = spent + self.n_iter_, losses + self.loss_curve_
            if held_out:
                self.validation_loss_curve_ = held_out + (self.validation_loss_curve_ or [])
        return evidence

    def _try_deeper(self, rows: _Rows, evidence: float) -> None:
        """Spend the passes that are left on a net with two hidden layers, and keep the likelier."""
        if (passes := self.max_iter - self.n_iter_) and is_far_from_linear(self.net_):
            rival = copy.copy(self)
            model = rival._start(rows, DEPTH.deep)
            model.targets = self._targets  # evidences compare only in the same units
            found = rival._train(model, rows, passes, is_warm=False)
            if found is not None and found > evidence + DEPTH.least_gain:
                self.__dict__ = rival.__dict__

    def _are_few_and_new(self, table: Table) -> bool:
        is_few = table.total < ENOUGH_ROWS and table.total <= self._observations
        return is_few and table.checksums["inputs"] != (self._checksums or {}).get("inputs")

    def _model_for(self, rows: _Rows, is_warm: bool) -> ScaledNet:
        """A copy of the last one, or else a new one."""
        hidden = self.hidden_layer_sizes
        if isinstance(hidden, str):
            hidden = self.net_.shape[1:-1] if is_warm else DEPTH.shallow
        if is_warm:
            return self._fitted().continued_in(self._new_net(rows, hidden))
        self._seed = check_random_state(self.random_state).randint(2**31 - 1)
        return self._start(rows, hidden)

    def _start(self, rows: _Rows, hidden: int | Sequence[int]) -> ScaledNet:
        """Forget any earlier training."""
        self._damping, self._epochs, self._observations, self._stream = 1.0, 0, 0, None
        net = self._new_net(rows, hidden)
        if rows.output == "linear" and rows.table.size <= START.most_rows and rows.dy is None:
            start_smoothly(net)
        return ScaledNet.new(net, rows.table)

    def _train(self, model: ScaledNet, rows: _Rows, passes: int, is_warm: bool) -> float | None:
        """Fit rows that stand for all; return the log evidence, if that chose the decays."""
        net, table = model.net, rows.table
        if is_warm:
            model.rescale_constants(table)
            start = last = Decays(self.alpha_, model.relevance)
            if table.checksums != self._checksums or not last.alpha:
                start = last.revived()
            model.weigh_inputs(1)
        else:
            model.ignore_constants()
            start = last = Decays.first(self.n_features_in_)

        trainer, weights = self._trainer(model, rows, is_warm), net.W.copy()
        history, decays = trainer.train(self.alpha, passes, start, self._epochs)
        if is_warm and trainer.is_worse_than(weights):
            net.W, decays = weights, last
        if model.is_regression:  # K-FAC mixes the outputs, which leaves a constant one inexact
            last_block(net).whole(net.W)[:, ~model.scaled(table).targets.any(axis=0)] = 0
        model.weigh_inputs(decays.relevance)

        self._keep(model, rows, len(history.train_error))
        self.net_._learner.posterior = trainer.posterior(self.net_, decays)
        self.alpha_, self.loss_curve_ = decays.alpha, history.train_error
        self.validation_loss_curve_ = history.test_error if self.early_stopping else None
        self._decay = vars(trainer.decay) if self.alpha == "auto" else None
        self._damping, self._stream, self._checksums = trainer.damping, None, table.checksums
        self._observations, self._tally = table.total, (*rows.tally,)
        return trainer.log_evidence

    def _trainer(self, model: ScaledNet, rows: _Rows, is_warm: bool) -> Trainer:
        table, held_out, dy = model.scaled(rows.table), None, rows.dy
        if self.early_stopping:
            rng = np.random.default_rng(self._seed)  # a warm start holds out the same rows
            is_held = table.to_hold_out(self.validation_fraction, not model.is_regression, rng)
            table, held_out = table.take(~is_held), table.take(is_held)
            dy = None if dy is None else dy[~is_held]

        decay = DecayState()
        if is_warm:  # after a fit with a given alpha, the search starts from that
            last = getattr(self, "_decay", None)
            decay = DecayState(**last) if last else DecayState(self.alpha_ / table.total)
        patience = self.n_iter_no_change
        trainer = Trainer(model.net, table, held_out, self.tol, patience, self._damping, decay)
        return trainer if dy is None else with_gradients(trainer, model.scaled_gradients(dy))

    def _add(self, model: ScaledNet, rows: _Rows, passes: int) -> None:
        """Train on rows that add to the earlier ones. `alpha` is shared among them all."""
        if self._observations < ENOUGH_ROWS and self._checksums is None:
            # A stream's first rows tell its units poorly, and the net has yet to rely on them.
            model.rescale(rows.table, self._observations)
        else:
            model.rescale_constants(rows.table, self._observations)
        if self.alpha != "auto":
            self.alpha_ = float(self.alpha)
            model.weigh_inputs(1)
        elif self._stream is None:  # these rows may use inputs that the fit has all but dropped
            model.weigh_inputs(Decays(self.alpha_, model.relevance).revived().relevance)

        table, so_far = model.scaled(rows.table), rows.tally.plus(self._tally)
        self._observations, self._tally = self._observations + table.total, (*so_far,)
        stream = Stream(model.net, self._stream, self.alpha_, self._observations)
        self.loss_curve_ = [stream.run(table, rows.tally.mean / so_far.mean) for _ in range(passes)]
        self.validation_loss_curve_, self._stream = None, stream.state()
        self._keep(model, rows, passes)

    def _keep(self, model: ScaledNet, rows: _Rows, passes: int) -> None:
        # The net that trained holds on to its last batch and to the optimizer's matrices.
        self.net_ = model.continued_in(self._new_net(rows, model.net.shape[1:-1])).net
        self._inputs, self._targets, self.relevance_ = model.inputs, model.targets, model.relevance
        self.n_iter_, self._epochs = passes, self._epochs + passes

    def _fitted(self) -> ScaledNet:
        return ScaledNet(self.net_, self._inputs, self._targets, self.relevance_)

    def _new_net(self, rows: _Rows, hidden: int | Sequence[int]) -> FFNet:
        return new_net(
            [self.n_features_in_, *map(int, np.atleast_1d(hidden)), rows.table.targets.shape[1]],
            self.activation,
            rows.output,
            rng=np.random.default_rng([self._seed, self._epochs]),
            dtype=self.dtype,
            use_gpu=self.use_gpu,
        )

    # Predicting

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
