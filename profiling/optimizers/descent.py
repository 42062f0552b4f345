"""Adam and Muon in PyTorch, at their fastest: fused, on tensor cores, and replayed as a graph."""

import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The quintic of Jordan et al. (2024), which pushes singular values toward 1.
_QUINTIC, _QUINTIC_STEPS = (3.4445, -4.775, 2.0315), 5
_MOMENTUM = 0.95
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

    Attributes
    ----------
    warm_up : float
        The seconds that capture took. They are not on the clock of `train`.
    """

    def __init__(
        self,
        parameters: list[torch.Tensor],
        loss: Callable[[int], torch.Tensor],
        setting: Setting,
        weight_decay: float = 0,
        clip: float | None = None,
    ) -> None:
        started = time.perf_counter()
        self._parameters, self._loss, self._setting = parameters, loss, setting
        self._weight_decay, self._clip = weight_decay, clip
        self._rate = torch.zeros((), device=DEVICE)  # so warming up moves nothing
        self._momenta = {
            p: torch.zeros_like(p)
            for p in parameters
            if setting.method == "Muon" and p.dim() == 2 and min(p.shape) > 2
        }
        self._adam = torch.optim.Adam(
            [p for p in parameters if p not in self._momenta],
            lr=self._rate,
            betas=(0.9, 0.99),
            weight_decay=weight_decay,
            fused=True,
            capturable=DEVICE == "cuda",
        )
        torch.backends.cuda.matmul.allow_tf32 = True
        self._replay = self._captured() if DEVICE == "cuda" else self._step
        self.warm_up = time.perf_counter() - started

    def train(self, seconds: float, looks: int, at_once: int = _STEPS_PER_LOOK) -> Iterator[float]:
        """Follow a cosine over `seconds`. Yields the time so far `looks` times, off the clock."""
        spent = 0.0
        for look in range(1, looks + 1):
            while spent < seconds * look / looks:
                started, share = time.perf_counter(), spent / seconds
                envelope = min(1, 0.05 + share / _WARM_SHARE) * math.cos(math.pi * share / 2) ** 2
                self._rate.fill_(self._setting.rate * envelope)
                for _ in range(at_once):
                    self._replay()
                self._rate.item()  # waits for the device
                spent += time.perf_counter() - started
            yield spent

    def _captured(self) -> Callable[[], None]:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            self._step()
            self._step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            self._step()
        return graph.replay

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
            for matrix, momentum in self._momenta.items():
                gradient = torch.add(matrix.grad, matrix, alpha=self._weight_decay)
                momentum.lerp_(gradient, 1 - _MOMENTUM)
                direction = _orthogonalised(gradient.lerp_(momentum, _MOMENTUM))
                # This size of step matches Adam's (Liu et al. 2025), so one rate serves both.
                matrix.addcmul_(direction, self._rate, value=-0.2 * math.sqrt(max(matrix.shape)))


def _orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    linear, cubic, quintic = _QUINTIC
    x = matrix.bfloat16()
    x = x / x.norm().clamp_min(1e-7)
    for _ in range(_QUINTIC_STEPS):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
