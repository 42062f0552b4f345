"""Taking back what one pass has done to the running statistics of batch and instance norms."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.module import register_module_forward_pre_hook


class RunningStatistics:
    """Unlike a `Replay`, it looks for them only in its first pass, and then costs one copy."""

    def __init__(self) -> None:
        self._copies: dict[Tensor, Tensor] = {}
        self._has_looked = False

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """They are restored if the code inside fails."""
        if self._copies:
            torch._foreach_copy_(list(self._copies.values()), list(self._copies))
        try:
            with nullcontext() if self._has_looked else register_module_forward_pre_hook(self._add):
                yield
        except BaseException:
            self.restore()
            raise
        self._has_looked = True

    def restore(self) -> None:
        """Give them the values that they had before the pass."""
        for buffer, copy in self._copies.items():
            buffer.data.copy_(copy)

    def restore_unless_finite(self, loss: Tensor) -> None:
        """As `restore`, by a loss on the device, for which the host does not wait."""
        if self._copies:
            is_finite = loss.isfinite()
            for buffer, copy in self._copies.items():
                torch.where(is_finite.to(copy.device), buffer, copy, out=buffer.data)

    def _add(self, module: torch.nn.Module, _: Any) -> None:
        if not torch.compiler.is_compiling() and isinstance(module, _NormBase):
            for buffer in module.buffers():
                self._copies.setdefault(buffer, buffer.clone())
