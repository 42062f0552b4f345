"""The processes that train one model through ``DistributedDataParallel``."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor, distributed
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel


class _OtherRankError(RuntimeError):
    """All ranks have learnt of a failure, so nobody is left to tell."""


class Ranks:
    """Within a step, it learns of them from the modules that are called, and makes their sums.

    The wrapper's own all-reduce is off meanwhile: it knows only of ``backward``. Unless the
    work `is_joint`, one rank may do it alone, on the module inside the wrapper.

    Attributes
    ----------
    may_be_several : bool
        Whether there are other processes at all.
    group : ProcessGroup or None
        None until a wrapper around some of the parameters has been called.
    """

    def __init__(self, parameters: Sequence[Tensor], is_joint: bool = True) -> None:
        self._parameters, self._wrappers = parameters, set[DistributedDataParallel]()
        self._is_joint = is_joint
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
        except _OtherRankError:
            raise
        except Exception:
            self.group = self.group or self._group_not_yet_seen()
            self.totals(1)
            raise
        self._call_roll()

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
        if self._is_ours(module):
            self.group = module.process_group
        self._call_roll()  # before that broadcast, which a rank that has failed would never join

    def _call_roll(self) -> None:
        if any(self.totals(0)):
            raise _OtherRankError("the step has failed on another rank, which tells why")

    def _is_ours(self, wrapper: torch.nn.Module) -> bool:
        return not set(self._parameters).isdisjoint(wrapper.parameters())

    def _group_not_yet_seen(self) -> Any:
        """Nothing leads from a parameter to its wrapper, so that is sought among all objects."""
        objects = gc.get_objects() if self.may_be_several and self._is_joint else []
        wrappers = (x for x in objects if issubclass(type(x), DistributedDataParallel))
        return next((x.process_group for x in wrappers if self._is_ours(x)), None)
