"""The derivatives of laying an image out in one row, for the layers that take plain units."""

from hessianfree.backend import Array, Backend
from hessianfree.nn.layer_io import LayerIO
from hessianfree.nn.scratch import Signal


class FlattenPasses:
    """Moves a signal between its two forms."""

    def __init__(self, backend: Backend, image: Signal, flat: Signal) -> None:
        self._backend, self._image, self._flat = backend, image, flat

    def jvp(self, v: Array) -> None:
        self._backend.flatten(self._image.array, self._flat.array)

    def vjp(self, out: Array | None) -> None:
        self._backend.unflatten(self._flat.array, self._image.array, self._image.claim())

    def layer_ios(self) -> list[LayerIO]:
        return []
