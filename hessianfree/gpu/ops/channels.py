"""What acts across axis 1 of an array, and dropout, forward and backward.

That axis has the units of a matrix, or the channels of images. All but dropout write
``alpha * result + beta * out``, and `grad` is the gradient for the forward form's result.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from hessianfree.backend import Array, Backend
from hessianfree.backend.images import Response, checked_probability, mask_key
from hessianfree.gpu.ops.bridge import bridged
from hessianfree.support import validation
from hessianfree.support.fair_lock import gpu_lock


def softmax(
    x: Any, out: Any = None, *, alpha: float = 1, beta: float = 0, stream: Any = None
) -> Any:
    """Softmax over axis 1."""
    return _across(lambda backend, x, y: backend.softmax(x, y), {"x": x}, out, alpha, beta, stream)


def softmax_backward(
    x: Any, grad: Any, out: Any = None, *, alpha: float = 1, beta: float = 0, stream: Any = None
) -> Any:
    """The gradient of `softmax` for its input `x`."""

    def work(backend: Backend, x: Array, grad: Array, result: Array) -> None:
        backend.softmax(x, x)
        backend.softmax_product(x, grad, result)

    return _across(work, {"x": x, "grad": grad}, out, alpha, beta, stream)


def log_softmax(
    x: Any, out: Any = None, *, alpha: float = 1, beta: float = 0, stream: Any = None
) -> Any:
    """The logarithm of `softmax`."""
    return _across(
        lambda backend, x, y: backend.log_softmax(x, y), {"x": x}, out, alpha, beta, stream
    )


def log_softmax_backward(
    x: Any, grad: Any, out: Any = None, *, alpha: float = 1, beta: float = 0, stream: Any = None
) -> Any:
    """The gradient of `log_softmax` for its input `x`."""

    def work(backend: Backend, x: Array, grad: Array, result: Array) -> None:
        backend.log_softmax(x, x)
        backend.log_softmax_product(x, grad, result, transpose=True)

    return _across(work, {"x": x, "grad": grad}, out, alpha, beta, stream)


def lrn(
    x: Any,
    n: int = 5,
    strength: float = 1e-4,
    power: float = 0.75,
    k: float = 2.0,
    out: Any = None,
    *,
    alpha: float = 1,
    beta: float = 0,
    stream: Any = None,
) -> Any:
    """Normalise as `nn.LRN` does, whose ``alpha`` and ``beta`` are `strength` and `power` here."""
    response = _response(n, strength, power, k)

    def work(backend: Backend, x: Array, result: Array) -> None:
        backend.normalize(response, x, None, result)

    return _across(work, {"x": x}, out, alpha, beta, stream)


def lrn_backward(
    x: Any,
    grad: Any,
    n: int = 5,
    strength: float = 1e-4,
    power: float = 0.75,
    k: float = 2.0,
    out: Any = None,
    *,
    alpha: float = 1,
    beta: float = 0,
    stream: Any = None,
) -> Any:
    """The gradient of `lrn` for its input `x`."""
    response = _response(n, strength, power, k)

    def work(backend: Backend, x: Array, grad: Array, result: Array) -> None:
        gains, pulls = derivatives = [backend.matrix(*x.shape) for _ in range(2)]
        backend.normalize(response, x, derivatives, result)
        backend.band_product(response.band[::-1], gains, x, pulls, grad, result)

    return _across(work, {"x": x, "grad": grad}, out, alpha, beta, stream)


def dropout(x: Any, p: float, seed: int, out: Any = None, *, stream: Any = None) -> Any:
    """Set values to 0 with probability `p`, and scale the others by ``1 / (1 - p)``.

    The mask depends on `seed` and the shape alone.
    """
    return _dropped("x", x, p, seed, out, stream)


def dropout_backward(grad: Any, p: float, seed: int, out: Any = None, *, stream: Any = None) -> Any:
    """The gradient of `dropout` for its input, which is the same mask again."""
    return _dropped("grad", grad, p, seed, out, stream)


def _dropped(name: str, x: Any, p: float, seed: int, out: Any, stream: Any) -> Any:
    p, key = checked_probability(p), mask_key(validation.whole_number("seed", seed, 0))

    def work(backend: Backend, x: Array, result: Array) -> None:
        zero = backend.vector(1, np.int64)
        backend.dropout_mask(p, key, zero, zero, result)
        backend.multiply(x, result, result)

    return _across(work, {name: x}, out, 1, 0, stream, axes="(N, ...)")


def _response(n: int, strength: float, power: float, k: float) -> Response:
    strength = validation.non_negative("strength", strength)
    power = validation.non_negative("power", power)
    return Response.checked(n, strength, power, k)


@gpu_lock
def _across(
    work: Callable[..., None],
    arrays: dict[str, Any],
    out: Any,
    alpha: float,
    beta: float,
    stream: Any,
    axes: str = "(N, C, ...)",
) -> Any:
    """Call ``work(backend, *copies, result)``, with axis 1 of arrays of one shape as columns."""
    with bridged(stream) as bridge:
        shape = bridge.take(*next(iter(arrays.items())), axes).shape
        order = (0, *range(2, len(shape)), 1) if len(shape) > 1 else (0,)
        copies = [bridge.carried_in(bridge.take(*each, shape), order) for each in arrays.items()]
        result = bridge.matrix(shape, order)
        work(bridge.backend, *copies, result)
        return bridge.carried_out(result, shape, order, out, alpha, beta)
