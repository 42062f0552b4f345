"""A loss, split into the terms that a backend can compute."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from hessianfree import loss_funcs
from hessianfree.backend import Array, Penalty
from hessianfree.loss_funcs import LossFunction, penalties
from hessianfree.loss_funcs.base import is_plain_loss, members
from hessianfree.loss_funcs.hidden import SparsityLoss
from hessianfree.loss_funcs.output import PointwiseLoss
from hessianfree.loss_funcs.pairing import member
from hessianfree.nn.model import Model, Site
from hessianfree.nonlinearities import Logistic, Softmax
from hessianfree.nonlinearities.base import is_plain
from hessianfree.objective.forward import ForwardPass
from hessianfree.objective.host_loss import HostTerm
from hessianfree.objective.terms import (
    BalancedTerm,
    DampingTerm,
    LikelihoodTerm,
    MisclassifiedTerm,
    PenaltyTerm,
    SoftmaxCrossEntropyTerm,
    Term,
)

_AFTER_LOGISTIC = {
    penalties.NEGATIVE_LOG: penalties.NEGATIVE_LOG_OF_LOGIT,
    penalties.BERNOULLI: penalties.BERNOULLI_OF_LOGIT,
}


@dataclass(frozen=True)
class ScaledLoss(LossFunction):
    """A loss divided by `scale`. Structural damping, which is no loss, stays as it is."""

    unscaled: LossFunction
    scale: float
    #: If there are any, the squared error divides each column's errors by these instead.
    columns: tuple[float, ...] = ()

    def scaled(self, term: Term) -> Term:
        """What a term of `unscaled` becomes."""
        assert isinstance(term, PenaltyTerm | HostTerm)
        if isinstance(term, DampingTerm):
            return term
        if self.columns and isinstance(term, PenaltyTerm):
            return BalancedTerm(term.site, tuple(1 / scale for scale in self.columns))
        return replace(term, weight=term.weight / self.scale)


@dataclass(frozen=True)
class Criterion:
    """The terms of a loss as it is set now; equal criteria compute the same thing."""

    terms: tuple[Term, ...]

    @classmethod
    def of(cls, loss: LossFunction, model: Model, logits_known: bool = True) -> "Criterion":
        """Split `loss` for `model`."""
        if isinstance(loss, ScaledLoss):
            return cls(tuple(map(loss.scaled, cls.of(loss.unscaled, model).terms)))
        if not logits_known:
            return cls((HostTerm(loss, model.layers[-1].activation),))
        return cls(tuple(term for single in members(loss) for term in _terms(single, model)))

    @property
    def reads_logits(self) -> bool:
        """Whether the forward pass must keep the last layer's logits."""
        return any(getattr(term, "site", Site(0)).logits for term in self.terms)

    @property
    def calls_user_loss(self) -> bool:
        """Whether a user's loss takes part, which need not be a sum over the examples."""
        return any(isinstance(term, HostTerm) for term in self.terms)

    @property
    def reads_targets(self) -> bool:
        """Whether a built-in term needs the targets on the device."""
        built_in = (term for term in self.terms if not isinstance(term, HostTerm))
        return any(getattr(term, "target", None) is None for term in built_in)

    @property
    def penalties_on_targets(self) -> list[Penalty]:
        """The pointwise functions of the output and the targets among its terms."""
        terms = (term for term in self.terms if isinstance(term, PenaltyTerm))
        return [term.penalty for term in terms if term.target is None]

    @property
    def without_damping(self) -> tuple[Term, ...]:
        """The terms that have a value and a gradient."""
        return tuple(term for term in self.terms if not isinstance(term, DampingTerm))

    def outline(self, model: Model) -> "Criterion":
        """One that needs as much memory, and has neither users' code nor changing numbers."""
        terms: list[Term] = []
        for term in self.terms:
            if isinstance(term, HostTerm):  # it may read any layer
                layers = range(len(model.layers))
                terms += [PenaltyTerm(penalties.SQUARED, Site(i), target=0.0) for i in layers]
            elif isinstance(term, PenaltyTerm) and term.target is not None:
                terms.append(PenaltyTerm(penalties.SQUARED, term.site, target=0.0))
            else:
                terms.append(term)
        return Criterion(tuple(terms))

    def require_sum_over_examples(self, forward: ForwardPass) -> None:
        """Refuse a user's loss that chunks would change, as far as this one shows."""
        for term in self.terms:
            if isinstance(term, HostTerm):
                with np.errstate(all="ignore"):
                    term.require_sum_over_examples(forward)

    def add_value(self, forward: ForwardPass, scale: float, total: Array) -> None:
        """Add `scale` times the summed loss of a forward pass to the float64 ``total[0]``."""
        with np.errstate(all="ignore"):
            for term in self.terms:
                term.add_value(forward, scale, total)


def read_loss(total: ArrayLike) -> float:
    """A loss of one entry as a number. Every kind of overflow counts as an infinite loss."""
    loss = np.asarray(total, float).item()
    return loss if math.isfinite(loss) else math.inf


def accepts_any_targets(loss: LossFunction) -> bool:
    """Whether no built-in loss reads the targets."""
    return member(loss, PointwiseLoss, loss_funcs.ClassificationError) is None


def _terms(loss: LossFunction, model: Model) -> Iterator[Term]:
    activation = model.layers[-1].activation
    output, logits = Site(model.last), Site(model.last, logits=True)
    n_layers = len(model.layers)
    match loss if is_plain_loss(loss) else None:
        case loss_funcs.CrossEntropy() if is_plain(activation, Softmax):
            yield SoftmaxCrossEntropyTerm(logits)
        case loss_funcs.NegativeLogLikelihood():
            yield LikelihoodTerm(output)
        case PointwiseLoss(_penalty=penalty):
            if penalty in _AFTER_LOGISTIC and is_plain(activation, Logistic):
                yield PenaltyTerm(_AFTER_LOGISTIC[penalty], logits)
            else:
                yield PenaltyTerm(penalty, output)
        case loss_funcs.ClassificationError():
            yield MisclassifiedTerm(output)
        case SparsityLoss() as sparse if np.ndim(sparse.target) == np.ndim(sparse.weight) == 0:
            for layer in sparse.chosen_layers(n_layers):
                weight, target = float(sparse.weight), float(sparse.target)
                yield PenaltyTerm(sparse._penalty, Site(layer), weight, target)
        case loss_funcs.StructuralDamping() as damping if np.ndim(damping.weight) == 0:
            for layer in damping.chosen_layers(n_layers):
                yield DampingTerm(Site(layer), float(damping.current_weight()))
        case _:
            yield HostTerm(loss, activation)
