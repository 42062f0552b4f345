"""The covariance of ``W`` under a Gaussian posterior: a multiple of ``(G + decay I)⁻¹``.

Both forms are plain arrays on the host, whose sizes depend on the net alone. G and the decay are
those of standard coordinates, whose map to ``W`` is folded in.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from hessianfree.backend import Array, Backend, NumpyBackend, Precision
from hessianfree.curvature.inverse import DampedInverse, diagonal_blocks, rounding_margin
from hessianfree.curvature.kfac import KFACFactors, KFACSettings
from hessianfree.curvature.root import CurvatureRoot
from hessianfree.nn.coordinates import Coordinates
from hessianfree.nn.layer_io import LayerIO, Part
from hessianfree.nn.parameters import Block
from hessianfree.nn.scratch import Scratch
from hessianfree.objective import Objective
from hessianfree.objective.transform import Transform

#: ``gᵀ Σ g`` for each of so many examples, whose gradients g some layer IOs show.
QuadraticForm: TypeAlias = Callable[[Sequence[LayerIO], int], np.ndarray]
#: The share of a matrix's diagonal that rounding hides.
RESOLUTION = rounding_margin(np.dtype(float), DampedInverse.roundings)
# So many draws stand for a K-FAC covariance, which leaves a standard deviation 6% uncertain.
_DRAWS = 128


class DenseCovariance(NamedTuple):
    """``UᵀU``, for an upper triangle U with a row for each weight."""

    size: int
    #: Its entries, row by row.
    triangle: np.ndarray

    @classmethod
    def of(
        cls, curvature: np.ndarray, decay: float, free: np.ndarray, coordinates: Coordinates
    ) -> tuple[Self, float]:
        """That of the weights which are `free`, and the effective number of parameters."""
        host, size = NumpyBackend(np.float64), len(curvature)
        shifts = decay + RESOLUTION * curvature.diagonal()
        # In reverse, because the map to W keeps an upper triangle so, and not a lower one.
        lower = np.zeros_like(curvature)
        host.inverse_root((curvature + np.diag(shifts))[::-1, ::-1].copy(), lower)
        root = lower[::-1, ::-1] * free
        determined = free.sum() - np.einsum("ij,ij->j", root, root) @ shifts
        if not coordinates.are_plain:
            transform = Transform(host, coordinates)
            for row in root:
                transform.apply(row, row)
        return cls(size, root[_upper(size)]), max(float(determined), 0.0)

    def scaled(self, factor: float) -> Self:
        """A multiple of it."""
        return self._replace(triangle=self.triangle * factor**0.5)

    def directions(self) -> Iterator[np.ndarray]:
        """Vectors whose outer products add up to it."""
        return (row for row in self._root() if row.any())

    def prefers_gradients(self, outputs: int, is_shared: bool) -> bool:
        """Whether its `quadratic_form` for so many outputs is faster than its `directions`."""
        return 2 * outputs <= self.size

    def quadratic_form(self, backend: Backend) -> QuadraticForm:
        """On a device."""
        root, scratch = _uploaded(backend, self._root()), Scratch(backend, Precision.FULL)

        def form(layer_ios: Sequence[LayerIO], count: int) -> np.ndarray:
            scratch.rewind()
            rows, whitened = (scratch.matrix(count, self.size) for _ in range(2))
            for io in layer_ios:
                io.write_sources(backend, sources := scratch.matrix(*io.sources_shape))
                for block, span, units in io.parts:
                    sides = sources[:, span], io.cotangent[:, units]
                    backend.outer_rows(*sides, count, rows[:, block.start : block.stop])
            backend.matmul(rows, root.T, whitened)
            return _row_products(backend, whitened, whitened)

        return form

    def _root(self) -> np.ndarray:
        root = np.zeros((self.size, self.size))
        root[_upper(self.size)] = self.triangle
        return root


class KroneckerLayer(NamedTuple):
    """One layer's weights as ``inputs @ Z @ gradients.T``, where Z has independent entries."""

    #: For each `Part`: its block, and the bounds of its sources and its units.
    bounds: np.ndarray
    #: The eigenvectors of K-FAC's factors, as stacks of diagonal blocks.
    inputs: np.ndarray
    gradients: np.ndarray
    #: Of Z.
    variances: np.ndarray
    #: What standard coordinates add to the layer's sources.
    shifts: np.ndarray

    @property
    def parts(self) -> list[Part]:
        """Where the layer's blocks stand."""
        return [Part(Block(*x[:4]), slice(*x[4:6]), slice(*x[6:])) for x in self.bounds.tolist()]

    def draw(self, rng: np.random.Generator, out: np.ndarray) -> None:
        """Write a random deviation of its weights into a vector like ``W``."""
        matrix = rng.choice([-1.0, 1.0], self.variances.shape) * np.sqrt(self.variances)
        for span, basis in diagonal_blocks(self.inputs):
            matrix[span] = basis @ matrix[span]
        for span, basis in diagonal_blocks(self.gradients):
            matrix[:, span] = matrix[:, span] @ basis.T
        for block, span, units in self.parts:
            block.whole(out)[...] = matrix[span, units]
        for block, span, units in self.parts:
            if self.shifts[span].any():
                block._replace(biases=1).bias(out)[...] += self.shifts[span] @ matrix[span, units]


class KroneckerCovariance(NamedTuple):
    """That of K-FAC, in which layers are independent. Weights that no layer IO shows are fixed."""

    size: int
    layers: list[KroneckerLayer]

    @classmethod
    def of(
        cls,
        objective: Objective,
        decay: float,
        free: np.ndarray,
        coordinates: Coordinates,
        samples: int,
    ) -> Self:
        """From so many backward passes. Frozen weights count only as whole rows and columns."""
        factors = KFACFactors(objective.backend, KFACSettings(most_decay=1))
        for seed in range(samples):
            factors.sample(objective, Precision.FULL, seed, 1, half_life=np.inf)
        layers = []
        for io in CurvatureRoot.of(next(objective.pieces()), Precision.FULL).layer_ios:
            sums = (objective.backend.download(each) for each in factors.layers[io.blocks])
            inputs, gradients = (each / factors.weight for each in sums)
            layers.append(_layer(io.parts, inputs, gradients, decay, free, coordinates))
        return cls(len(free), [layer for layer in layers if layer.variances.any()])

    def scaled(self, factor: float) -> Self:
        """A multiple of it."""
        layers = [layer._replace(variances=layer.variances * factor) for layer in self.layers]
        return self._replace(layers=layers)

    def directions(self, count: int = _DRAWS) -> Iterator[np.ndarray]:
        """Vectors whose outer products add up to it on average. They are always the same."""
        rng = np.random.default_rng(0)
        for _ in range(count):
            direction = np.zeros(self.size)
            for layer in self.layers:
                layer.draw(rng, direction)
            yield direction / count**0.5

    def prefers_gradients(self, outputs: int, is_shared: bool) -> bool:
        """Its `quadratic_form` needs weights that are not shared among steps or pixels."""
        return outputs <= _DRAWS and not is_shared

    def quadratic_form(self, backend: Backend) -> QuadraticForm:
        """On a device."""
        scratch = Scratch(backend, Precision.FULL)
        layers = {
            layer.parts[0].block: [_uploaded(backend, array) for array in layer[1:]]
            for layer in self.layers
        }

        def squares(rows: Array, bases: Array) -> Array:
            out = scratch.matrix(*rows.shape)
            for span, basis in diagonal_blocks(bases):
                backend.matmul(rows[:, span], basis, out[:, span])
            backend.multiply(out, out, out)
            return out

        def form(layer_ios: Sequence[LayerIO], count: int) -> np.ndarray:
            scratch.rewind()
            total = np.zeros(count)
            for io in (io for io in layer_ios if io.parts[0].block in layers):
                inputs, gradients, variances, shifts = layers[io.parts[0].block]
                io.write_sources(backend, sources := scratch.matrix(*io.sources_shape))
                backend.iadd(sources, shifts)
                of_units = scratch.matrix(*io.cotangent.shape)
                backend.matmul(squares(sources, inputs), variances, of_units)
                total += _row_products(backend, of_units, squares(io.cotangent, gradients))
            return total

        return form


Covariance: TypeAlias = DenseCovariance | KroneckerCovariance


def _layer(
    parts: Sequence[Part],
    inputs: np.ndarray,
    gradients: np.ndarray,
    decay: float,
    free: np.ndarray,
    coordinates: Coordinates,
) -> KroneckerLayer:
    """From the factors of ``inputs ⊗ gradients / trace(gradients)``."""
    moves, bounds = np.zeros((len(inputs), len(gradients)), bool), []
    shifts, scales = np.zeros(len(inputs)), np.ones(len(inputs))
    sources = {block.start: units for block, units in coordinates.sources.items()}
    for block, span, units in parts:
        moves[span, units] = block.whole(free)
        bounds.append([*block, span.start, span.stop, *units.indices(len(gradients))[:2]])
        if block.rows and block.start in sources:
            rows = slice(span.start, span.start + block.rows)
            shifts[rows], scales[rows] = -sources[block.start].shift, sources[block.start].scale
    trace = sum(np.trace(block) for _, block in diagonal_blocks(gradients))
    left, inputs = _eigen(inputs, moves.max(axis=1))
    right, gradients = _eigen(gradients, moves.max(axis=0))
    inputs /= scales[:, None]
    gradients *= np.reshape(coordinates.outputs.get(parts[0].block, 1), (-1, 1))
    variances = moves.any() / (np.outer(left, right) / (trace or 1) + decay)
    return KroneckerLayer(np.array(bounds), inputs, gradients, variances, shifts)


def _eigen(stack: np.ndarray, moves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues and eigenvectors of the rows and columns that move; zeros for the others."""
    values, vectors = np.zeros(len(stack)), np.zeros_like(stack)
    for (span, block), (_, basis) in zip(*map(diagonal_blocks, (stack, vectors)), strict=True):
        kept = np.ix_(moves[span], moves[span])
        values[span][moves[span]], basis[kept] = np.linalg.eigh(block[kept])
    return np.maximum(values, 0), vectors


def _upper(size: int) -> np.ndarray:
    return np.tri(size, dtype=bool).T


def _uploaded(backend: Backend, values: np.ndarray) -> Array:
    if backend.is_host or values.ndim == 1:
        return backend.to_device(values)
    backend.upload(values, out := backend.matrix(*values.shape))
    return out


def _row_products(backend: Backend, a: Array, b: Array) -> np.ndarray:
    """The inner products of their rows, on the host. It spoils `a`."""
    ones, sums = backend.matrix(a.shape[1], 1), backend.matrix(a.shape[0], 1)
    backend.fill(ones, 1)
    backend.multiply(a, b, a)
    backend.matmul(a, ones, sums)
    return backend.download(sums)[:, 0]
