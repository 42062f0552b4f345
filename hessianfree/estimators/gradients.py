"""Training on measured gradients beside the values (Sobolev training).

The net's twin from ``nn/tangents.py`` gives both, so they are all targets of one squared error. A
derivative's weight is the length of its direction. Stage by stage, each weight moves to where its
noise is as large as that of the values, and the decays to their re-estimates.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from hessianfree.curvature.effective import EffectiveParameters
from hessianfree.curvature.posterior import Posterior
from hessianfree.estimators.chain import first_block
from hessianfree.estimators.relevance import Decays, for_scaled_inputs
from hessianfree.estimators.table import Table
from hessianfree.estimators.trainer import Trainer
from hessianfree.ffnet import FFNet
from hessianfree.nn.tangents import with_tangents
from hessianfree.objective.formats import Weighted
from hessianfree.optimizers import HessianFree
from hessianfree.optimizers.decay import DecayState
from hessianfree.rnnet import RNNet
from hessianfree.training import History, laplace


@dataclass(frozen=True)
class GradientTuning:
    """How the weights of the derivatives and the decays are re-estimated."""

    # Derivatives start light: a net that has fitted their noise is slow to let go of it.
    first_weight: float = 0.1
    stage_epochs: int = 6
    # The test error is lowest near so many times MacKay's re-estimate of the decays.
    over_estimate: float = 2
    # A stage moves a weight by at most this factor. Beyond the bound, exact derivatives gain
    # little, and only make the problem stiff.
    stride: float = 10
    most_weight: float = 100
    # All has settled when a stage changes the noise by less than so many times `tol`, and
    # `alpha` by at most this share.
    settled_noise: float = 10
    settled_alpha: float = 0.2
    # The points and directions in a batch, in its curvature, and in a measurement of leverages.
    batch: int = 50_000
    curvature_batch: int = 5000
    leverage_batch: int = 5000


GRADIENTS = GradientTuning()


class _Noise(NamedTuple):
    """For each step and target, the sum of the squared errors, and its degrees of freedom."""

    squares: np.ndarray
    freedom: np.ndarray

    @property
    def by_step(self) -> np.ndarray:
        """The variances. One more observation of the mean size steadies those that have few."""
        mean = self.squares.sum() / max(self.freedom.sum(), 1)
        variances = (self.squares.sum(axis=1) + mean) / (self.freedom.sum(axis=1) + 1)
        return variances.clip(np.finfo(float).tiny)


@dataclass
class GradientTrainer(Trainer):
    """A `Trainer` whose rows have `gradients`, of shape (rows, inputs, outputs), with NaN for none.

    The rows that are held out count by their values alone.
    """

    gradients: np.ndarray
    #: The directions that have a measurement, with their lengths.
    _axes: np.ndarray = field(init=False)
    _weights: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        self._axes = np.flatnonzero(~np.isnan(self.gradients).all(axis=(0, 2)))
        self.gradients = self.gradients[:, self._axes]
        self._weights = GRADIENTS.first_weight / np.sqrt(
            np.nanmean(self.gradients**2, axis=(0, 2))
        ).clip(1)

    def train(
        self, alpha: float | str, epochs: int, start: Decays, age: int
    ) -> tuple[History, Decays]:
        tuned, history = GRADIENTS, History()
        decays = start if alpha == "auto" else Decays(float(alpha), np.ones_like(start.relevance))
        twin, first, last_size = _twin(self.net), first_block(self.net), math.inf
        twin.W = for_scaled_inputs(twin.W, first, decays.relevance)
        twin.optimizer = HessianFree(
            init_damping=self.damping,
            plotting=False,
            curvature_batch=math.ceil(tuned.curvature_batch / self._steps),
        )
        while left := epochs - self._run(twin, decays, history, tuned.stage_epochs, epochs):
            posterior, noise = self._measured(twin, decays)
            variances, new = noise.by_step, decays
            if alpha == "auto":
                new = _reestimated(twin, decays, posterior, tuned.over_estimate * variances[0])
            size = self._log_size(variances)
            is_still = math.isclose(new.alpha, decays.alpha, rel_tol=tuned.settled_alpha)
            if is_still and abs(size - last_size) <= tuned.settled_noise * self.tol:
                self._run(twin, decays, history, left if self.held_out else 0, epochs)
                break
            change = np.sqrt(variances[0] / variances[1:]).clip(1 / tuned.stride, tuned.stride)
            self._weights = np.minimum(self._weights * change, tuned.most_weight)
            twin.W = for_scaled_inputs(twin.W, first, new.relevance / decays.relevance)
            decays, last_size = new, size
        self.net.W = for_scaled_inputs(twin.W, first, 1 / decays.relevance)
        self.damping = twin.optimizer.damping
        self.decay = DecayState(decays.alpha / self.table.total)
        return history, decays

    def posterior(self, net: FFNet, decays: Decays) -> Posterior:
        """Its noise is that of the values."""
        posterior, (squares, freedom) = self._measured(_twin(net), decays)
        return replace(posterior, noise_std=np.sqrt(squares[0] / freedom[0].clip(1)))

    @property
    def _steps(self) -> int:
        return 1 + len(self._axes)

    def _log_size(self, variances: np.ndarray) -> float:
        """The mean logarithm of the noise without its weights, as far as those follow it."""
        own = variances / np.append(1, self._weights) ** 2
        return float(np.log(own + own[0] / GRADIENTS.most_weight**2).mean() / 2)

    def _sequences(self, decays: Decays) -> Table:
        inputs, targets, counts = self.table
        directions = np.eye(inputs.shape[1])[self._axes] * self._weights[:, None]
        return Table(
            np.hstack([inputs[:, None], np.tile(directions, (len(inputs), 1, 1))]),
            np.hstack([targets[:, None], self.gradients * self._weights[:, None]]),
            counts,
        ).weighed(decays.relevance)

    def _run(self, twin: RNNet, decays: Decays, history: History, epochs: int, most: int) -> int:
        """Train on, but not beyond the `most` epochs of the whole history; return its length."""
        table, held, test = self.table, self.held_out, None
        if held is not None:
            inputs, targets, counts = held.weighed(decays.relevance)
            test = Table(inputs[:, None], targets[:, None], counts).for_net()
        twin.optimizer.weight_decay = decays.alpha / table.total
        batches = math.ceil(table.size * self._steps / GRADIENTS.batch)
        if epochs := min(epochs, most - len(history.train_error)):
            stage = twin.run_epochs(
                *self._sequences(decays).for_net(),
                max_epochs=epochs,
                minibatch_size=math.ceil(table.size / batches),
                target_err=None,
                print_period=None,
                test=test,
                patience=self.patience if held else epochs,
                restore_best=len(history.train_error) + epochs == most and held is not None,
            )
            history.train_error += stage.train_error
            history.test_error += stage.test_error
        return len(history.train_error)

    def _measured(self, twin: RNNet, decays: Decays) -> tuple[Posterior, _Noise]:
        """A fit takes as many degrees of freedom from some targets as their leverages add up to."""
        (inputs, targets, counts), learner = self._sequences(decays), twin._learner
        prior = laplace.Prior(decays.alpha / self.table.size)
        weighted = Weighted(targets, counts)
        found = laplace.fit_posterior(learner, inputs, weighted, prior, is_quick=True)
        # For noise of size 1, the variance at a target is its leverage.
        learner.posterior = replace(found, dispersion=np.ones_like(found.dispersion))
        rows = np.random.default_rng(0).permutation(len(inputs))
        rows = rows[: math.ceil(GRADIENTS.leverage_batch / self._steps)]
        _, deviations = twin.predict(inputs[rows], return_std=True, include_noise=False)
        known = counts[:, None, None] * ~np.isnan(targets)
        leverages = (known[rows] * deviations**2).sum(axis=0) * len(inputs) / len(rows)
        squares = np.nansum(known * (twin.predict(inputs) - targets) ** 2, axis=0)
        return found, _Noise(squares, (known.sum(axis=0) - leverages).clip(0))


def with_gradients(trainer: Trainer, gradients: np.ndarray) -> Trainer:
    """One that fits those too, if any are known."""
    if np.isnan(gradients).all():
        return trainer
    return GradientTrainer(**vars(trainer), gradients=gradients)


def merged_with_gradients(
    inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, dy: np.ndarray
) -> tuple[Table, np.ndarray]:
    """As `Table.merged`, where rows are equal only if their derivatives are too."""
    both = Table.merged(inputs, np.hstack([targets, dy.reshape(len(dy), -1)]), weights)
    targets, flat = np.hsplit(both.targets, [targets.shape[1]])
    return both._replace(targets=targets), flat.reshape(-1, *dy.shape[1:])


def _twin(net: FFNet) -> RNNet:
    layers = with_tangents(net._learner.model.layers)
    options: dict[str, Any] = {"dtype": net.dtype, "use_gpu": net.use_gpu, "rng": net.rng}
    return RNNet(layers, load_weights=net.W.copy(), **options)


def _reestimated(twin: RNNet, decays: Decays, posterior: Posterior, noise: float) -> Decays:
    first, total = first_block(twin), posterior.effective_parameters
    variances = sum(direction**2 for direction in posterior.covariance.directions())
    shares = np.maximum(1 - decays.alpha * variances, 0)
    by_input = first.matrix(shares).sum(axis=1) * total / (shares.sum() or 1)
    effective = EffectiveParameters(total, by_input, math.nan)
    return decays.reestimated(twin.W.astype(float), first, effective, noise)
