"""The device buffers that a batch is gathered into."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from hessianfree.backend import Array, Backend
from hessianfree.backend.memory import Feeder
from hessianfree.cuda.foreign import Resident
from hessianfree.nn.model import Model
from hessianfree.nn.shapes import Shape
from hessianfree.nn.state import Examples
from hessianfree.objective.data import Extent, Rows


class Batch:
    """Fixed device buffers for batches of one size, so that a CUDA graph can read any of them."""

    def __init__(self, backend: Backend, model: Model, extent: Extent, drops: bool = False) -> None:
        self.extent = extent
        self._backend = backend
        self._input_shape, self._output_shape = model.given, model.shapes[-1]
        self.inputs = self._matrix(self._input_shape)
        self.rows: Rows
        self.examples = Examples(
            backend.vector(extent.count, np.int64),
            backend.vector(extent.count, np.int64) if model.looks_ahead else None,
            backend.vector(1, np.int64) if drops and model.drops else None,
        )
        self.starts = {slot: backend.matrix(extent.count, slot.width) for slot in extent.slots}
        self._targets: Array = None
        #: None, or a column with a factor on the loss of each row.
        self.weights: Array = None
        self._weights: Array = None
        self._weighted_targets: Array = None
        self._spare_targets: Array = None
        self._rows: dict[tuple[float, ...], Array] = {}
        self._feeder: Feeder | None = None
        self._positions: Array = None

    def load(self, rows: Rows) -> None:
        """Gather the examples, on the device."""
        self.choose(rows)
        self.gather()

    def choose(self, rows: Rows) -> None:
        """The part of `load` that no replay can do."""
        self.rows, self.weights = rows, None
        self.forget_targets()
        if rows.data.weights is not None:
            if self._weights is None:
                self._weights = self._backend.matrix(self.extent.rows, 1)
            self.weights = self._weights
        for slot, out in self.starts.items():
            self._backend.upload(rows.data.starts[slot][rows.indices], out)
        self.describe(rows.indices, rows.data.lengths)

    def gather(self) -> None:
        """The rest. Unless the data streams or the rows are cut, it only calls primitives."""
        data = self.rows.data
        pairs = [(data.inputs, self.inputs)]
        if self.weights is not None:
            pairs.append((data.weights, self.weights))
        for source, out in self._stream(pairs) if data.streams and not self.rows.is_cut else pairs:
            self._gather(source, out)

    def _stream(self, pairs: list[tuple[Any, Array]]) -> list[tuple[Any, Array]]:
        """Fill the buffers of what is on the host, the targets too; return the other pairs."""
        backend, data = self._backend, self.rows.data
        if data.targets is not data.inputs and self._targets_suit():
            self.targets = self._target_matrix()
            pairs = [*pairs, (data.targets, self.targets)]
        stays = [isinstance(source, Resident) and not backend.is_host for source, _ in pairs]
        if fed := [pair for pair, on_device in zip(pairs, stays, strict=True) if not on_device]:
            if self._feeder is None:
                self._feeder = backend.feeder()
                self._positions = backend.to_device(np.arange(self.extent.count))
            with self._feeder.fed([source for source, _ in fed], self.rows.indices) as arrays:
                for (source, out), rows in zip(fed, arrays, strict=True):
                    self._take(source)(rows, self._positions, out)
        return [pair for pair, on_device in zip(pairs, stays, strict=True) if on_device]

    def describe(self, indices: np.ndarray, lengths: np.ndarray | None = None) -> None:
        """Tell the layers which examples these are, of a data set with these lengths."""
        self._backend.upload(indices, self.examples.indices)
        if self.examples.lengths is not None:
            whole = np.full(self.extent.count, self.extent.steps)
            self._backend.upload(
                whole if lengths is None else lengths[indices], self.examples.lengths
            )

    def redraw(self, draw: int) -> None:
        """Choose the masks of dropout."""
        if self.examples.draw is not None:
            self._backend.upload(np.array([draw]), self.examples.draw)

    def forget_targets(self) -> None:
        """Have them gathered again."""
        vars(self).pop("targets", None)

    def unload(self) -> None:
        """Let go of the data set."""
        vars(self).pop("rows", None)

    @cached_property
    def targets(self) -> Array:
        """Gathered at first use: only the built-in losses need them on the device."""
        if not self._targets_suit():
            raise ValueError("the cached targets do not suit this loss: call cache_minibatch again")
        if self.rows.data.targets is self.rows.data.inputs:
            return self.inputs
        self._gather(self.rows.data.targets, self._target_matrix())
        return self._targets

    def weighted_targets(self) -> Array:
        """The targets times `weights`."""
        if self.weights is None:
            return self.targets
        if self._weighted_targets is None:
            self._weighted_targets = self._backend.matrix(*self.targets.shape)
        self._backend.copy(self.targets, self._weighted_targets)
        self._backend.weigh_rows(self._weighted_targets, self.weights)
        return self._weighted_targets

    def spare_targets(self) -> Array:
        """Zeros in the shape of the targets, which last until the next call."""
        if self._spare_targets is None:
            self._spare_targets = self._matrix(self._output_shape)
        self._backend.fill(self._spare_targets, 0)
        return self._spare_targets

    def row(self, values: tuple[float, ...]) -> Array:
        """Some numbers as a vector on the device, which stays put."""
        if values not in self._rows:
            self._rows[values] = self._backend.to_device(np.array(values, self._backend.dtype))
        return self._rows[values]

    def require_unweighted(self, loss: object) -> None:
        """Refuse a loss that would ignore `weights`."""
        if self.weights is not None:
            raise ValueError(f"{loss} cannot be measured on weighted examples")

    def same_target(self, value: float) -> Array | float:
        """One target for every unit; with padded sequences, a column that is NaN on the padding."""
        lengths = self.rows.data.lengths
        if lengths is None:
            return value
        real = np.arange(self.extent.steps or 1)[:, None] < lengths[self.rows.indices]
        column = np.where(real, value, np.nan).reshape(-1, 1)
        return self._backend.to_device(column.astype(self._backend.dtype))

    def _matrix(self, shape: Shape) -> Array:
        return self._backend.matrix(self.extent.rows * shape.pixels, shape.width)

    def _targets_suit(self) -> bool:
        targets, steps = self.rows.data.targets, self.rows.data.steps
        expected = self.extent._replace(steps=steps).shape(self._output_shape)
        return np.shape(targets)[1:] == expected[1:] and targets.dtype == self._backend.dtype

    def _target_matrix(self) -> Array:
        if self._targets is None:
            self._targets = self._matrix(self._output_shape)
        return self._targets

    def _take(self, source: Any) -> Callable[[Array, Array, Array], None]:
        return self._backend.take_images if source.ndim == 4 else self._backend.take_rows

    def _gather(self, source: Any, out: Array) -> None:
        if self.rows.is_cut:
            cut = np.asarray(self.rows.taken(source))
            self._backend.upload(self.extent.by_step(cut, self._input_shape), out)
            return
        self._take(source)(
            self.rows.data.on_device(self._backend, source), self.examples.indices, out
        )
