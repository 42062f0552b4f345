"""The kinds of term that a loss is a sum of. Each adds its value and derivatives to a total."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from hessianfree.backend import Array, Backend, Penalty
from hessianfree.loss_funcs.penalties import ABSOLUTE, LIKELIHOOD, SQUARED
from hessianfree.nn.jacobians import Diagonal, SoftmaxJacobian
from hessianfree.nn.model import Site
from hessianfree.objective.forward import ForwardPass


class Derivatives:
    """One order of a loss's derivatives, by site. Its arrays stay put from batch to batch."""

    def __init__(self, forward: ForwardPass) -> None:
        self.arrays: dict[Site, Array] = {}
        self.softmax: dict[Site, SoftmaxJacobian] = {}
        self._columns: dict[Site, Array] = {}
        self._backend: Backend = forward.backend
        self._states = forward.states

    def clear(self) -> None:
        """Set everything to zero."""
        for array in [*self.arrays.values(), *(each.scale for each in self.softmax.values())]:
            self._backend.fill(array, 0)

    def at(self, site: Site) -> Array:
        """The matrix to add a gradient, or a diagonal curvature, to."""
        if site not in self.arrays:
            self.arrays[site] = self._backend.matrix(*self._states[site.layer].output.shape)
        return self.arrays[site]

    def softmax_scale(self, site: Site) -> Array:
        """The column to add multiples of softmax's Jacobian to, as curvature in its logits."""
        if site not in self.softmax:
            p = self._states[site.layer].output
            self.softmax[site] = SoftmaxJacobian(p, self._backend.matrix(p.shape[0], 1))
        return self.softmax[site].scale

    def spare_column(self, site: Site) -> Array:
        """Room for a number per row, which a term may overwrite."""
        if site not in self._columns:
            self._columns[site] = self._backend.matrix(self.at(site).shape[0], 1)
        return self._columns[site]

    def operators(self) -> dict[Site, Diagonal | SoftmaxJacobian]:
        """Second derivatives as maps. No site has both kinds: only softmax's logits have one."""
        return {**{site: Diagonal(array) for site, array in self.arrays.items()}, **self.softmax}


class Term(Protocol):
    """A part of a loss. `scale` is 1 over the number of examples that the loss averages."""

    def add_value(self, forward: ForwardPass, scale: float, total: Array) -> None:
        """Add the value to the float64 ``total[0]``."""

    def add_gradients(self, forward: ForwardPass, scale: float, gradients: Derivatives) -> None:
        """Add the first derivatives."""

    def add_curvatures(self, forward: ForwardPass, scale: float, curvatures: Derivatives) -> None:
        """Add the second derivatives."""


def _read(forward: ForwardPass, site: Site) -> Array:
    state = forward.states[site.layer]
    return state.logits if site.logits else state.output


@dataclass(frozen=True)
class PenaltyTerm:
    """A pointwise penalty against the batch's targets, or against one `target` for all."""

    penalty: Penalty
    site: Site
    weight: float = 1.0
    target: float | None = None

    def add_value(self, forward: ForwardPass, scale: float, total: Array) -> None:
        forward.backend.add_penalty(*self._arguments(forward, scale), total, forward.batch.weights)

    def add_gradients(self, forward: ForwardPass, scale: float, gradients: Derivatives) -> None:
        out, weights = gradients.at(self.site), forward.batch.weights
        forward.backend.add_penalty_gradient(*self._arguments(forward, scale), out, weights)

    def add_curvatures(self, forward: ForwardPass, scale: float, curvatures: Derivatives) -> None:
        if self.penalty is not ABSOLUTE:
            out, weights = curvatures.at(self.site), forward.batch.weights
            forward.backend.add_penalty_curvature(*self._arguments(forward, scale), out, weights)

    def _arguments(self, forward: ForwardPass, scale: float) -> tuple[Penalty, Array, Any, float]:
        batch = forward.batch
        targets = batch.targets if self.target is None else batch.same_target(self.target)
        return self.penalty, _read(forward, self.site), targets, scale * self.weight


@dataclass(frozen=True)
class BalancedTerm:
    """Squared error, with each column of the errors multiplied by its own factor."""

    site: Site
    factors: tuple[float, ...]

    def add_value(self, forward: ForwardPass, scale: float, total: Array) -> None:
        backend, batch = forward.backend, forward.batch
        errors, factors = batch.spare_targets(), batch.row(self.factors)
        backend.add_penalty_gradient(SQUARED, _read(forward, self.site), batch.targets, 1, errors)
        backend.scale_columns(errors, factors)
        backend.add_penalty(SQUARED, errors, 0.0, scale, total, batch.weights)

    def add_gradients(self, forward: ForwardPass, scale: float, gradients: Derivatives) -> None:
        self._add(forward.backend.add_penalty_gradient, forward, scale, gradients.at(self.site))

    def add_curvatures(self, forward: ForwardPass, scale: float, curvatures: Derivatives) -> None:
        self._add(forward.backend.add_penalty_curvature, forward, scale, curvatures.at(self.site))

    def _add(
        self, derive: Callable[..., None], forward: ForwardPass, scale: float, out: Array
    ) -> None:
        backend, batch = forward.backend, forward.batch
        plain = batch.spare_targets()
        derive(SQUARED, _read(forward, self.site), batch.targets, scale, plain, batch.weights)
        for _ in range(2):
            backend.scale_columns(plain, batch.row(self.factors))
        backend.combine(1, out, 1, plain, out)


class DampingTerm(PenaltyTerm):
    """The curvature of a squared penalty, without its value or gradient."""

    def __init__(self, site: Site, weight: float) -> None:
        super().__init__(SQUARED, site, weight, target=0.0)

    def add_value(self, forward: ForwardPass, scale: float, total: Array) -> None:
        pass

    def add_gradients(self, forward: ForwardPass, scale: float, gradients: Derivatives) -> None:
        pass


class LikelihoodTerm(PenaltyTerm):
    """The negative log-likelihood, whose curvature depends on the sum of each row's targets."""

    def __init__(self, site: Site) -> None:
        super().__init__(LIKELIHOOD, site)

    def add_curvatures(self, forward: ForwardPass, scale: float, curvatures: Derivatives) -> None:
        backend, batch, mass = forward.backend, forward.batch, curvatures.spare_column(self.site)
        backend.fill(mass, 0)
        backend.add_target_mass(batch.targets, 1, mass)
        log_p, out = _read(forward, self.site), curvatures.at(self.site)
        backend.add_penalty_curvature(self.penalty, log_p, mass, scale, out, batch.weights)


@dataclass(frozen=True)
class SoftmaxCrossEntropyTerm:
    """Cross-entropy after softmax, as a function of the logits. It is linear in the targets."""

    site: Site

    def add_value(self, forward: ForwardPass, scale: float, total: Array) -> None:
        logits = _read(forward, self.site)
        forward.backend.add_cross_entropy(logits, forward.batch.weighted_targets(), scale, total)

    def add_gradients(self, forward: ForwardPass, scale: float, gradients: Derivatives) -> None:
        p, out = forward.states[self.site.layer].output, gradients.at(self.site)
        forward.backend.add_cross_entropy_gradient(p, forward.batch.weighted_targets(), scale, out)

    def add_curvatures(self, forward: ForwardPass, scale: float, curvatures: Derivatives) -> None:
        out = curvatures.softmax_scale(self.site)
        forward.backend.add_target_mass(forward.batch.weighted_targets(), scale, out)


@dataclass(frozen=True)
class MisclassifiedTerm:
    """The share of wrong classes."""

    site: Site

    def add_value(self, forward: ForwardPass, scale: float, total: Array) -> None:
        forward.batch.require_unweighted("ClassificationError")
        output = _read(forward, self.site)
        forward.backend.add_misclassified(output, forward.batch.targets, scale, total)

    def add_gradients(self, forward: ForwardPass, scale: float, gradients: Derivatives) -> None:
        raise NotImplementedError(
            "ClassificationError has no derivative: train on CrossEntropy, and pass it as test_err"
        )

    add_curvatures = add_gradients
