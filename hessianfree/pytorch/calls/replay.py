"""Making all calls of a user's function within a step calls of one and the same function."""

import operator
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import batch_norm, instance_norm
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_RECURRENCES = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}


class Replay:
    """Lets the first call advance random numbers and buffers, and later calls repeat it.

    So a step has one dropout mask, and updates batch norm's running statistics once. A step that
    fails does not even do that, nor does a replay that `only_looks`.

    Attributes
    ----------
    unrecorded : list of Tensor
        Those with derivatives that the first call has used within an ``autograd.Function``.
    """

    def __init__(self, device: torch.device, only_looks: bool = False) -> None:
        self._is_on_gpu, self._has_recurrence = device.type == "cuda", False
        self._before = self._after = _Moment(_generators(device))
        self._only_looks, self._is_narrowed = only_looks, False
        self.unrecorded: list[Tensor] = []

    def __enter__(self) -> Self:
        # Neither fused attention nor compiled code has the second derivative that a jvp needs.
        self._settings = ExitStack()
        self._settings.enter_context(sdpa_kernel(SDPBackend.MATH))
        self._settings.enter_context(torch.compiler.set_stance("force_eager"))
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._settings:
            # A backward pass may have run modules again, if they use checkpointing.
            if error_type is None and not self._only_looks:
                self._after.restore()
                return
            if not self._is_narrowed:
                self._before.forget_unchanged()
            self._before.restore()

    @property
    def is_pure(self) -> bool:
        """Whether the first call has changed nothing."""
        return self._before.is_empty()

    @contextmanager
    def first(self) -> Iterator[None]:
        """Note what the code inside changes."""
        hook = register_module_forward_pre_hook(lambda module, _: self._before.add_module(module))
        try:
            with torch.enable_grad(), _Watch(self._before.add_tensor) as watch:
                yield
        finally:
            hook.remove()
        self._before.forget_unchanged()
        self._is_narrowed, self._has_recurrence = True, watch.has_recurrence
        self._after, self.unrecorded = self._before.now(), list(watch.unrecorded)

    @contextmanager
    def again(self) -> Iterator[None]:
        """Let the code inside start as the first call did, and leave no trace."""
        try:
            self._before.restore()
            # Another kernel for a recurrence would draw another dropout mask.
            watches = self._is_on_gpu and self._has_recurrence
            with torch.enable_grad(), _Watch(lambda _: None) if watches else nullcontext():
                yield
        finally:
            self._after.restore()


class _Generator(NamedTuple):
    """How to read, write and compare the states of a random generator."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    are_same: Callable[[Any, Any], bool]


def _generators(device: torch.device) -> list[_Generator]:
    """The global ones."""
    own = [torch.default_generator]
    if device.type == "cuda":
        own.append(torch.cuda.default_generators[device.index])
    numpy_state = partial(np.random.get_state, legacy=False)
    return [
        *(_Generator(each.get_state, each.set_state, torch.equal) for each in own),
        _Generator(random.getstate, random.setstate, operator.eq),
        _Generator(numpy_state, np.random.set_state, _are_same_entries),
    ]


def _are_same_entries(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_are_same_entries(one[k], other[k]) for k in one)
    return one.tobytes() == other.tobytes() if isinstance(one, np.ndarray) else one == other


class _Moment:
    """The states of the global random generators, and the values of some buffers."""

    def __init__(self, generators: list[_Generator]) -> None:
        self._states = [(generator, generator.get()) for generator in generators]
        self._values: dict[Tensor, Tensor] = {}
        # A module may replace a buffer, rather than write to it.
        self._slots: dict[tuple[int, str], tuple[torch.nn.Module, Tensor | None]] = {}

    def add_module(self, module: torch.nn.Module) -> None:
        # The children of a scripted module call no hooks.
        for owner in module.modules() if isinstance(module, torch.jit.ScriptModule) else [module]:
            for name, buffer in owner._buffers.items():
                self._slots.setdefault((id(owner), name), (owner, buffer))
                self.add_tensor(buffer)

    def add_tensor(self, tensor: Tensor | None) -> None:
        if tensor is None or tensor in self._values or is_lazy(tensor):
            return
        if tensor.layout == torch.strided:
            self._values[tensor] = tensor.detach().clone()

    def forget_unchanged(self) -> None:
        self._states = [(g, old) for g, old in self._states if not g.are_same(g.get(), old)]
        self._values = {t: old for t, old in self._values.items() if not torch.equal(t, old)}
        self._slots = {
            (key, name): (module, buffer)
            for (key, name), (module, buffer) in self._slots.items()
            if module._buffers[name] is not buffer
        }

    def is_empty(self) -> bool:
        return not (self._states or self._values or self._slots)

    def now(self) -> "_Moment":
        """The same things, as they are now."""
        moment = _Moment([generator for generator, _ in self._states])
        moment._values = {tensor: tensor.detach().clone() for tensor in self._values}
        for (key, name), (module, _) in self._slots.items():
            moment._slots[key, name] = module, module._buffers[name]
        return moment

    def restore(self) -> None:
        for generator, state in self._states:
            generator.set(state)
        for (_, name), (module, buffer) in self._slots.items():
            module._buffers[name] = buffer
        for tensor, value in self._values.items():
            tensor.data.copy_(value)  # unseen by autograd, whose graph of the first call lives on


class _Watch(TorchFunctionMode):
    """Reports running statistics, which need not be buffers, and keeps recurrences off cuDNN.

    It also notes what is used where autograd does not look.
    """

    def __init__(self, report: Callable[[Tensor | None], None]) -> None:
        super().__init__()
        self._report, self.has_recurrence = report, False
        self.unrecorded: set[Tensor] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Unlike no_grad, the forward of a Function turns off both modes of differentiation.
        if not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
            used = (x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
            self.unrecorded.update(x for x in used if x.requires_grad)
        if func in (batch_norm, instance_norm):
            for statistic in (*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")):
                self._report(statistic)
        self.has_recurrence |= func in _RECURRENCES
        if func not in _RECURRENCES or not torch.backends.cudnn.enabled:
            return func(*args, **kwargs)
        torch.backends.cudnn.enabled = False  # it has no second derivative
        try:
            return func(*args, **kwargs)
        finally:
            torch.backends.cudnn.enabled = True
