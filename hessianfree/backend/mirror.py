"""Vectors that are computed on the device and shown to users as NumPy arrays."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from hessianfree.backend.contract import Array, Backend


class Mirror:
    """Keeps a NumPy array and its device copy in step.

    While the array is watched, users may hold views of it: every change on the device is copied
    to it, and it is searched for edits before every use. Otherwise that happens only when someone
    asks for it.

    Parameters
    ----------
    host : ndarray
        The array that users see.
    watched : bool

    Attributes
    ----------
    version : int
        Grows whenever the device copy changes.
    """

    def __init__(self, host: np.ndarray, watched: bool = True) -> None:
        self.size = host.size
        self.version = 0
        self._host = np.require(host, requirements="W")  # joblib may have mapped it read-only
        self._agreed = np.array(host)  # what both sides held when they last agreed
        self._backend: Backend | None = None
        self._device: Array = None
        self._device_is_newer = False
        self._watched = self._usually_watched = watched
        self._lent = True
        self._measured: dict[tuple[Any, int], Any] = {}

    @contextmanager
    def watching(self, watched: bool) -> Iterator[None]:
        """Watch the array, or not, for a while."""
        before = self._watched
        self.host()
        self._watched = watched
        try:
            yield
        finally:
            self._watched = before
            self.host()

    def host(self) -> np.ndarray:
        """Return the NumPy array, up to date, and expect that it will be edited."""
        if self._device_is_newer and self._backend is not None:
            with self._backend.lock():
                self._agreed = self._backend.download(self._device)
            self._host[...] = self._agreed
            self._device_is_newer = False
        self._lent = True
        return self._host

    def copy(self) -> np.ndarray:
        """Return the values as they are now, in a new array."""
        if self._device_is_newer and self._backend is not None:
            with self._backend.lock():
                return self._backend.download(self._device)
        return self._host.copy()

    def measured(self, backend: Backend, measure: Callable[[np.ndarray], Any]) -> Any:
        """What a function finds in the values. It is not asked again until they change."""
        self.device(backend)  # finds a user's edits
        if (key := (measure, self.version)) not in self._measured:
            self._measured = {key: measure(self.copy() if self._device_is_newer else self._host)}
        return self._measured[key]

    def rebind(self, host: np.ndarray) -> None:
        """Show users another array from now on; the previous one keeps its values."""
        self.host()
        self._host = host

    def device(self, backend: Backend) -> Array:
        """Return the device array, up to date. It stays the same array on one backend."""
        moved = backend is not self._backend
        if moved:
            self.host()
            self._backend, self._device = backend, backend.vector(self.size)
        if moved or (self._lent and not np.array_equal(self._host, self._agreed)):
            self._agreed[...] = self._host
            backend.upload(self._agreed, self._device)
            self.version += 1
        self._lent = self._watched
        return self._device

    def for_writing(self, backend: Backend) -> Array:
        """Return the device array, which the caller is about to change."""
        device = self.device(backend)
        self._device_is_newer = True  # first, so that an interrupt cannot leave the host stale
        self.version += 1
        return device

    def assign(self, backend: Backend, values: Array) -> None:
        """Overwrite the vector with another that is on the device."""
        backend.copy(values, self.for_writing(backend))
        if self._watched:
            self.host()

    def add(self, backend: Backend, values: Array) -> None:
        """Add a vector that is on the device."""
        device = self.for_writing(backend)
        backend.combine(1, device, 1, values, device)
        if self._watched:
            self.host()

    def __reduce__(self) -> tuple[Any, ...]:
        return Mirror, (self.copy(), self._usually_watched)


class Snapshot:
    """The values that a vector had once, which stay on the device until someone looks."""

    def __init__(self, values: Array, backend: Backend | None = None) -> None:
        self._values = values
        self._backend = backend

    @classmethod
    def of(cls, backend: Backend, vector: Array) -> "Snapshot":
        """Copy a device vector."""
        values = backend.vector(vector.shape[0])
        backend.copy(vector, values)
        return cls(values, backend)

    def host(self) -> np.ndarray:
        """Return the values as a NumPy array."""
        if self._backend is not None:
            with self._backend.lock():
                self._values, self._backend = self._backend.download(self._values), None
        return self._values

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.host(),)
