"""Adam, Muon and SOAP in PyTorch, at their fastest: on tensor cores, and replayed as a graph."""

import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from profiling.optimizers.matrix_rules import Muon, Soap

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_MATRIX_RULES = {"Muon": Muon, "SOAP": Soap}
_IDLE_STEPS = 5  # at a rate of 0, before the clock starts
_EARLY_REFRESHES = 10, 30  # SOAP's bases change fastest at the start
_WARM_SHARE = 1 / 30
_STEPS_PER_LOOK = 20


class Setting(NamedTuple):
    """One point of a grid to tune over."""

    method: str
    batch: int
    rate: float
    bf16: bool = False

    def __str__(self) -> str:
        return f"batch {self.batch}, rate {self.rate}, {'BF16' if self.bf16 else 'TF32'}"


class Trainer:
    """Minimises ``loss(batch)``, which draws its own rows, over `parameters`.

    Muon and SOAP move the matrices, and leave the rest to Adam. `weight_decay` is a penalty in the
    loss, unless it is `decoupled` as in AdamW. SOAP renews its bases every `refresh_period` steps.

    Attributes
    ----------
    warm_up : float
        The seconds that capture took. They are not on the clock of `train`.
    steps : int
        How many `train` has made.
    """

    def __init__(
        self,
        parameters: list[torch.Tensor],
        loss: Callable[[int], torch.Tensor],
        setting: Setting,
        weight_decay: float = 0,
        clip: float | None = None,
        *,
        decoupled: bool = False,
        epsilon: float = 1e-8,
        refresh_period: int = 80,
    ) -> None:
        started = time.perf_counter()
        self._parameters, self._loss, self._setting = parameters, loss, setting
        self._weight_decay, self._decoupled, self._clip = weight_decay, decoupled, clip
        self._refresh_period = refresh_period
        self._rate = torch.zeros((), device=DEVICE)  # so warming up moves nothing
        rule = _MATRIX_RULES.get(setting.method)
        self._rules = {
            p: rule(p.detach().flatten(1))
            for p in parameters
            if rule and p.dim() > 1 and min(len(p), p[0].numel()) >= rule.least_side
        }
        self._adam = (torch.optim.AdamW if decoupled else torch.optim.Adam)(
            [p for p in parameters if p not in self._rules],
            lr=self._rate,
            betas=(0.9, 0.99),
            eps=epsilon,
            weight_decay=weight_decay,
            fused=True,
            capturable=DEVICE == "cuda",
        )
        torch.backends.cuda.matmul.allow_tf32 = True
        self._replay = self._captured()
        self.steps = 0
        self.warm_up = time.perf_counter() - started

    def train(
        self,
        seconds: float,
        looks: int,
        at_once: int = _STEPS_PER_LOOK,
        clock: Callable[[], float] = time.perf_counter,
    ) -> Iterator[float]:
        """Follow a cosine over `seconds`. Yields the time so far `looks` times, off the clock."""
        spent = 0.0
        for look in range(1, looks + 1):
            while spent < seconds * look / looks:
                started, share = clock(), spent / seconds
                envelope = min(1, 0.05 + share / _WARM_SHARE) * math.cos(math.pi * share / 2) ** 2
                self._rate.fill_(self._setting.rate * envelope)
                for _ in range(at_once):
                    self._replay()
                    self.steps += 1
                    if self.steps in _EARLY_REFRESHES or self.steps % self._refresh_period == 0:
                        self._refresh()
                self._rate.item()  # waits for the device
                spent += clock() - started
            yield spent

    def _captured(self) -> Callable[[], None]:
        if DEVICE != "cuda":
            self._idle()
            self._refresh()
            return self._step
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            self._idle()
        torch.cuda.synchronize()
        self._refresh()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            self._step()
        return graph.replay

    def _idle(self) -> None:
        for _ in range(_IDLE_STEPS):
            self._step()

    def _refresh(self) -> None:
        for rule in self._rules.values():
            rule.refresh()

    def _step(self) -> None:
        with torch.autocast(DEVICE, torch.bfloat16, self._setting.bf16, cache_enabled=False):
            loss = self._loss(self._setting.batch)
        gradients = torch.autograd.grad(loss, self._parameters)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        if self._clip:
            torch.nn.utils.clip_grad_norm_(self._parameters, self._clip)
        self._adam.step()
        with torch.no_grad():
            for weights, rule in self._rules.items():
                gradient = weights.grad
                if not self._decoupled:
                    gradient = torch.add(gradient, weights, alpha=self._weight_decay)
                elif self._weight_decay:
                    weights.mul_(1 - self._weight_decay * self._rate)
                direction = rule.direction(gradient.flatten(1)).reshape(weights.shape)
                weights.addcmul_(direction, self._rate, value=-rule.gain)
