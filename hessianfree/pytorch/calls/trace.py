"""A call of a user's function, written down as PyTorch's functions and what they were given.

Two calls with the same trace are the same function of their inputs. So a changed Python number or
another branch shows in the trace, while new points are only new inputs.
"""

from collections.abc import Callable, Sequence
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from hessianfree.pytorch.calls.split import Split

_PLAIN = {bool, int, float, complex, str, NoneType, EllipsisType, torch.Size}
_PLAIN |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
# These tell nothing of a tensor's values. What a function makes of them shows in its later calls.
_QUERIES = {"__get__", "__len__", "__hash__", "size", "dim", "ndimension", "numel", "stride"}
_QUERIES |= {"is_floating_point", "is_complex", "is_contiguous", "_set_grad_enabled"}
_WRITES = {"__setitem__", "__set__"}


class _Place(NamedTuple):
    """Stands for a tensor: an input, or the result of an earlier call."""

    is_input: bool
    number: int


class Trace(TorchFunctionMode):
    """Notes one call.

    Attributes
    ----------
    inputs : list of Tensor
        Those that the function has used but not made, starting with `parameters`.
    signature : tuple or None
        All that the results depend on but the inputs' values. None if it cannot be run again.
    has_loss : bool
        Whether the last result is a closure's loss, and the others are its residuals.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self.inputs: list[Tensor] = list(parameters)
        self.signature: tuple[Any, ...] | None = None
        self._places = {id(p): _Place(True, number) for number, p in enumerate(parameters)}
        self._versions: list[int | None] = [p._version for p in parameters]
        self._made: list[Tensor] = []  # kept, so that no other tensor gets their ids
        self._calls: list[tuple[Any, ...]] = []
        self._results: list[Any] = []
        self._parameters, self._is_whole, self.has_loss = len(parameters), True, False

    def call(self, function: Callable[[], Any]) -> Any:
        """What the function returns."""
        with self:
            returned = function()
        results = returned
        if isinstance(returned, Split):
            results, self.has_loss = [*returned.outputs, returned.loss], True
            self._is_whole &= returned.is_sum_of_squares
        self._results = [self._noted(result) for result in tree_leaves(results)]
        self._made, self._places = [], {}
        if self._is_whole and self._are_inputs_plain():
            kinds = [(x.shape, x.stride(), x.dtype, x.requires_grad) for x in self.inputs]
            self.signature = self._calls, self._results, kinds
        return returned

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The results for other inputs, without the function."""
        made: list[Tensor] = []

        def filled(value: Any) -> Any:
            if isinstance(value, _Place):
                return (inputs if value.is_input else made)[value.number]
            return type(value)(map(filled, value)) if type(value) in (tuple, list) else value

        for function, arguments, keywords, has_gradients in self._calls:
            with torch.set_grad_enabled(has_gradients):
                named = {name: filled(value) for name, value in keywords.items()}
                made += _tensors_in(function(*filled(arguments), **named))
        return filled(self._results)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # An optimizer's zero_grad marks itself for the profiler.
        if not self._is_whole or getattr(func, "__name__", "").startswith("_record_function"):
            return func(*args, **kwargs)
        noted = self._noted(args), {name: self._noted(value) for name, value in kwargs.items()}
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        if (tensors := _tensors_in(result)) or name in _WRITES:
            self._calls.append((func, *noted, torch.is_grad_enabled()))
        elif name not in _QUERIES:  # a value has gone to Python, which may do anything with it
            self._is_whole = False
        for tensor in tensors:
            self._places[id(tensor)] = _Place(False, len(self._made))
            self._made.append(tensor)
        return result

    def _noted(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is tuple or kind is list:
            return kind([self._noted(item) for item in value])
        if kind is Tensor or kind is torch.nn.Parameter:
            if id(value) not in self._places:
                self._places[id(value)] = _Place(True, len(self.inputs))
                self.inputs.append(value)
                self._versions.append(None if value.is_inference() else value._version)
            return self._places[id(value)]
        if kind is slice:
            self._is_whole &= {type(value.start), type(value.stop), type(value.step)} <= _PLAIN
        else:
            self._is_whole &= isinstance(value, float)  # as NumPy's float64 is
        return value

    def _are_inputs_plain(self) -> bool:
        """Whether copies can stand for them: none is written to, hooked, or follows a parameter."""
        device, count = self.inputs[0].device, self._parameters
        for x, version in zip(self.inputs, self._versions, strict=True):
            is_usual = x.is_leaf and x.layout == torch.strided and x.device == device
            if not is_usual or version is None or x._version != version or x._backward_hooks:
                return False
        storages = [x.untyped_storage().data_ptr() for x in self.inputs]
        return set(storages[:count]).isdisjoint(storages[count:])


def _tensors_in(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    is_several = isinstance(result, tuple | list)
    return [item for item in result if isinstance(item, Tensor)] if is_several else []
