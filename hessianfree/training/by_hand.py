"""One batch by hand: caching it, its curvature products, and its arrays as attributes."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from hessianfree.backend import Array, Precision
from hessianfree.cuda import interop
from hessianfree.objective.data import Dataset, Rows
from hessianfree.objective.formats import chosen_rows, take_rows
from hessianfree.support import validation
from hessianfree.training.learner import Learner


def cache(learner: Learner, inputs: Any, targets: Any, minibatch: Any) -> None:
    """Make the rows `minibatch` of a user's examples the current batch."""
    inputs, targets = learner.format.matched(inputs, targets)
    data = learner.checked_data(*take_rows(inputs, targets, minibatch, learner.format.dtype))
    if isinstance(data, Dataset):
        learner.cache(data.rows().detached())
        is_part = minibatch is not None and hasattr(inputs, "__len__")
        learner.drawn_from = len(inputs) if is_part else 0
    else:
        learner.cache(data.rows(chosen_rows(len(data), minibatch)))


def product(learner: Learner, v: Any, damping: Any, out: np.ndarray | None) -> np.ndarray:
    """``G @ v + damping * v``, from and to the host."""
    vector = learner.backend.to_device(learner.checked_vector("v", v))
    result = learner.backend.download(_damped_product(learner, vector, damping))
    if out is None:
        return result
    if np.shape(out) != result.shape:
        raise ValueError(f"out must have shape {result.shape}, like W, not {np.shape(out)}")
    out[...] = result
    return out


def gpu_product(learner: Learner, v: Any, damping: Any, out: Any) -> Any:
    """Like `product`, where `v` and `out` may be a user's arrays on the GPU."""
    backend, shape = learner.backend, (learner.model.size,)
    on_device = interop.is_gpu_array(v)
    if not on_device and not interop.is_gpu_array(out):
        return product(learner, v, damping, out)
    if not on_device:
        vector = backend.to_device(learner.checked_vector("v", v))
    elif interop.checked("v", v, backend.dtype).shape == shape:
        vector = interop.view(v, *shape)
    else:
        raise ValueError(f"v must have shape {shape}, like W, not {v.shape}")
    out = interop.output(out, shape, backend.dtype)
    backend.copy(_damped_product(learner, vector, damping), interop.view(out, *shape))
    return out if on_device else out.get()


def _damped_product(learner: Learner, v: Array, damping: Any) -> Array:
    backend = learner.backend
    result = backend.vector(learner.model.size)
    learner.own_objective().curvature(Precision.FULL).apply(v, result)
    if np.ndim(damping):
        dampings = backend.to_device(learner.checked_vector("damping", damping))
        backend.multiply(dampings, v, result, True)
    else:
        backend.combine(1, result, validation.non_negative("damping", damping), v, result)
    return result


def of_batch(compute: Callable[[Any, Rows], Any]) -> Any:
    """A read-only attribute of a net, which is None without a batch."""
    name = compute.__name__

    def read(net: Any) -> Any:
        learner = net._learner
        with learner.locked():
            learner.require_own_batch()
            if learner.rows is None:
                return None
            # A user's calc_G may read it at every layer and step, so it is fetched only once.
            learner.device_weights()  # which finds edits of W
            key = learner.weights.version, learner.current_model(), learner.loss
            if name not in learner.shown or learner.shown[name][0] != key:
                learner.shown[name] = key, _read_only(compute(net, learner.rows))
            return learner.shown[name][1]

    def refuse(net: Any, value: Any) -> NoReturn:
        raise AttributeError(
            f"{name} is read-only, because training would not follow a change: give other examples "
            "to cache_minibatch, or replace forward or the loss's d2_loss"
        )

    return property(read, refuse, doc=compute.__doc__)


def _read_only(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_read_only, value))
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value
