"""Standard coordinates: the weights that a net would have if its data were standardised.

They differ from ``W`` only in the blocks that read the inputs or write the outputs. A step θ in
them is the step ``T θ`` in ``W``, where T scales each weight, and then takes the inputs' means out
of the biases. Any such T leaves the loss and its minima as they are.
"""

from typing import NamedTuple, Self

import numpy as np

from hessianfree.nn.activation import memoryless_part
from hessianfree.nn.model import Model
from hessianfree.nn.parameters import Block
from hessianfree.nonlinearities import Linear, ReLU
from hessianfree.nonlinearities.base import is_plain


class Units(NamedTuple):
    """For each column, what ``(value - shift) / scale`` makes standard."""

    shift: np.ndarray
    scale: np.ndarray

    @classmethod
    def standard(cls, columns: int) -> Self:
        """Those that change nothing."""
        return cls(np.zeros(columns), np.ones(columns))

    @property
    def are_standard(self) -> bool:
        """Whether they change nothing."""
        return not self.shift.any() and bool((self.scale == 1).all())


class Coordinates:
    """The map T of a model, for data in some units.

    Parameters
    ----------
    model : Model
    inputs : Units
    output_scale : ndarray
        For each output.
    loss_scale : float
        What the loss is divided by.
    is_loss_scaled : bool
        Whether an objective has done that already.
    free : ndarray of bool
        The weights that may move.
    output_shift : ndarray or float
        What the net puts out when its standard weights are 0.

    Attributes
    ----------
    sources : dict
        For the blocks that read the inputs, the `Units` of their matrices' rows.
    outputs : dict
        For the blocks that write the outputs, the scales of their columns.
    centres : dict
        For the block whose biases hold the `output_shift`, that shift.
    """

    def __init__(
        self,
        model: Model,
        inputs: Units,
        output_scale: np.ndarray,
        loss_scale: float,
        is_loss_scaled: bool,
        free: np.ndarray,
        output_shift: np.ndarray | float = 0.0,
    ) -> None:
        self.size, self.loss_scale, self.is_loss_scaled = model.size, loss_scale, is_loss_scaled
        self.sources = {
            block: units if block.bias(free).all() else units._replace(shift=0 * units.shift)
            for block, units in _input_blocks(model, inputs).items()
        }
        is_scaled = (output_scale != 1).any()
        self.outputs = dict.fromkeys(output_blocks(model) if is_scaled else [], output_scale)
        shifted = output_blocks(model)[:1] if np.any(output_shift) else []
        self.centres = {block: output_shift * block.bias(free) for block in shifted}

    @property
    def are_plain(self) -> bool:
        """Whether T is the identity, and the standard weights are ``W``."""
        return not (self.sources or self.outputs or self.centres)

    @property
    def offset(self) -> float:
        """The largest mean of an input, in multiples of its scale."""
        return max((abs(u.shift / u.scale).max() for u in self.sources.values()), default=0.0)

    def scales(self) -> np.ndarray:
        """The diagonal of T."""
        scales = np.ones(self.size)
        for block, units in self.sources.items():
            block.matrix(scales)[...] /= units.scale[:, None]
        for block, scale in self.outputs.items():
            block.whole(scales)[...] *= scale
        return scales


def in_units(
    model: Model, weights: np.ndarray, inputs: Units, targets: Units, free: np.ndarray
) -> np.ndarray:
    """The weights that do to data in these units what `weights` do to standard data."""
    coordinates = Coordinates(model, inputs, targets.scale, 1, True, free, targets.shift)
    moved = np.where(free, coordinates.scales() * weights, weights)
    for block, units in coordinates.sources.items():
        block.bias(moved)[...] -= units.shift @ block.matrix(moved)
    for block, centre in coordinates.centres.items():
        block.bias(moved)[...] += centre
    return moved.astype(weights.dtype)


def output_blocks(model: Model) -> list[Block]:
    """Those that the outputs are proportional to; none if the last layer has a range of its own."""
    layer, last = model.layers[-1], model.last
    function = memoryless_part(layer.activation)
    if layer.recurs or layer.keeps_units or not any(is_plain(function, f) for f in (Linear, ReLU)):
        return []
    found = [(pre, block) for pre in model.sources[last] for block in model.parts[pre, last]]
    is_affine = all(layer.channels_read(model.shapes[pre], b) is not None for pre, b in found)
    return [block for _, block in found] if is_affine else []


def _input_blocks(model: Model, inputs: Units) -> dict[Block, Units]:
    """Those that multiply the inputs, also behind layers that pass them on, such as a pool."""
    first = model.layers[0]
    if inputs.are_standard or first.recurs or not is_plain(first.activation, Linear):
        return {}
    # Any channel beyond the inputs' is a layer's own, and so is standard.
    shift, scale = np.append(inputs.shift, 0), np.append(inputs.scale, 1)
    carriers, found = {0}, {}
    for pre, post in model.links:  # in order, so that `pre` is settled
        layer = model.layers[post]
        if pre not in carriers:
            continue
        if layer.keeps_units:
            carriers.add(post)
        for block in model.parts[pre, post]:
            channels = layer.channels_read(model.shapes[pre], block)
            if channels is not None and block.rows:
                channels = np.minimum(channels, len(inputs.shift))
                found[block] = Units(shift[channels], scale[channels])
    return found
