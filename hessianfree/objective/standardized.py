"""An objective in standard coordinates, where one damping suits all weights whatever the units."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from hessianfree.backend import Array, Precision
from hessianfree.objective.contract import Curvature, Objective, Piece
from hessianfree.objective.criterion import read_loss
from hessianfree.objective.transform import Transform


@dataclass(frozen=True)
class Ridge:
    """The curvature ``strength TᵀT`` that a decay of ``W`` has in standard coordinates."""

    transform: Transform
    strength: float

    @property
    def typical(self) -> float:
        """A multiple of the identity that it is like."""
        return self.strength * self.transform.typical_scale**2

    def apply(self, v: Array, out: Array) -> None:
        """Multiply a vector."""
        transform = self.transform
        transform.backend.combine(self.strength, transform.apply(v, out), 0, out, out)
        transform.pull_back(out)


class Standardized:
    """An `Objective` in standard coordinates, whose weights are the transform's `origin`.

    It includes any decay of ``W`` itself. One of the standard weights is left to the strategy.
    """

    def __init__(self, objective: Objective, transform: Transform, decay: float) -> None:
        self._objective, self._transform, self._decay = objective, transform, decay
        self.backend, self.count = objective.backend, objective.count
        self.weights = transform.origin
        self.ridge = Ridge(transform, decay * transform.loss_factor) if decay else None
        self.is_split = objective.is_split or bool(decay)  # the ridge is like one more piece

    def value(self) -> float:
        if self._decay:
            return self.value_at(None)
        return self._objective.value() * self._transform.loss_factor

    def value_at(self, weights: Array) -> float:
        self.write_value(self._transform.total, weights)
        return read_loss(self.backend.download(self._transform.total))

    def write_value(self, out: Array, weights: Array | None = None) -> None:
        at = self._objective.weights
        if weights is not None:
            trial = self._transform.trial
            self.backend.combine(1, weights, -1, self.weights, trial)
            self._transform.apply(trial, trial)
            self.backend.combine(1, at, 1, trial, trial)
            at = trial
        self._objective.write_value(out, None if weights is None else at)
        _add_product(self._transform, self._decay / 2, at, at, out)
        self._transform.scale_loss(out)

    def gradient(self) -> Array:
        return self._pulled_back(self._objective.gradient(), self._objective.weights)

    def gradient_after_trial(self) -> Array | None:
        gradient = self._objective.gradient_after_trial()
        return None if gradient is None else self._pulled_back(gradient, self._transform.trial)

    def curvature(self, precision: Precision) -> Curvature:
        return _in_coordinates(self._objective.curvature(precision), self._transform, self._decay)

    def pieces(self) -> Iterator[Piece]:
        return map(self._standard_piece, self._objective.pieces())

    def all_reduce(self, array: Array) -> None:
        self._objective.all_reduce(array)

    def part(self, count: int, seed: int) -> Objective:
        return Standardized(self._objective.part(count, seed), self._transform, self._decay)

    def replay_key(self) -> Hashable | None:
        key = self._objective.replay_key()
        return None if key is None else (key, self._transform, self._decay)

    def _standard_piece(self, piece: Piece) -> Piece:
        transform = self._transform
        return piece._replace(
            curvature=lambda precision: _in_coordinates(piece.curvature(precision), transform, 0),
            backward_gradient=lambda visit: piece.backward_gradient(
                lambda x: visit(transform.standardized(x))
            ),
            transform=transform,
        )

    def _pulled_back(self, gradient: Array, weights: Array) -> Array:
        out, factor = self._transform.gradient, self._transform.loss_factor
        self.backend.combine(factor, gradient, factor * self._decay, weights, out)
        self._transform.pull_back(out)
        return out


def _in_coordinates(curvature: Curvature, transform: Transform, decay: float) -> Curvature:
    fields = curvature, transform, decay
    on_plane = _OnPlane(*fields) if curvature.on_plane else None
    return curvature._replace(apply=_Product(*fields), on_plane=on_plane)


@dataclass(frozen=True)
class _Operator:
    """``Tᵀ (G + decay I) T``. Equal ones share their CUDA graphs."""

    curvature: Curvature
    transform: Transform
    decay: float


class _Product(_Operator):
    def __call__(self, v: Array, out: Array) -> None:
        transform = self.transform
        self.curvature.apply(transform.apply(v, transform.v), out)
        if self.decay:
            transform.backend.combine(1, out, self.decay, transform.v, out)
        transform.scale_loss(out)
        transform.pull_back(out)


class _OnPlane(_Operator):
    def __call__(self, u: Array, v: Array, out: Array) -> None:
        transform = self.transform
        u, v = transform.apply(u, transform.u), transform.apply(v, transform.v)
        assert self.curvature.on_plane is not None
        self.curvature.on_plane(u, v, out)
        for index, (x, y) in enumerate([(u, u), (u, v), (v, v)]):
            _add_product(transform, self.decay, x, y, out[index : index + 1])
        transform.scale_loss(out)


def _add_product(transform: Transform, factor: float, x: Array, y: Array, out: Array) -> None:
    """``out[0] += factor * x @ y``."""
    if factor:
        transform.backend.combine(factor, x, 0, x, transform.spare)
        transform.backend.dot(transform.spare, y, out, increment=True)
