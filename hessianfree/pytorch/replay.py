"""Making all calls of a user's function within a step calls of one and the same function."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import batch_norm, instance_norm
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

_RECURRENCES = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}


class Replay:
    """Lets the first call advance random numbers and buffers, and later calls repeat it.

    So a step has one dropout mask, and updates batch norm's running statistics once. A step that
    fails does not even do that.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._before = _Moment(device)
        self._after = self._before

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # A backward pass may have run modules again, if they use checkpointing.
        if error_type is None:
            self._after.restore()
        else:
            self._before.forget_unchanged()
            self._before.restore()

    @contextmanager
    def first(self) -> Iterator[None]:
        """Note what the code inside changes."""
        hook = register_module_forward_pre_hook(lambda module, _: self._before.add_module(module))
        try:
            with _differentiable_twice(), _Watch(self._before.add_tensor):
                yield
        finally:
            hook.remove()
        self._before.forget_unchanged()
        self._after = self._before.now()

    @contextmanager
    def again(self) -> Iterator[None]:
        """Let the code inside start as the first call did, and leave no trace."""
        try:
            self._before.restore()
            # Another kernel for a recurrence would draw another dropout mask.
            watch = _Watch(lambda _: None) if self._device.type == "cuda" else nullcontext()
            with _differentiable_twice(), watch:
                yield
        finally:
            self._after.restore()


class _Moment:
    """The states of the global random generators, and the values of some buffers."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
        self._states = [generator.get_state() for generator in self._generators]
        self._python_state = random.getstate()
        self._numpy_state = np.random.get_state(legacy=False)  # noqa: NPY002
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
        self._values = {t: old for t, old in self._values.items() if not torch.equal(t, old)}
        self._slots = {
            (key, name): (module, buffer)
            for (key, name), (module, buffer) in self._slots.items()
            if module._buffers[name] is not buffer
        }

    def now(self) -> "_Moment":
        """The same things, as they are now."""
        moment = _Moment(self._device)
        moment._values = {tensor: tensor.detach().clone() for tensor in self._values}
        for (key, name), (module, _) in self._slots.items():
            moment._slots[key, name] = module, module._buffers[name]
        return moment

    def restore(self) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)
        random.setstate(self._python_state)
        np.random.set_state(self._numpy_state)  # noqa: NPY002
        for (_, name), (module, buffer) in self._slots.items():
            module._buffers[name] = buffer
        for tensor, value in self._values.items():
            tensor.data.copy_(value)  # unseen by autograd, whose graph of the first call lives on


class _Watch(TorchFunctionMode):
    """Reports running statistics, which need not be buffers, and keeps recurrences off cuDNN."""

    def __init__(self, report: Callable[[Tensor | None], None]) -> None:
        super().__init__()
        self._report = report

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (batch_norm, instance_norm):
            for statistic in (*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")):
                self._report(statistic)
        if func not in _RECURRENCES or not torch.backends.cudnn.enabled:
            return func(*args, **kwargs)
        torch.backends.cudnn.enabled = False  # it has no second derivative
        try:
            return func(*args, **kwargs)
        finally:
            torch.backends.cudnn.enabled = True


@contextmanager
def _differentiable_twice() -> Iterator[None]:
    """Neither fused attention nor compiled code has the second derivative that a jvp needs."""
    with (
        torch.enable_grad(),
        sdpa_kernel(SDPBackend.MATH),
        torch.compiler.set_stance("force_eager"),
    ):
        yield
