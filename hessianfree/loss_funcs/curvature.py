"""The curvature of a loss in terms of the layers' outputs, for when the logits are not known."""

from collections.abc import Sequence

import numpy as np

from hessianfree.backend import rowwise
from hessianfree.backend.rowwise import where_known
from hessianfree.loss_funcs.base import LossFunction, PerLayer, add_by_layer, members
from hessianfree.loss_funcs.output import BinaryCrossEntropy, CrossEntropy
from hessianfree.loss_funcs.penalties import off_zero
from hessianfree.nonlinearities import Logistic, Nonlinearity, Softmax
from hessianfree.nonlinearities.base import is_plain
from hessianfree.support.overrides import is_overridden


def gauss_newton_d2_loss(
    loss: LossFunction,
    output_activation: Nonlinearity,
    activities: Sequence[np.ndarray],
    targets: np.ndarray,
) -> PerLayer:
    """The diagonal H per layer for which JᵀHJ is the Gauss-Newton matrix that nets use.

    That is ``d2_loss``, except for a cross-entropy after its own nonlinearity, where ``d2_loss``
    would give the empirical Fisher matrix. There H is chosen so that, seen through the
    nonlinearity, it is the exact curvature in the logits. The ``d2_loss`` of
    `NegativeLogLikelihood` is such an H already.
    """
    singles = members(loss)
    if singles != [loss]:
        return add_by_layer(
            gauss_newton_d2_loss(single, output_activation, activities, targets)
            for single in singles
        )
    if is_overridden(loss, "d_loss", "d2_loss"):
        return loss.d2_loss(activities, targets)
    p = activities[-1]
    if isinstance(loss, CrossEntropy) and is_plain(output_activation, Softmax):
        curvature = rowwise.target_mass(targets) / off_zero(p)
    elif isinstance(loss, BinaryCrossEntropy) and is_plain(output_activation, Logistic):
        curvature = where_known(1 / off_zero(p * (1 - p)), targets)
    else:
        return loss.d2_loss(activities, targets)
    return [*[None] * (len(activities) - 1), curvature]
