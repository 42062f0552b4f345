"""Whitened steps on a PyTorch model, for many small batches. Each takes one gradient."""

import math
from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hessianfree.backend import Precision
from hessianfree.curvature.whitening import Whitening
from hessianfree.optimizers.strategies import UpdateReport
from hessianfree.pytorch import tuning
from hessianfree.pytorch.backend import QueuedMatrices, RecordedMatrices, TorchMatrices
from hessianfree.pytorch.bounds import Box
from hessianfree.pytorch.calls.problem import Callables
from hessianfree.pytorch.decay import Decay
from hessianfree.pytorch.flat import Packed, joined, real, widest
from hessianfree.pytorch.layout import Layout
from hessianfree.pytorch.ranks import Ranks
from hessianfree.pytorch.whitening.batches import Batch
from hessianfree.pytorch.whitening.gradients import Gradients
from hessianfree.pytorch.whitening.iterates import Iterates
from hessianfree.pytorch.whitening.statistics import RunningStatistics
from hessianfree.pytorch.whitening.step_sizes import StepSizes


class WhitenedSteps:
    """Those of a fixed list of parameters. Any that a step does not use stay as they are.

    Attributes
    ----------
    rows : int
    fingerprint : Tensor, float or None
        Those of the last `Batch`.
    report : UpdateReport or None
        That of the last step whose loss the host has read.
    """

    # Those since the last check, which stay on the device until the next.
    _losses: list[Tensor | float]
    _own_gains: list[Tensor | float]

    def __init__(self, parameters: Sequence[Tensor], sizes: StepSizes, has_labels: bool) -> None:
        self.parameters, self.rows = parameters, 0
        self.fingerprint: Tensor | float | None = None
        self.report: UpdateReport | None = None
        like, self._built_for = widest(parameters), (parameters[0].dtype, parameters[0].device)
        kinds = {"cpu": TorchMatrices, "cuda": RecordedMatrices}
        kind = kinds.get(like.device.type, QueuedMatrices)
        self.backend, layout = kind(like.dtype.to_real(), like.device), Layout(parameters)
        self._layout, self._sizes = layout, sizes
        # A gradient, and then its step; and the ways from there to the layout and back.
        self._packed, order = Packed(parameters), layout.order(like.device)
        index_type = torch.int32 if layout.size < 2**31 else torch.int64
        self._to_layout, self._from_layout = order.to(index_type), order.argsort().to(index_type)
        self._has_labels = has_labels
        self._pace = tuning.WHITENED.labels_pace if has_labels else tuning.WHITENED.pace
        self._iterates, self._statistics = Iterates(parameters, self._pace), RunningStatistics()
        self._gradients = Gradients()
        self._watched: Sequence[torch.nn.Module] | None = None
        self._bounds: list[Any] = []
        self._box: Box | None = None
        self._start_whitening()

    def step(
        self,
        parts: Sequence[Callables],
        groups: Sequence[dict[str, Any]],
        decay: Decay,
        earlier: Tensor | float | None,
    ) -> Tensor | None:
        """Return the loss; or None, with no step, if the batch has the `earlier` fingerprint."""
        updates = self._whitening.updates
        is_check = _is_check(updates)
        may_wait = is_check or not self.backend.runs_ahead
        free = {i: each for i, each in enumerate(self.parameters) if each.requires_grad}
        self._read_bounds(groups, may_wait)
        with self._iterates.probed(free, updates, may_wait), self._statistics.guarded():
            batch = Batch(self._watched, is_compared=may_wait or _is_check(updates + 1))
            with batch, Ranks(self.parameters) as ranks:
                loss, users = self._take_gradient(parts, free, ranks)
            batch.extend(len(parts), ranks)
            self._watched = batch.modules
            if may_wait and batch.repeats(earlier):
                self._statistics.restore()
                return None
            if may_wait:
                self._require_finite(loss)
            else:
                self._statistics.restore_unless_finite(loss)
            self.rows, self.fingerprint = batch.rows or 0, batch.fingerprint
            self._losses.append(loss)
            if is_check and not self._passes_check(decay, free):
                return loss
            size = self._sizes.at(updates + 1, batch.rows)
            self._move(users, size, decay, ranks.size)
            self._iterates.follow(users, updates + 1, self._box)
        if may_wait:
            self.report = UpdateReport(loss.item(), size, 0, 0, Precision.FULL)
        return loss

    def suits_types(self) -> bool:
        """Whether the parameters still have the type and the device that it was built for."""
        return (self.parameters[0].dtype, self.parameters[0].device) == self._built_for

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
            "must_watch": self._gradients.must_watch,
            "has_labels": self._has_labels,
            "sizes": asdict(self._sizes),
            "losses": list(map(float, self._losses)),
            "own_gains": list(map(float, self._own_gains)),
            "fingerprint": None if self.fingerprint is None else float(self.fingerprint),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` returned, on any device."""
        self._iterates.load_state_dict(state)
        arrays = state["whitening"]["arrays"]
        arrays = [x.cpu().numpy() if isinstance(x, Tensor) else np.array(x) for x in arrays]
        self._whitening.load_state_dict(state["whitening"] | {"arrays": arrays})
        self._sizes, self.fingerprint = StepSizes(**state["sizes"]), state["fingerprint"]
        self._losses, self._own_gains = list(state["losses"]), list(state["own_gains"])
        self._gradients.must_watch = state["must_watch"]

    def _start_whitening(self) -> None:
        layout, pace = self._layout, self._pace
        settings = tuning.WHITENED.whitening._replace(
            ramp=pace.ramp, period=pace.period, halvings=pace.halvings
        )
        blocks = [layer.block for layer in layout.layers]
        self._whitening = Whitening(self.backend, layout.size, blocks, settings)
        self._losses, self._own_gains = [], []

    def _take_gradient(
        self, parts: Sequence[Callables], free: dict[int, Tensor], ranks: Ranks
    ) -> tuple[Tensor, dict[int, float]]:
        """Write it to the packed vector. Return the loss, and how many ranks use what."""
        vector, losses, used = self._packed.vector.zero_(), [], set[int]()
        is_early = self._whitening.updates < 2
        with ranks.together():
            for number, part in enumerate(parts):
                loss, gradients = self._gradients.of(number, part, list(free.values()), is_early)
                pairs = zip(free, gradients, strict=True)
                found = {i: _plain(x) for i, x in pairs if x is not None}
                torch._foreach_add_([self._packed.parts[i] for i in found], list(found.values()))
                losses.append(loss)
                used.update(found)
        loss = sum(losses[1:], losses[0])
        if ranks.group:
            ranks.sum(vector)
            loss = ranks.sum(loss.to(vector, copy=True))
        counts = ranks.totals(*(index in used for index in free))
        return loss, {index: count for index, count in zip(free, counts, strict=True) if count}

    def _move(self, users: dict[int, float], size: float, decay: Decay, ranks: int) -> None:
        """Turn the gradient into a step of the latest weights."""
        packed, latest, whitening = self._packed, self._iterates.latest, self._whitening
        gradient = packed.vector.clone() if decay.automatic else None
        strengths, shrunk = decay.strengths(ranks), set(decay.automatic)
        for index in users if strengths else ():
            if strength := strengths.get(parameter := self.parameters[index]):
                packed.parts[index].add_(real(parameter.data), alpha=users[index] * strength)
            if decay.state.shrinkage and parameter in shrunk:
                latest.parts[index].mul_(1 - size * decay.state.shrinkage)
        torch.index_select(packed.vector, 0, self._to_layout, out=whitening.vector)
        whitening.apply(Precision.FULL)
        torch.index_select(whitening.vector, 0, self._from_layout, out=packed.vector)
        if gradient is not None:
            self._own_gains.append(size * gradient.dot(packed.vector).nan_to_num(0, 0, 0))
        torch._foreach_add_(latest.covering(users), packed.covering(users), alpha=-size)

    def _passes_check(self, decay: Decay, free: Collection[int]) -> bool:
        """Take in the recent losses. If the first steps have done harm, start again instead."""
        updates, loss, gains = self._whitening.updates, _mean(self._losses), self._own_gains
        self._losses, self._own_gains = [], []
        if not math.isfinite(loss):
            raise ValueError("the loss of a recent batch was not finite, so that has been left out")
        if updates == tuning.WHITENED.size.check_period:
            if self._sizes.demands_restart(loss):
                self._iterates.restart(free)
                self._start_whitening()
                return False
            self._iterates.start = None
        self._sizes.observe(loss, updates)
        if gains and updates > tuning.WHITENED.decay_delay:
            rows = self.rows or tuning.WHITENED.size.enough_rows
            decay.follow_steps(loss, _mean(gains), updates * rows)
        return True

    def _require_finite(self, loss: Tensor) -> None:
        if not math.isfinite(value := loss.item()):
            raise ValueError(f"the loss is not finite at the current parameters: it is {value}")
        if not math.isfinite(self.backend.inner(self._packed.vector, self._packed.vector)):
            raise ValueError("the gradient is not finite, although the loss is")

    def _read_bounds(self, groups: Sequence[dict[str, Any]], may_wait: bool) -> None:
        """Find the parameters' box. That waits for the device, so the last one may have to do."""
        bounds = [group.get("bounds") for group in groups]
        if all(each is None for each in bounds):
            self._box = None
        elif may_wait or list(map(id, bounds)) != list(map(id, self._bounds)):
            values = [real(parameter.data) for parameter in self.parameters]
            self._box = Box.of(groups, self.parameters, joined(values, self._packed.vector))
        self._bounds = bounds


def _is_check(updates: int) -> bool:
    """Whether the step after so many reads the losses, and so waits for the device."""
    return updates < 2 or updates % tuning.WHITENED.size.check_period == 0


def _plain(gradient: Tensor) -> Tensor:
    if gradient.requires_grad or gradient.layout != torch.strided:
        gradient = gradient.detach().to_dense()
    return real(gradient)


def _mean(numbers: Sequence[Tensor | float]) -> float:
    return sum(map(float, numbers)) / len(numbers)
