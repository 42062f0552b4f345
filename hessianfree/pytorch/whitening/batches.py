"""Telling one batch from the next, by what the first module that is called is given."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from hessianfree.pytorch.ranks import Ranks

# So many entries, from all over an input, go into its fingerprint.
_SAMPLED = 2**14


class Batch:
    """Watches the code inside for as long as it takes to see a batch.

    It watches all modules, which makes compiled code compile anew, unless it is given some.

    Attributes
    ----------
    modules : list of Module
        Afterwards, those to watch from then on: the one that got the batch, if any did.
    rows : int or None
        The length of the first input. It is None, like the next, if no module was given data.
    fingerprint : Tensor or None
        A number that other inputs all but surely change. It is on their device, and is found
        only if the batch `is_compared` with another.
    """

    def __init__(
        self, modules: Sequence[torch.nn.Module] | None = None, is_compared: bool = True
    ) -> None:
        self._is_compared = is_compared
        self.rows: int | None = None
        self.fingerprint: Tensor | None = None
        self.modules, self._hooks = modules, list[RemovableHandle]()

    def __enter__(self) -> Self:
        if self.modules is None or any(isinstance(x, torch.jit.ScriptModule) for x in self.modules):
            self.modules, self._hooks = [], [register_module_forward_pre_hook(self._see)]
        else:
            self._hooks = [module.register_forward_pre_hook(self._see) for module in self.modules]
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def extend(self, parts: int, ranks: Ranks) -> None:
        """Stand for a whole batch, of which it has seen this rank's first part."""
        self.rows = self.rows and parts * self.rows
        if ranks.group:
            own = 0.0 if self.fingerprint is None else self.fingerprint.item()
            rows, fingerprint = ranks.totals(self.rows or 0, own)
            self.rows = int(rows) or None
            self.fingerprint = torch.tensor(fingerprint, dtype=torch.float64) if rows else None

    def repeats(self, earlier: Tensor | float | None) -> bool:
        """Whether it is known to be the batch that had this fingerprint."""
        return not (self.fingerprint is None or earlier is None or self.fingerprint != earlier)

    def _see(self, module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            return
        with torch._C.DisableTorchFunction():  # it is no part of the user's computation
            inputs = [x for x in tree_leaves(arguments) if _is_data(x)]
            if inputs:
                self.__exit__()
                self.modules, self.rows = [module], len(inputs[0])
            if inputs and self._is_compared:
                self.fingerprint = sum(_mixed(x).to(inputs[0].device) for x in inputs)  # type: ignore[assignment]


def _is_data(x: Any) -> bool:
    """Whether it is a plain tensor with entries, which does not follow the parameters."""
    is_plain = type(x) is Tensor and x.layout == torch.strided and not x.is_nested
    is_own = is_plain and not torch._C._functorch.is_functorch_wrapped_tensor(x)
    return is_own and x.ndim > 0 and x.numel() > 0 and x.grad_fn is None


def _mixed(x: Tensor) -> Tensor:
    # An odd stride does not stay in one column of an image.
    entries = x.detach().flatten()[:: x.numel() // _SAMPLED | 1].real.double()
    return torch.dot(entries.nan_to_num(0, 0, 0), _factors(len(entries), x.device))


@lru_cache(8)
def _factors(count: int, device: torch.device) -> Tensor:
    return torch.arange(1, count + 1, dtype=torch.float64, device=device).square().sin()
