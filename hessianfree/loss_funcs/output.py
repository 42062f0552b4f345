"""Losses that compare the last layer with the targets. A NaN target is no target."""

import numpy as np

from hessianfree.backend import Penalty, rowwise
from hessianfree.backend.rowwise import where_known
from hessianfree.loss_funcs import penalties
from hessianfree.loss_funcs.base import LossFunction, output_loss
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
        return where_known(self._penalty.derivative(output, targets), targets)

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
