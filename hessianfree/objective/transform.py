"""The linear map from a step in standard coordinates to a step of the weights."""

import numpy as np

from hessianfree.backend import Array, Backend
from hessianfree.nn.coordinates import Coordinates
from hessianfree.nn.layer_io import LayerIO
from hessianfree.nn.parameters import Block

# A layer IO's `standardization`, and the factors on the columns of its output gradients.
_IORows = tuple[tuple[Array, Array] | None, Array | None]


class Transform:
    """The map T of some `Coordinates` on a device, with the vectors that its users work in."""

    #: How many vectors like the weights it has.
    VECTORS = 9

    def __init__(self, backend: Backend, coordinates: Coordinates) -> None:
        self.backend, self.coordinates = backend, coordinates
        #: What remains to be done to the objective.
        self.loss_factor = 1 if coordinates.is_loss_scaled else 1 / coordinates.loss_scale
        scales = coordinates.scales()
        self.typical_scale = float(np.median(scales))
        self._scales, self._minus_reciprocals = self._upload(scales), self._upload(-1 / scales)
        self._centres = [(block, self._upload(c)) for block, c in coordinates.centres.items()]
        self._shears = [
            (block, self._upload(-units.shift))
            for block, units in coordinates.sources.items()
            if units.shift.any()
        ]
        self._io_rows: dict[tuple[Block, ...], _IORows] = {}
        #: `origin` is where steps start: zeros, until `start_at` writes the weights there.
        self.origin, self.gradient, self.trial, self.update, self.u, self.v, self.spare = (
            backend.vector(coordinates.size) for _ in range(self.VECTORS - 2)
        )
        self.total = backend.vector(1, np.float64)

    def apply(self, step: Array, out: Array) -> Array:
        """``out = T step``, which is returned."""
        self.backend.multiply(step, self._scales, out)
        self._shear(out, out)
        return out

    def standardize(self, weights: Array, out: Array) -> Array:
        """The standard weights ``T⁻¹ (weights - centres)``, in `out`, which is returned."""
        backend = self.backend
        backend.combine(-1, weights, 0, weights, out)
        for block, centre in self._centres:
            backend.combine(1, block.bias(out), 1, centre, block.bias(out))
        self._shear(weights, out)
        backend.multiply(out, self._minus_reciprocals, out)
        return out

    def start_at(self, weights: Array) -> None:
        """Make their standard form the `origin`."""
        self.standardize(weights, self.origin)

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

    def standardized(self, layer_ios: list[LayerIO]) -> list[LayerIO]:
        """The layer IOs in standard coordinates, once after each backward pass."""
        standard = []
        for io in layer_ios:
            standardization, scales = self._rows_for(io)
            if scales is not None:
                self.backend.scale_columns(io.cotangent, scales)
            standard.append(io._replace(standardization=standardization))
        return standard

    def _shear(self, weights: Array, out: Array) -> None:
        """Take what the matrices of `weights` make of the inputs' means out of `out`'s biases."""
        for block, shifts in self._shears:
            bias = block.bias(out).reshape(1, block.cols)
            self.backend.matmul(shifts.reshape(1, block.rows), block.matrix(weights), bias, True)

    def _rows_for(self, io: LayerIO) -> _IORows:
        if io.blocks not in self._io_rows:
            by_start = {block.start: units for block, units in self.coordinates.sources.items()}
            shifts, factors = np.zeros(io.sources_shape[1]), np.ones(io.sources_shape[1])
            parts = [part for part in io.parts if part.block.start in by_start]
            for block, span, _ in parts:
                rows, units = slice(span.start, span.start + block.rows), by_start[block.start]
                shifts[rows], factors[rows] = -units.shift, 1 / units.scale
            scales = self.coordinates.outputs.get(io.blocks[0])
            factors *= self.loss_factor**0.5
            changes = parts or self.loss_factor != 1
            self._io_rows[io.blocks] = (
                (self._upload(shifts), self._upload(factors)) if changes else None,
                None if scales is None else self._upload(scales),
            )
        return self._io_rows[io.blocks]

    def _upload(self, values: np.ndarray) -> Array:
        return self.backend.to_device(values.astype(self.backend.dtype))
