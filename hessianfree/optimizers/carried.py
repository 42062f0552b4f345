"""A vector that one update leaves for the next."""

import numpy as np

from hessianfree.backend import Array, VectorBackend


class Carried:
    """Stays on the backend that last used it, and follows its user to another."""

    def __init__(self, values: Array, backend: VectorBackend | None = None) -> None:
        self.size: int = values.shape[0]
        self._backend = backend
        # While there are values on the host, they are the ones that count.
        self._host: np.ndarray | None = None if backend else values
        self._device: Array = values if backend else None

    def on(self, backend: VectorBackend) -> Array:
        """The vector to read and write. It stays the same array on one backend."""
        if backend is not self._backend:
            self.host()
            self._backend, self._device = backend, backend.vector(self.size)
        if self._host is not None:
            backend.upload(self._host.astype(backend.dtype, copy=False), self._device)
            self._host = None
        return self._device

    def host(self) -> np.ndarray:
        """The values on the host, where edits count until the next update."""
        if self._host is None:
            self._host = self.copy()
        return self._host

    def copy(self) -> np.ndarray:
        """The values, in a new array on the host."""
        if self._host is not None:
            return np.array(self._host)
        assert self._backend is not None
        with self._backend.lock():
            return self._backend.download(self._device)
