"""An objective in standard coordinates, where one damping suits all weights whatever the units."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hessianfree.backend import Array, Backend, Precision
from hessianfree.nn.coordinates import Coordinates
from hessianfree.nn.parameters import Block
from hessianfree.nn.taps import Tap
from hessianfree.objective.contract import Curvature, Objective, Piece
from hessianfree.objective.criterion import read_loss
from hessianfree.objective.root import CurvatureRoot, Residual


class Transform:
    """The map T of some `Coordinates` on a device, with the vectors that its users work in."""

    #: How many vectors like the weights it has.
    VECTORS = 8

    def __init__(self, backend: Backend, coordinates: Coordinates) -> None:
        self.backend, self.coordinates = backend, coordinates
        #: What remains to be done to the objective.
        self.loss_factor = 1 if coordinates.is_loss_scaled else 1 / coordinates.loss_scale
        scales = coordinates.scales()
        self.typical_scale = float(np.median(scales))
        self._scales = self._upload(scales)
        self._shears = [
            (block, self._upload(-units.shift))
            for block, units in coordinates.sources.items()
            if units.shift.any()
        ]
        self._tap_rows: dict[tuple[Block, ...], tuple[Array, Array, Array]] = {}
        self.origin, self.gradient, self.trial, self.update, self.u, self.v, self.spare = (
            backend.vector(coordinates.size) for _ in range(self.VECTORS - 1)
        )
        self.total = backend.vector(1, np.float64)

    def apply(self, step: Array, out: Array) -> Array:
        """``out = T step``, which is returned."""
        self.backend.multiply(step, self._scales, out)
        for block, shifts in self._shears:
            bias = block.bias(out).reshape(1, block.cols)
            self.backend.matmul(shifts.reshape(1, block.rows), block.matrix(out), bias, True)
        return out

    def pull_back(self, gradient: Array) -> None:
        """``gradient = Tᵀ gradient``."""
        for block, shifts in self._shears:
            bias = block.bias(gradient).reshape(1, block.cols)
            self.backend.matmul(shifts.reshape(block.rows, 1), bias, block.matrix(gradient), True)
        self.backend.multiply(gradient, self._scales, gradient)

    def scale_loss(self, values: Array, power: float = 1) -> None:
        """Multiply by a power of the `loss_factor`."""
        if self.loss_factor != 1:
            self.backend.combine(self.loss_factor**power, values, 0, values, values)

    def view(self, tap: Tap) -> Any:
        """A tap whose sources are standard."""
        shifts, factors, _ = self._rows_for(tap)
        return tap if shifts is None else _StandardTap(tap, shifts, factors)

    def swept(self, taps: list[Tap]) -> list[Tap]:
        """The taps in standard coordinates, once after each backward pass."""
        for tap in taps:
            if (scales := self._rows_for(tap)[2]) is not None:
                self.backend.scale_columns(tap.cotangent, scales)
        return [self.view(tap) for tap in taps]

    def _rows_for(self, tap: Tap) -> tuple[Array, Array, Array]:
        """What to add to the sources' columns, and the factors on those and on the cotangent's."""
        if tap.blocks not in self._tap_rows:
            by_start = {block.start: units for block, units in self.coordinates.sources.items()}
            shifts, factors = np.zeros(tap.sources_shape[1]), np.ones(tap.sources_shape[1])
            parts = [part for part in tap.parts if part.block.start in by_start]
            for block, span, _ in parts:
                rows, units = slice(span.start, span.start + block.rows), by_start[block.start]
                shifts[rows], factors[rows] = -units.shift, 1 / units.scale
            scales = self.coordinates.outputs.get(tap.blocks[0])
            changes = parts or self.loss_factor != 1
            self._tap_rows[tap.blocks] = (
                self._upload(shifts) if changes else None,
                self._upload(factors * self.loss_factor**0.5) if changes else None,
                None if scales is None else self._upload(scales),
            )
        return self._tap_rows[tap.blocks]

    def _upload(self, values: np.ndarray) -> Array:
        return self.backend.to_device(values.astype(self.backend.dtype))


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
    """An `Objective` whose weights are the step in standard coordinates.

    It includes the weight decay, which stays that of ``W``.
    """

    def __init__(self, objective: Objective, transform: Transform, decay: float) -> None:
        self._objective, self._transform, self._decay = objective, transform, decay
        self.backend, self.weights, self.count = (
            objective.backend,
            transform.origin,
            objective.count,
        )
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
            trial = self._transform.apply(weights, self._transform.trial)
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
        return (_StandardPiece(piece, self._transform) for piece in self._objective.pieces())

    def all_reduce(self, array: Array) -> None:
        self._objective.all_reduce(array)

    def part(self, count: int, seed: int) -> Objective:
        return Standardized(self._objective.part(count, seed), self._transform, self._decay)

    def recording_key(self) -> Hashable | None:
        key = self._objective.recording_key()
        return None if key is None else (key, self._transform, self._decay)

    def _pulled_back(self, gradient: Array, weights: Array) -> Array:
        out = self._transform.gradient
        self.backend.combine(1, gradient, self._decay, weights, out)
        self._transform.scale_loss(out)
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


class _StandardPiece(NamedTuple):
    piece: Piece
    transform: Transform

    @property
    def place(self) -> tuple[int, ...]:
        return self.piece.place

    def sweep_slopes(self, visit: Callable[[list[Tap]], None]) -> None:
        self.piece.sweep_slopes(partial(_visit, self.transform, visit))

    def curvature(self, precision: Precision) -> Curvature:
        return _in_coordinates(self.piece.curvature(precision), self.transform, 0)

    def root(self, precision: Precision) -> Any:
        return _StandardRoot(self.piece.root(precision), self.transform)


def _visit(transform: Transform, visit: Callable[[list[Tap]], None], taps: list[Tap]) -> None:
    visit(transform.swept(taps))


@dataclass(frozen=True)
class _StandardRoot:
    """The `CurvatureRoot` R T."""

    root: CurvatureRoot
    transform: Transform

    def __getattr__(self, name: str) -> Any:
        return getattr(self.root, name)

    @property
    def taps(self) -> list[Tap]:
        return [self.transform.view(tap) for tap in self.root.taps]

    def sweep_sample(self, visit: Callable[[list[Tap]], None]) -> None:
        self.root.sweep_sample(partial(_visit, self.transform, visit))

    def sweep(self, residual: Residual) -> list[Tap]:
        return self.transform.swept(self.root.sweep(residual))

    def apply(self, v: Array, residuals: list[Residual], out: Array) -> None:
        self.root.apply(self.transform.apply(v, self.transform.v), residuals, out)
        self.transform.scale_loss(out, 0.5)

    def apply_transpose(self, column: Array, residuals: list[Residual], out: Array) -> None:
        self.root.apply_transpose(column, residuals, out)
        self.transform.scale_loss(out, 0.5)
        self.transform.pull_back(out)


class _StandardTap:
    """A `Tap` that standardises its sources as it writes them."""

    def __init__(self, tap: Tap, shifts: Array, factors: Array) -> None:
        self._tap, self._shifts, self._factors = tap, shifts, factors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tap, name)

    def write_sources(self, backend: Backend, out: Array) -> None:
        self._tap.write_sources(backend, out)
        backend.iadd(out, self._shifts)
        backend.scale_columns(out, self._factors)
