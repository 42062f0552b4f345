"""Whether the loss, as a function of the weights, may have kinks."""

from hessianfree import nn
from hessianfree.control.loop import ClosedLoop
from hessianfree.loss_funcs.penalties import ABSOLUTE
from hessianfree.nn.activation import memoryless_part
from hessianfree.nn.model import Model
from hessianfree.nn.tangents import TangentActivation, TangentAffine
from hessianfree.nonlinearities import LogSoftmax, Nonlinearity, Softmax
from hessianfree.nonlinearities.base import formula_of, is_plain
from hessianfree.objective.criterion import Criterion
from hessianfree.objective.terms import PenaltyTerm

_SMOOTH_LAYERS = {nn.Input, nn.Dense, nn.Recurrent, nn.LSTM, nn.GRU, nn.Conv, nn.AvgPool, nn.LRN}
_SMOOTH_LAYERS |= {nn.StateSpace, TangentAffine, TangentActivation}
# What a choice in a formula, such as `abs` or `max`, is translated to.
_CHOICE = "if_negative"


def has_kinks(model: Model, criterion: Criterion) -> bool:
    """False if all its parts are known to be smooth, which users' classes are not."""
    penalties = [term.penalty for term in criterion.terms if isinstance(term, PenaltyTerm)]
    carried = [layer.function for layer in model.layers if isinstance(layer, TangentActivation)]
    return (
        criterion.calls_user_loss
        or any(penalty is ABSOLUTE or _CHOICE in penalty.source for penalty in penalties)
        or not {type(layer) for layer in model.layers} <= _SMOOTH_LAYERS
        or not all(_is_smooth(memoryless_part(each)) for each in [*model.activations, *carried])
        or (isinstance(model, ClosedLoop) and not all(f.is_smooth for f in model.dynamics.maps))
    )


def _is_smooth(function: Nonlinearity) -> bool:
    if (formula := formula_of(function)) is not None:
        return formula.name != "RELU" and _CHOICE not in formula.source
    return is_plain(function, Softmax) or is_plain(function, LogSoftmax)
