"""The processes that train one model through ``DistributedDataParallel``."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor, distributed
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel


class Ranks:
    """Within a step, it learns of them from the modules that are called, and makes their sums.

    The wrapper's own all-reduce is off meanwhile: it knows only of ``backward``.

    Attributes
    ----------
    may_be_several : bool
        Whether there are other processes at all.
    group : ProcessGroup or None
        None until a wrapper around some of the parameters has been called.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters, self._wrappers = parameters, set[DistributedDataParallel]()
        is_started = distributed.is_available() and distributed.is_initialized()
        self.may_be_several = is_started and distributed.get_world_size() > 1
        self.group: Any = None

    def __enter__(self) -> Self:
        self._changes = ExitStack()
        if self.may_be_several:
            self._changes.enter_context(register_module_forward_pre_hook(self._see))
        return self

    def __exit__(self, *_: object) -> None:
        self._changes.close()

    @property
    def rank(self) -> int:
        """That of this process."""
        return self.group.rank() if self.group else 0

    @property
    def size(self) -> int:
        """How many there are."""
        return self.group.size() if self.group else 1

    def sum(self, tensor: Tensor) -> Tensor:
        """That over all ranks. It may overwrite `tensor`."""
        if self.group:
            distributed.all_reduce(tensor := tensor.contiguous(), group=self.group)
        return tensor

    def totals(self, *numbers: float) -> list[float]:
        """The sum of each over all ranks."""
        if not self.group:
            return list(numbers)
        device = self._parameters[0].device
        return self.sum(torch.tensor(numbers, dtype=torch.float64, device=device)).tolist()

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the code inside fails on one rank, it fails on all, so that none is left waiting."""
        try:
            yield
        except Exception:
            self.totals(1)
            raise
        if any(self.totals(0)):
            raise RuntimeError("the step has failed on another rank, which tells why")

    def require_alike(self, weights: Tensor) -> None:
        """Refuse parameters that are not copies of each other."""
        if self.group:
            mean = self.sum(weights.to(torch.float64, copy=True)) / self.size
            if any(self.totals(not torch.allclose(mean.to(weights), weights, 1e-3, 1e-6))):
                raise ValueError(
                    "the ranks have different parameters: put all of them in the module that "
                    "DistributedDataParallel wraps, and load the same weights on each"
                )

    def _see(self, module: torch.nn.Module, _: Any) -> None:
        if not isinstance(module, DistributedDataParallel) or module in self._wrappers:
            return
        self._wrappers.add(module)
        # Without this, no_sync would also end the broadcast of buffers for good.
        self._changes.callback(setattr, module, "require_forward_param_sync", True)
        self._changes.enter_context(module.no_sync())
        if not set(self._parameters).isdisjoint(module.parameters()):
            self.group = module.process_group
