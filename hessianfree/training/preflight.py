"""Refusing, before anything has changed, a run that could not learn what it is asked to.

With several processes, all call these functions together.
"""

import numpy as np

from hessianfree import nn
from hessianfree.cuda.foreign import Resident, surveyed
from hessianfree.loss_funcs import ClassificationError, LossFunction, pairing
from hessianfree.loss_funcs.base import is_plain_loss, members
from hessianfree.loss_funcs.hidden import SparsityLoss, StructuralDamping
from hessianfree.nn.gated import Gated
from hessianfree.nn.model import Model
from hessianfree.nonlinearities import LogSoftmax, Softmax
from hessianfree.nonlinearities.base import is_plain
from hessianfree.nonlinearities.ranges import Range, range_of
from hessianfree.nonlinearities.stateful import memoryless_part
from hessianfree.objective.criterion import accepts_any_targets
from hessianfree.objective.data import Dataset
from hessianfree.objective.truncation import Truncation, require_targets_in_windows, windows
from hessianfree.training import tuning
from hessianfree.training.feed import Feed
from hessianfree.training.learner import Learner
from hessianfree.training.mask import free_of
from hessianfree.training.moments import as_rows

_ROUNDING = 1e-5


def require_trainable(learner: Learner, data: Feed) -> None:
    """Refuse a mask, truncation, net, loss or targets with which training could not succeed."""
    model, loss, own = learner.current_model(), learner.loss, data.own
    if learner.mask is not None and not free_of(learner.mask, model.size).any():
        raise ValueError(
            "mask freezes every weight, so there is nothing to train: it must be True only for "
            "the weights that are to stay, or None"
        )
    if isinstance(own, Dataset) and own.steps and (cut := Truncation.parse(learner.truncation)):
        model.require_causal("a truncation")
        require_targets_in_windows(own, windows(own.steps, cut))
    if learner.has_replaced_methods():  # they may give the outputs and targets any meaning
        return
    _require_varying_output(model, loss)
    _require_meaningful(model, loss, data, "targets")
    if pairing.wants_targets_as_outputs(loss):
        _require_within_reach(model, data)


def require_testable(
    learner: Learner, data: Feed, test: Feed | None, test_err: LossFunction | None
) -> None:
    """Refuse a test whose error would be low whatever the net had learnt."""
    if (test is not None or test_err is not None) and not learner.has_replaced_methods():
        name, examples = ("targets", data) if test is None else ("test targets", test)
        _require_meaningful(learner.current_model(), test_err or learner.loss, examples, name)


def _require_varying_output(model: Model, loss: LossFunction) -> None:
    for index, (activation, shape) in enumerate(zip(model.activations, model.shapes, strict=True)):
        function = memoryless_part(activation)
        if shape.width == 1 and (is_plain(function, Softmax) or is_plain(function, LogSoftmax)):
            raise ValueError(
                f"layer {index} is a {function!r} of one unit, which is constant: give it a unit "
                'for each class, or for a yes-or-no output use "logistic" and BinaryCrossEntropy'
            )
    fed = {0}
    for pre, post in model.links:  # in order, so that `pre` is settled
        fed |= {post} if pre in fed else set()
    if model.last not in fed and not accepts_any_targets(loss):
        raise ValueError(
            f"no path in conns leads from the inputs to the output, layer {model.last}, so it "
            f"cannot depend on them: connect one of the layers {sorted(fed)} to it"
        )


def _require_meaningful(model: Model, loss: LossFunction, data: Feed, name: str) -> None:
    """Refuse a loss that can be low without a fit of the targets, which are called `name`."""
    _require_terms(model, loss)
    pairing.require_suitable_output(loss, model.activations[-1], model.shapes[-1].width)
    own = data.own
    if accepts_any_targets(loss) or not isinstance(own, Dataset):
        return
    targets = surveyed(own.targets)
    if all(data.gather(np.isnan(targets[0]).all() and np.isnan(targets).all())):
        raise ValueError(
            f"{name} are all NaN, which means no target, so {loss!r} is 0 for any weights: check "
            "how they were computed"
        )
    likelihood = pairing.likelihood_in(loss)
    if likelihood and (least := np.fmin.reduce(targets, None)) < 0:
        raise ValueError(
            f"{name} must be at least 0 for {likelihood!r}, not {least}: give class labels "
            "one-hot, and NaN in rows that have no label"
        )
    if single := likelihood or pairing.member(loss, ClassificationError):
        pairing.require_one_class_each(name, single, _rows_of_targets(data))


def _require_terms(model: Model, loss: LossFunction) -> None:
    singles = members(loss)
    if all(isinstance(each, StructuralDamping) and is_plain_loss(each) for each in singles):
        raise ValueError(
            "StructuralDamping adds only curvature, so alone it is always 0: put it in a list "
            "with a loss such as SquaredError()"
        )
    for single in singles:
        if isinstance(single, SparsityLoss) and not single.chosen_layers(len(model.layers)):
            raise ValueError(
                f"{single!r} applies to none of the net's layers, since by default it takes the "
                "hidden ones: name some in layers=, or leave it out"
            )


def _require_within_reach(model: Model, data: Feed) -> None:
    outputs = _range_of_layer(model, model.last)
    if not outputs.is_bounded or not isinstance(own := data.own, Dataset):
        return
    # Where the extremes settle it, no examples need to leave the GPU.
    has_extremes = isinstance(own.targets, Resident) and not outputs.sums_to_one
    if all(data.gather(has_extremes and outputs.holds(as_rows(own.targets.survey)))):
        return
    rows = _rows_of_targets(data)
    if outputs.holds(rows):
        return
    rows, counts = rows.astype(float), np.maximum((~np.isnan(rows)).sum(axis=0), 1)
    rounding = _ROUNDING * (1 if outputs.sums_to_one else abs(rows))
    misses = rows - outputs.nearest(rows)
    errors = np.square(misses).sum(axis=0, where=abs(misses) > rounding) / counts
    variances = np.nansum(np.square(rows - np.nansum(rows, axis=0) / counts), axis=0) / counts
    if outputs.sums_to_one or len(variances) > tuning.DATA.most_separate_columns:
        variances = variances.max()
    if (is_beyond := errors > tuning.DATA.tolerated_share * variances).any():
        column = is_beyond.argmax()
        which = f"in column {column} " if len(errors) > 1 else ""
        raise ValueError(
            f"the output layer, {model.layers[-1]!r}, gives only {outputs}, so it cannot fit the "
            f"targets {which}from {np.nanmin(rows[:, column]):.3g} to "
            f"{np.nanmax(rows[:, column]):.3g}. End the net in a linear layer, with nn.Dense(n) "
            'or layers=[..., "linear"], or bring the targets into that range'
        )


def _range_of_layer(model: Model, index: int) -> Range:
    layer = model.layers[index]
    if isinstance(layer, Gated):
        return Range(-1, 1)
    if isinstance(layer, nn.Dropout | nn.MaxPool | nn.AvgPool):
        source = _range_of_layer(model, model.sources[index][0])
        return Range(np.minimum(source.low, 0), np.maximum(source.high, 0))
    return range_of(layer.activation)


def _rows_of_targets(data: Feed) -> np.ndarray:
    excerpt = data.excerpt
    assert excerpt is not None
    return as_rows(excerpt.targets)
