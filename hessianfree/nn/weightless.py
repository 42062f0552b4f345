"""What the layers share that have one source and no weights."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hessianfree.backend import Array
from hessianfree.nn.layer import Fit, Wiring
from hessianfree.nn.layer_io import LayerIO
from hessianfree.nn.scratch import Scratch, Signal
from hessianfree.nn.shapes import Shape
from hessianfree.nn.staged import DrivePasses, Staged
from hessianfree.nn.state import State


class LinearMap(NamedTuple):
    """A Jacobian, as ``apply(v, out)`` and ``transpose(u, out, increment)``."""

    apply: Callable[[Array, Array], None]
    transpose: Callable[[Array, Array, bool], None]


class Weightless(Staged):
    """A fixed function of one source."""

    takes_images = keeps_work = True

    def __init__(self) -> None:
        super().__init__(1)
        del self.size  # its source decides

    def shape_from(self, source: Shape) -> Shape:
        """The shape of the output."""
        return source

    @abstractmethod
    def jacobian(self, scratch: Scratch, wiring: Wiring, state: State) -> LinearMap:
        """The derivative of `drive` by the source."""

    def fit(self, sources: Sequence[Shape]) -> Fit:
        self.require_no_activation()
        return Fit(self.shape_from(only(sources)), [[]])

    def linearize_drive(self, scratch: Scratch, wiring: Wiring, state: State) -> DrivePasses:
        signal = wiring.links[0].signal
        assert signal is not None  # or nothing would have asked
        return _Passes(self.jacobian(scratch, wiring, state), signal)


def only(sources: Sequence[Shape]) -> Shape:
    """The source of a layer that must have exactly one."""
    if len(sources) != 1:
        given = " and ".join(map(str, sources)) or "none"
        raise ValueError(f"must have one source, and has {given}")
    return sources[0]


class _Passes:
    def __init__(self, jacobian: LinearMap, source: Signal) -> None:
        self._jacobian, self._source = jacobian, source

    def jvp(self, v: Array, out: Array) -> None:
        self._jacobian.apply(self._source.array, out)

    def vjp(self, cotangent: Array, out: Array | None) -> None:
        self._jacobian.transpose(cotangent, self._source.array, self._source.claim())

    def layer_ios(self, cotangent: Array) -> list[LayerIO]:
        return []
