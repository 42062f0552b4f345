"""Which output layers and which targets a built-in loss makes sense with."""

import numpy as np

from hessianfree.loss_funcs.base import LossFunction, is_plain_loss, members
from hessianfree.loss_funcs.output import (
    BinaryCrossEntropy,
    ClassificationError,
    CrossEntropy,
    NegativeLogLikelihood,
    PointwiseLoss,
)
from hessianfree.nonlinearities import Linear, LogSoftmax, Nonlinearity, Softmax, Tanh
from hessianfree.nonlinearities.base import Pointwise, is_plain
from hessianfree.nonlinearities.ranges import range_of
from hessianfree.nonlinearities.stateful import memoryless_part

_INDEPENDENT_OUTPUTS = 'BinaryCrossEntropy after "logistic"'


def member(loss: LossFunction, *kinds: type) -> LossFunction | None:
    """The first part of `loss` that is one of `kinds`, and whose maths no user has replaced."""
    return next((x for x in members(loss) if isinstance(x, kinds) and is_plain_loss(x)), None)


def wants_targets_as_outputs(loss: LossFunction) -> bool:
    """Whether a part of `loss` is least where each output equals its target."""
    targets, offsets = np.broadcast_arrays(np.array([0.2, 0.7]), np.array([[0], [-0.01], [0.01]]))
    for single in members(loss):
        if isinstance(single, PointwiseLoss) and is_plain_loss(single):
            with np.errstate(all="ignore"):
                values = single._penalty.value(targets + offsets, targets)
            if (values[0] < values[1:]).all():
                return True
    return False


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


def require_suitable_output(loss: LossFunction, activation: Nonlinearity, size: int) -> None:
    """Refuse an output layer on which a low `loss` says nothing about the fit."""
    check_output_layer(loss, activation, size)
    is_pointwise = is_plain(memoryless_part(activation), Pointwise)
    if is_pointwise and member(loss, CrossEntropy):
        raise ValueError(
            f"CrossEntropy on {activation!r} is least when every output is at its largest, "
            'whatever the targets. For one class of several, make the output layer "softmax", '
            f"with a unit for each class; for yes-or-no outputs, use {_INDEPENDENT_OUTPUTS}"
        )
    if is_pointwise and member(loss, BinaryCrossEntropy):
        outputs = range_of(activation)
        if np.min(outputs.low) < 0 or np.max(outputs.high) > 1:
            raise ValueError(
                f"BinaryCrossEntropy needs probabilities, but {activation!r} gives {outputs}: "
                'make the output layer "logistic"'
            )
    if size == 1 and member(loss, ClassificationError):
        raise ValueError(
            "ClassificationError looks for the largest output, so with one output it is always 0: "
            'give the net a "softmax" unit for each class and one-hot targets, or leave test_err '
            "out to measure the loss"
        )


def require_one_class_each(name: str, loss: LossFunction, rows: np.ndarray) -> None:
    """Refuse rows of targets that name no class or several, for a `loss` that expects one."""
    whole = rows[~np.isnan(rows).any(axis=1)]
    if isinstance(loss, ClassificationError) and not len(whole) and not np.isnan(rows).all():
        raise ValueError(
            f"ClassificationError skips rows with a NaN, and the rows of {name} all have one: "
            "give 0 for the other classes"
        )
    if not whole.any(axis=1).all():
        raise ValueError(
            f"{name} has rows of zeros, which name no class for {loss!r}. Give class labels "
            "one-hot, with a column for every class, and NaN in rows that have no label; for "
            f"yes-or-no outputs, use {_INDEPENDENT_OUTPUTS}"
        )
    if ((whole == 0) | (whole == 1)).all() and (whole.sum(axis=1) > 1).any():
        raise ValueError(
            f"{name} has rows with several ones, but {loss!r} is for one class of several. For "
            f"several labels per row, use {_INDEPENDENT_OUTPUTS}, or divide each row by its sum"
        )


def likelihood_in(loss: LossFunction) -> LossFunction | None:
    """The part of `loss` that takes each row of targets as the probabilities of classes."""
    return member(loss, CrossEntropy, NegativeLogLikelihood)
