"""Convolution and pooling of images of shape (N, C, H, W), forward and backward.

Each writes ``alpha * result + beta * out``. A size, stride, padding or dilation is one number or a
pair (down, across), and `grad` is the gradient for the forward form's result.
"""

from typing import Any

from hessianfree.backend import Array
from hessianfree.backend.images import Stencil, pooling_window, sliding
from hessianfree.cuda.tensor import Shape, Tensor
from hessianfree.gpu.ops.bridge import IMAGE, Bridge, bridged
from hessianfree.support import validation
from hessianfree.support.fair_lock import gpu_lock

_IMAGES, _FILTERS = "(N, C, H, W)", "(filters, C, height, width)"
_BY_CELL = 2, 3, 1, 0  # the filters' axes in a matrix


@gpu_lock
def conv2d(
    x: Any,
    filters: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    out: Any = None,
    *,
    alpha: float = 1,
    beta: float = 0,
    precision: str = "full",
    stream: Any = None,
) -> Any:
    """Correlate images with filters, as `nn.Conv` and PyTorch do.

    Parameters
    ----------
    x : array on the GPU of shape (N, C, H, W)
    filters : array on the GPU of shape (K, C, height, width)
    bias : array on the GPU of shape (K,), optional
    stride, padding, dilation : int or (int, int)
    out : array on the GPU, optional
    alpha, beta : float
    precision : {"full", "tf32"}
    stream : stream, optional

    Returns
    -------
    GPUArray of shape (N, K, lines, windows on a line)
    """
    with bridged(stream) as bridge:
        x, filters = bridge.take("x", x, _IMAGES), bridge.take("filters", filters, _FILTERS)
        stencil, shape = _fit(x.shape, filters.shape, stride, padding, dilation)
        result = bridge.matrix(shape, IMAGE)
        convolution = _convolution(bridge, stencil, bridge.carried_in(x, IMAGE), shape, precision)
        convolution.refresh()
        convolution.apply(bridge.carried_in(filters, _BY_CELL), result)
        if bias is not None:
            bias = bridge.take("bias", bias, shape[1:2])
            bridge.backend.iadd(result, bridge.carried_in(bias, (0,)))
        return bridge.carried_out(result, shape, IMAGE, out, alpha, beta)


@gpu_lock
def conv2d_grad_input(
    shape: Any,
    filters: Any,
    grad: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    out: Any = None,
    *,
    alpha: float = 1,
    beta: float = 0,
    precision: str = "full",
    stream: Any = None,
) -> Any:
    """The gradient of `conv2d` for its images, which have this `shape`."""
    with bridged(stream) as bridge:
        shape, filters = (
            _four_sides(shape, least_first=0),
            bridge.take("filters", filters, _FILTERS),
        )
        stencil, after = _fit(shape, filters.shape, stride, padding, dilation)
        grad = bridge.carried_in(bridge.take("grad", grad, after), IMAGE)
        result = bridge.matrix(shape, IMAGE)
        convolution = _convolution(bridge, stencil, result, after, precision)
        convolution.transpose(grad, bridge.carried_in(filters, _BY_CELL))
        return bridge.carried_out(result, shape, IMAGE, out, alpha, beta)


@gpu_lock
def conv2d_grad_filters(
    x: Any,
    shape: Any,
    grad: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    out: Any = None,
    *,
    alpha: float = 1,
    beta: float = 0,
    precision: str = "full",
    stream: Any = None,
) -> Any:
    """The gradient of `conv2d` for its filters, which have this `shape`."""
    with bridged(stream) as bridge:
        x, shape = bridge.take("x", x, _IMAGES), _four_sides(shape)
        stencil, after = _fit(x.shape, shape, stride, padding, dilation)
        grad = bridge.carried_in(bridge.take("grad", grad, after), IMAGE)
        rows = stencil.cells * shape[1] + 1  # the last is for the bias
        result = bridge.backend.vector(rows * shape[0]).reshape(rows, shape[0])
        convolution = _convolution(bridge, stencil, bridge.carried_in(x, IMAGE), after, precision)
        convolution.refresh()
        convolution.gradient(grad, result)
        return bridge.carried_out(result, shape, _BY_CELL, out, alpha, beta)


@gpu_lock
def conv2d_grad_bias(
    grad: Any, out: Any = None, *, alpha: float = 1, beta: float = 0, stream: Any = None
) -> Any:
    """The gradient of `conv2d` for its bias."""
    with bridged(stream) as bridge:
        grad = bridge.carried_in(bridge.take("grad", grad, _IMAGES), IMAGE)
        result = bridge.backend.vector(grad.shape[1])
        bridge.backend.sum_cols(grad, result)
        return bridge.carried_out(result, result.shape, (0,), out, alpha, beta)


@gpu_lock
def pool2d(
    x: Any,
    kind: str,
    size: Any,
    stride: Any = None,
    padding: Any = 0,
    out: Any = None,
    *,
    alpha: float = 1,
    beta: float = 0,
    stream: Any = None,
) -> Any:
    """Pool images as `nn.MaxPool` does, for the `kind` "max", or `nn.AvgPool`, for "average"."""
    with bridged(stream) as bridge:
        x = bridge.take("x", x, _IMAGES)
        stencil, shape = _pooling(x, kind, size, stride, padding)
        result = bridge.matrix(shape, IMAGE)
        pool = bridge.backend.max_pool if kind == "max" else bridge.backend.pool
        pool(stencil, bridge.carried_in(x, IMAGE), None, result)
        return bridge.carried_out(result, shape, IMAGE, out, alpha, beta)


@gpu_lock
def pool2d_backward(
    x: Any,
    grad: Any,
    kind: str,
    size: Any,
    stride: Any = None,
    padding: Any = 0,
    out: Any = None,
    *,
    alpha: float = 1,
    beta: float = 0,
    stream: Any = None,
) -> Any:
    """The gradient of `pool2d` for its input `x`."""
    with bridged(stream) as bridge:
        x = bridge.take("x", x, _IMAGES)
        stencil, shape = _pooling(x, kind, size, stride, padding)
        grad, choices = bridge.carried_in(bridge.take("grad", grad, shape), IMAGE), None
        if kind == "max":
            choices, pooled = (bridge.matrix(shape, IMAGE) for _ in range(2))
            bridge.backend.max_pool(stencil, bridge.carried_in(x, IMAGE), choices, pooled)
        result = bridge.matrix(x.shape, IMAGE)
        bridge.backend.unpool(stencil, grad, choices, result, increment=False)
        return bridge.carried_out(result, x.shape, IMAGE, out, alpha, beta)


def _four_sides(shape: Any, least_first: int = 1) -> Shape:
    if not isinstance(shape, tuple | list) or len(shape) != 4:
        raise ValueError(f"shape must be four numbers, not {shape!r}")
    return tuple(
        validation.whole_number(f"shape[{axis}]", side, 1 if axis else least_first)
        for axis, side in enumerate(shape)
    )


def _fit(images: Shape, filters: Shape, *settings: Any) -> tuple[Stencil, Shape]:
    """A convolution's stencil, and the shape of its result."""
    if images[1] != filters[1]:
        raise ValueError(
            f"images of shape {images} and filters of shape {filters} differ in their channels"
        )
    stencil = _fitting(Stencil(images[2:], *sliding(filters[2:], *settings)), images)
    return stencil, (images[0], filters[0], *stencil.result)


def _pooling(x: Tensor, kind: str, *settings: Any) -> tuple[Stencil, Shape]:
    if kind not in ("max", "average"):
        raise ValueError(f'kind must be "max" or "average", not {kind!r}')
    stencil = _fitting(Stencil(x.shape[2:], *pooling_window(*settings)), x.shape)
    return stencil, (*x.shape[:2], *stencil.result)


def _fitting(stencil: Stencil, images: Shape) -> Stencil:
    if misfit := stencil.misfit():
        raise ValueError(f"images of shape {images} are too small: {misfit}")
    return stencil


def _convolution(
    bridge: Bridge, stencil: Stencil, image: Array, after: Shape, precision: str
) -> Any:
    return bridge.backend.convolution(stencil, image, after[1], bridge.precision(precision))
