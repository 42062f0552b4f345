"""Losses that compare the last layer with the targets. A NaN target is no target."""

import numpy as np

from hessianfree.backend import Penalty, rowwise
from hessianfree.backend.rowwise import where_known
from hessianfree.loss_funcs import penalties
from hessianfree.loss_funcs.base import LossFunction, members, output_loss
from hessianfree.nonlinearities import Linear, LogSoftmax, Nonlinearity, Softmax, Tanh
from hessianfree.nonlinearities.base import Pointwise, is_plain
from hessianfree.nonlinearities.stateful import memoryless_part
from hessianfree.support.overrides import built_in


@built_in
class PointwiseLoss(LossFunction):
    """A loss that is a sum of one penalty per output unit."""

    _penalty: Penalty

    @output_loss
    def loss(self, output: np.ndarray, targets: np.ndarray) -> np.ndarray:
        per_unit = where_known(self._penalty.value(output, targets), targets)
        return per_unit.reshape(len(per_unit), -1).sum(axis=1)

    @output_loss
    def d_loss(self, output: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return where_known(self._penalty.slope(output, targets), targets)

    @output_loss
    def d2_loss(self, output: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return where_known(self._penalty.curvature(output, targets), targets)


class SquaredError(PointwiseLoss):
    """Half the squared distance between the output and the targets."""

    _penalty = penalties.SQUARED


class CrossEntropy(PointwiseLoss):
    """``-sum(targets * log(output))``, for one class out of several.

    It is trained after `Softmax`, from whose logits a net computes it, so nothing is clipped.
    """

    _penalty = penalties.NEGATIVE_LOG


class BinaryCrossEntropy(PointwiseLoss):
    """The cross-entropy of independent yes-or-no outputs, with targets from 0 to 1.

    After `Logistic`, a net computes it from the logits, so nothing is clipped.
    """

    _penalty = penalties.BERNOULLI


@built_in
class NegativeLogLikelihood(PointwiseLoss):
    """``-sum(targets * output)``, for one class out of several, after `LogSoftmax`.

    The pair trains just as `CrossEntropy` after `Softmax` does. For that, `d2_loss` is not the
    second derivative, which is 0, but the diagonal that gives the exact curvature in the logits.
    """

    _penalty = penalties.LIKELIHOOD

    @output_loss
    def d2_loss(self, output: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return self._penalty.curvature(output, rowwise.target_mass(targets))


@built_in
class ClassificationError(LossFunction):
    """The share of examples whose largest output is not their largest target.

    It has no derivative: use it as ``test_err``, on a net with an output for each class.
    """

    @output_loss
    def loss(self, output: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return rowwise.misclassified(output, targets)


def check_output_layer(loss: LossFunction, activation: Nonlinearity, size: int) -> None:
    """Refuse a cross-entropy on an output layer whose values it cannot be computed from."""
    kinds = {type(single) for single in members(loss)}
    if kinds & {CrossEntropy, BinaryCrossEntropy} and type(activation) in (Linear, Tanh):
        raise ValueError(
            f"a cross-entropy as loss_type needs probabilities, which {activation!r} does not "
            'give: make the output layer "softmax" or "logistic"'
        )
    last = memoryless_part(activation)
    if kinds & {CrossEntropy, BinaryCrossEntropy} and is_plain(last, LogSoftmax):
        raise ValueError(
            f"a cross-entropy as loss_type needs probabilities, but {activation!r} gives their "
            'logarithms: use NegativeLogLikelihood, or make the output layer "softmax"'
        )
    if NegativeLogLikelihood in kinds and (is_plain(last, Pointwise) or is_plain(last, Softmax)):
        raise ValueError(
            "NegativeLogLikelihood as loss_type needs the logarithms of probabilities, which "
            f'{activation!r} does not give: make the output layer "log_softmax"'
        )
    if NegativeLogLikelihood in kinds and size == 1:
        raise ValueError("NegativeLogLikelihood needs an output for each class, so at least 2")


def check_targets(loss: LossFunction, targets: np.ndarray) -> None:
    """Refuse targets for which the loss has no minimum."""
    if any(type(single) is BinaryCrossEntropy for single in members(loss)):
        for extreme in (np.fmin.reduce(targets, None), np.fmax.reduce(targets, None)):
            if extreme < 0 or extreme > 1:
                raise ValueError(
                    f"targets must lie from 0 to 1 for BinaryCrossEntropy, not {extreme}"
                )
