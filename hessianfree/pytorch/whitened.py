"""Whitened steps on a PyTorch model, for many small batches. Each takes one gradient."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hessianfree.backend import Precision
from hessianfree.curvature.whitening import Whitening
from hessianfree.optimizers.strategies import UpdateReport
from hessianfree.optimizers.strategies.noisy_steps import StepSize
from hessianfree.pytorch import tuning
from hessianfree.pytorch.backend import QueuedMatrices, TorchMatrices
from hessianfree.pytorch.batches import Batch
from hessianfree.pytorch.bounds import Box
from hessianfree.pytorch.flat import joined, parted
from hessianfree.pytorch.gradients import loss_and_gradients
from hessianfree.pytorch.iterates import Iterates
from hessianfree.pytorch.layout import Layout, real
from hessianfree.pytorch.problem import Callables
from hessianfree.pytorch.ranks import Ranks
from hessianfree.pytorch.statistics import RunningStatistics


class WhitenedSteps:
    """Those of a fixed list of parameters. Any that a step does not use stay as they are.

    `curvature` is the trace of G, or 0 if that is not known.

    Attributes
    ----------
    rows : int
    fingerprint : Tensor, float or None
        Those of the last `Batch`.
    report : UpdateReport or None
        That of the last step whose loss the host has read.
    """

    def __init__(self, parameters: Sequence[Tensor], curvature: float) -> None:
        self.parameters, self.rows = parameters, 0
        self.fingerprint: Tensor | float | None = None
        self.report: UpdateReport | None = None
        widest = max((real(p.data) for p in parameters), key=Tensor.element_size)
        kind = TorchMatrices if widest.device.type == "cpu" else QueuedMatrices
        self.backend, layout = kind(widest.dtype, widest.device), Layout(parameters)
        blocks = [layer.block for layer in layout.layers]
        self._whitening = Whitening(self.backend, layout.size, blocks, tuning.WHITENED.whitening)
        self._parts = layout.views(self._whitening.vector)
        self._iterates, self._statistics = Iterates(parameters), RunningStatistics()
        self._size = StepSize(tuning.WHITENED.size, ceiling=0.0 if curvature else 1.0)
        # A trained net has a lower loss than this, and so gets steps that do not ruin it.
        self._usual_loss = curvature / 2 * tuning.WHITENED.tolerated_noise**2

    def step(
        self,
        parts: Sequence[Callables],
        groups: Sequence[dict[str, Any]],
        earlier: Tensor | float | None,
    ) -> Tensor | None:
        """Return the loss; or None, with no step, if the batch has the `earlier` fingerprint."""
        updates, size = self._whitening.updates, self._size
        is_check = updates % size.tuned.check_period == 0
        may_wait = not self.backend.runs_ahead
        box = self._box(groups)
        with self._iterates.probed(updates, may_wait), self._statistics.guarded():
            with Batch() as batch, Ranks(self.parameters) as ranks:
                loss, moved = self._take_gradient(parts, ranks)
            batch.extend(len(parts), ranks)
            if is_check or may_wait:
                if batch.repeats(earlier):
                    self._statistics.restore()
                    return None
                self._require_finite(value := loss.item())
            if is_check:
                size.observe(value, self._usual_loss, updates + 1)
            self._whitening.apply(Precision.FULL)
            length = self._length(updates + 1, batch.rows)
            latest = [self._iterates.latest[i] for i in moved]
            torch._foreach_add_(latest, [self._parts[i] for i in moved], alpha=-length)
            self._iterates.follow(moved, updates + 1, box)
        self.rows, self.fingerprint = batch.rows or 0, batch.fingerprint
        if is_check or may_wait:
            self.report = UpdateReport(value, length, 0, 0, Precision.FULL)
        return loss

    def suits_types(self) -> bool:
        """Whether the parameters still have the type and the device that it was built for."""
        now, then = real(self.parameters[0].data), self._iterates.latest[0]
        return (now.dtype, now.device) == (then.dtype, then.device)

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that it carries from one step to the next."""
        whitening = self._whitening.state_dict()
        # PyTorch would round a tensor of scalars to the parameters' type when it is loaded.
        arrays = [
            torch.from_numpy(array) if array.dtype == self.backend.dtype else array.tolist()
            for array in whitening["arrays"]
        ]
        return self._iterates.state_dict() | {
            "whitening": whitening | {"arrays": arrays},
            "ceiling": self._size.ceiling,
            "usual_loss": self._usual_loss,
            "fingerprint": None if self.fingerprint is None else float(self.fingerprint),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` returned, on any device."""
        self._iterates.load_state_dict(state)
        arrays = state["whitening"]["arrays"]
        arrays = [x.cpu().numpy() if isinstance(x, Tensor) else np.array(x) for x in arrays]
        self._whitening.load_state_dict(state["whitening"] | {"arrays": arrays})
        self._size.ceiling, self._usual_loss = state["ceiling"], state["usual_loss"]
        self.fingerprint = state["fingerprint"]

    def _length(self, updates: int, rows: int | None) -> float:
        """A small batch's noise matters only later, so its steps start as long, but age sooner."""
        enough = self._size.tuned.enough_rows
        return self._size.at(updates * enough // min(rows or enough, enough), enough)

    def _take_gradient(self, parts: Sequence[Callables], ranks: Ranks) -> tuple[Tensor, list[int]]:
        """Write it to the whitening's vector. Return the loss, and which parameters it has used."""
        free = [i for i, parameter in enumerate(self.parameters) if parameter.requires_grad]
        vector, losses, used = self._whitening.vector.zero_(), [], set[int]()
        with ranks.together():
            for callables in parts:
                loss, gradients = loss_and_gradients(*callables, [self.parameters[i] for i in free])
                pairs = zip(free, gradients, strict=True)
                found = {i: real(x.detach().to_dense()) for i, x in pairs if x is not None}
                torch._foreach_add_([self._parts[i] for i in found], list(found.values()))
                losses.append(loss)
                used.update(found)
        if not ranks.group:
            return sum(losses[1:], losses[0]), sorted(used)
        ranks.sum(vector)
        return ranks.sum(torch.stack(losses).sum().to(vector)), free

    def _require_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise ValueError(f"the loss is not finite at the current parameters: it is {loss}")
        if not math.isfinite(self.backend.inner(self._whitening.vector, self._whitening.vector)):
            raise ValueError("the gradient is not finite, although the loss is")

    def _box(self, groups: Sequence[dict[str, Any]]) -> list[Box] | None:
        """Each parameter's bounds, if any has some."""
        if all(group.get("bounds") is None for group in groups):
            return None
        values = [real(parameter.data) for parameter in self.parameters]
        box = Box.of(groups, self.parameters, joined(values, self._whitening.vector))
        assert box is not None
        return list(map(Box, *(parted(side, values) for side in box)))
