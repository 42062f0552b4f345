"""An estimator's net: a chain of dense layers, and the units that it works in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from hessianfree import nn
from hessianfree.estimators.relevance import for_scaled_inputs
from hessianfree.estimators.scaling import Scaling
from hessianfree.estimators.table import Table
from hessianfree.ffnet import FFNet
from hessianfree.loss_funcs import BinaryCrossEntropy, CrossEntropy, SquaredError
from hessianfree.nn.parameters import Block

_LOSSES = {"linear": SquaredError, "logistic": BinaryCrossEntropy, "softmax": CrossEntropy}


@dataclass(frozen=True)
class StartTuning:
    """The scale of a new net's inputs and weights."""

    # At a variance of 1, a column that is nearly always 0 would swamp the others where it is not.
    input_reach: float = 4
    # With small weights, a regression has no random function to undo. But on more rows than these,
    # or with derivatives, it needs all its units, and the usual weights keep them apart.
    most_rows: int = 5000
    # Factors on those.
    first_weights: float = 0.5
    last_weights: float = 0.1
    # Without biases, tanh units are odd functions, and slow to find an even one.
    first_biases: float = 0.7


@dataclass(frozen=True)
class DepthTuning:
    """The hidden layers that "auto" chooses between."""

    # The second suits peaks and products, but extrapolates worse, and misses more of what has no
    # trend. The evidence tells which is better.
    shallow: tuple[int, ...] = (32,)
    deep: tuple[int, ...] = (20, 10)
    # It is tried if the first has so many times the effective parameters of a linear model, and
    # kept if its log evidence is higher by so much.
    least_parameters: float = 3
    least_gain: float = 3


@dataclass(frozen=True)
class BalanceTuning:
    """How several targets are scaled to have the same noise, as their one squared error assumes."""

    # Training goes on, at most so many times, if that changes their ratios by more than a factor.
    stages: int = 3
    least_change: float = 2
    # A target without noise would otherwise take the whole net for itself.
    most_ratio: float = 30


START, DEPTH, BALANCE = StartTuning(), DepthTuning(), BalanceTuning()


def new_net(sizes: Sequence[int], activation: str, output: str, **options: Any) -> FFNet:
    """For standardised data. The `sizes` run from the inputs to the outputs."""
    inputs, *hidden, outputs = sizes
    activation = "linear" if activation == "identity" else activation
    layers = [nn.Dense(size, activation) for size in hidden] + [nn.Dense(outputs, output)]
    options |= {"loss_type": _LOSSES[output](), "W_init_params": {"coeff": 1}}
    return FFNet([nn.Input(inputs), *layers], **options)


def start_smoothly(net: FFNet) -> None:
    """Make a new net nearly flat."""
    last_block(net).matrix(net.W)[...] *= START.last_weights
    if len(net.shape) > 2:
        first_block(net).matrix(net.W)[...] *= START.first_weights
        first_block(net).bias(net.W)[...] = net.rng.normal(0, START.first_biases, net.shape[1])


def is_far_from_linear(net: FFNet) -> bool:
    """By its posterior."""
    assert net.posterior is not None
    of_linear = (net.shape[0] + 1) * net.shape[-1]
    return net.posterior.effective_parameters > DEPTH.least_parameters * of_linear


def first_block(net: FFNet) -> Block:
    """The weights that read the inputs."""
    return net._learner.model.parts[0, 1][0]


def last_block(net: FFNet) -> Block:
    """The weights that write the outputs."""
    model = net._learner.model
    return model.parts[model.last - 1, model.last][0]


@dataclass
class ScaledNet:
    """What one call trains. The estimator takes it over once that has succeeded."""

    net: FFNet
    #: Its scale includes the `relevance`.
    inputs: Scaling
    targets: Scaling
    relevance: np.ndarray

    @classmethod
    def new(cls, net: FFNet, table: Table) -> Self:
        """A new net, in the units of these rows."""
        inputs, *_, outputs = net.shape
        scaled = cls(net, Scaling.identity(inputs), Scaling.identity(outputs), np.ones(inputs))
        scaled.rescale(table)
        return scaled

    @property
    def is_regression(self) -> bool:
        """Whether the targets have units."""
        return isinstance(self.net.loss, SquaredError)

    def continued_in(self, net: FFNet) -> Self:
        """The same in another net, which gets these weights."""
        old, new = _layers(self.net), _layers(net)
        if old != new:
            raise ValueError(
                f"warm_start needs the layers of the last fit, {old}, but the parameters and "
                f"y now ask for {new}"
            )
        net.W = self.net.W.copy()
        return type(self)(net, self.inputs, self.targets, self.relevance)

    def scaled(self, table: Table) -> Table:
        """Rows in the net's units."""
        inputs, targets = self.inputs.apply(table.inputs), self.targets.apply(table.targets)
        return table._replace(inputs=inputs, targets=targets)

    def scaled_gradients(self, dy: np.ndarray) -> np.ndarray:
        """From (rows, outputs, inputs) in the user's units to (rows, inputs, outputs)."""
        gradients = (dy * self.inputs.scale / self.targets.scale[:, None]).swapaxes(1, 2)
        gradients[:, self.inputs.is_constant[:, None] | self.targets.is_constant] = np.nan
        return gradients

    def rescale(self, table: Table, earlier: float = 0) -> None:
        """Take the units of these rows and so many earlier observations. The weights stay."""
        self.inputs, self.targets = self._scalings(table, earlier)

    def rescale_constants(self, table: Table, earlier: float = 0) -> None:
        """The same, but only for columns that have been constant, and so without any effect."""
        inputs, targets = self._scalings(table, earlier)
        self.ignore_constants()
        is_new = self.inputs.is_constant & ~inputs.is_constant
        highest = self.relevance[~self.inputs.is_constant].max(initial=0) or 1
        self.relevance = np.where(is_new, highest, self.relevance)
        inputs = inputs._replace(scale=inputs.scale / self.relevance)
        self.inputs = self.inputs.with_columns_of(inputs, self.inputs.is_constant)
        self.targets = self.targets.with_columns_of(targets, self.targets.is_constant)

    def ignore_constants(self) -> None:
        """Zeros have no gradient: a constant input stays unused, and a constant output exact."""
        first_block(self.net).matrix(self.net.W)[self.inputs.is_constant] = 0
        last_block(self.net).whole(self.net.W)[:, self.targets.is_constant] = 0

    def weigh_inputs(self, relevance: float | np.ndarray) -> None:
        """Change their relevance, and not the predictions."""
        change = relevance / self.relevance
        self.inputs = self.inputs._replace(scale=self.inputs.scale / change)
        self.net.W = for_scaled_inputs(self.net.W, first_block(self.net), change)
        self.relevance = np.full_like(self.relevance, relevance)

    def balance(self, table: Table, noise: np.ndarray) -> bool:
        """Scale the targets to even out their `noise`; return False if it is even enough.

        The predictions stay, and so does the targets' mean variance.
        """
        spread = Scaling.of(self.scaled(table).targets, table.counts)
        if (varies := ~spread.is_constant).sum() < 2:
            return False
        shares = noise[varies] / spread.scale[varies]
        wanted = 1 / shares.clip(shares.max() / BALANCE.most_ratio)
        change = np.ones_like(noise)
        change[varies] = wanted / np.sqrt(np.mean(wanted**2)) / spread.scale[varies]
        if change[varies].max() <= BALANCE.least_change * change[varies].min():
            return False
        self.targets = self.targets._replace(scale=self.targets.scale / change)
        last_block(self.net).whole(self.net.W)[...] *= change
        return True

    def _scalings(self, table: Table, earlier: float) -> tuple[Scaling, Scaling]:
        inputs = self.inputs.extended(table.inputs, table.counts, earlier, START.input_reach)
        if not self.is_regression:
            return inputs, self.targets
        return inputs, self.targets.extended(table.targets, table.counts, earlier)


def _layers(net: FFNet) -> list[str]:
    pairs = zip(net.shape[1:], net.layers[1:], strict=True)
    return [f"{size} {type(kind).__name__}" for size, kind in pairs]
