"""Arrays with any strides, on the host and on the GPU alike."""

import numpy as np

from hessianfree.cuda.driver.libraries import cuda

#: For each layout: the shape of the array behind a view of some shape, and how to take the view.
LAYOUTS = {
    "contiguous": (lambda shape: shape, lambda a: a),
    "transposed": (lambda shape: shape[::-1], lambda a: a.T),
    "reversed": (lambda shape: shape, lambda a: a[(slice(None, None, -1),) * a.ndim + (...,)]),
    "stepped": (
        lambda shape: tuple(2 * n for n in shape),
        lambda a: a[(slice(None, None, 2),) * a.ndim + (...,)],
    ),
    "offset": (
        lambda shape: tuple(n + 1 for n in shape),
        lambda a: a[(slice(1, None),) * a.ndim + (...,)],
    ),
}


def random(rng, shape, dtype):
    """Small integers, whose sums are exact; or floats, of both signs and away from zero."""
    dtype = np.dtype(dtype)
    if dtype.kind in "biu":
        return np.asarray(
            rng.integers(-3 * (dtype.kind == "i"), 2 if dtype.kind == "b" else 4, shape), dtype
        )
    values = rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape)
    return np.asarray(values + 1j * rng.normal(size=shape) if dtype.kind == "c" else values, dtype)


class Twin:
    """A NumPy view, and another library's array with the same strides over a copy of its base."""

    def __init__(self, base, view=lambda array: array, **interface):
        self._base, self._view, self.host = base, view, view(base)
        self.memory = cuda().gpuarray.to_gpu(base.ravel().view(np.uint8))
        if (
            "stream" in interface
        ):  # an upload may still be on its way, and that stream would not wait
            cuda().driver.Context.get_current().synchronize()
        offset = self.host.ctypes.data - base.ctypes.data
        address = int(self.memory.gpudata) + offset if self.host.size else 0
        self.__cuda_array_interface__ = (
            self.host.__array_interface__ | {"data": (address, False)} | interface
        )

    @classmethod
    def random(cls, rng, shape, dtype, layout="contiguous"):
        base_shape, view = LAYOUTS[layout]
        return cls(random(rng, base_shape(shape), dtype), view)

    def get(self):
        """What the GPU holds, after a check that nothing beside the view has been written."""
        if not self._base.size:
            return self.host
        base = self.memory.get().view(self._base.dtype).reshape(self._base.shape)
        outside = np.ones(base.shape, bool)
        self._view(outside)[...] = False
        np.testing.assert_array_equal(base[outside], self._base[outside])
        return self._view(base)


def assert_same(found, expected, scale=1):
    """The same shape and type, and values to within rounding of numbers of some scale."""
    found, expected = found.get() if hasattr(found, "get") else found, np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    tolerance = 8 * float(np.finfo(found.dtype).eps) if found.dtype.kind in "fc" else 0
    np.testing.assert_allclose(found, expected, tolerance, tolerance * scale)
