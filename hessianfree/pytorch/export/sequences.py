"""Modules that loop over the steps of sequences of shape (batch, steps, features)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

State = tuple[Tensor, ...]


def scan(step: Callable[[State, Tensor], tuple[State, Tensor]], state: State, x: Tensor) -> Tensor:
    """The outputs of ``state, output = step(state, input)`` at all the steps."""
    if torch.compiler.is_exporting():  # which would unroll a loop, and so fix the number of steps
        from torch._higher_order_ops.scan import scan as traced_scan

        def without_aliases(state: State, now: Tensor) -> tuple[State, Tensor]:
            state, output = step(state, now)
            return tuple(map(_fresh, state)), _fresh(output)

        first = tuple(map(_fresh, state))
        return traced_scan(without_aliases, first, x.transpose(0, 1))[1].transpose(0, 1)
    outputs = []
    for now in x.unbind(1):
        state, output = step(state, now)
        outputs.append(output)
    return torch.stack(outputs, 1)


def _fresh(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


class Looping(torch.nn.Module):
    """A module with a loop over the steps."""


class Recurrence(Looping):
    """Adds a layer's last output times a matrix to its drive, then integrates and activates that.

    Parameters
    ----------
    activation : torch.nn.Module
    matrix, start : Tensor or None
        The second stands in for the product at step 0.
    rate : Tensor or None
        Of `nl.Continuous`.
    """

    rate: Tensor | None

    def __init__(
        self,
        activation: torch.nn.Module,
        matrix: torch.nn.Parameter | None,
        start: torch.nn.Parameter | None,
        rate: Tensor | None,
    ) -> None:
        super().__init__()
        self.activation, self.matrix, self.start = activation, matrix, start
        self.register_buffer("rate", rate)

    def forward(self, drive: Tensor) -> Tensor:
        zeros = torch.zeros_like(drive[:, 0])
        return scan(self._step, (zeros if self.start is None else zeros + self.start, zeros), drive)

    def _step(self, state: State, drive: Tensor) -> tuple[State, Tensor]:
        fed_back, memory = state
        logits = drive + fed_back
        memory = logits if self.rate is None else self.rate * logits + (1 - self.rate) * memory
        output = self.activation(memory)
        return (fed_back if self.matrix is None else output @ self.matrix, memory), output


class StateSpace(Looping):
    """`nn.StateSpace`, from its drive."""

    def __init__(
        self,
        from_state: torch.nn.Linear,
        hidden: torch.nn.Module | None,
        start: torch.nn.Parameter,
        results: int,
    ) -> None:
        super().__init__()
        self.from_state, self.hidden, self.start = from_state, hidden, start
        self.order, self.results = len(start), results

    def forward(self, drive: Tensor) -> Tensor:
        return scan(self._step, (self.start.expand(drive.shape[0], -1),), drive)

    def _step(self, state: State, drive: Tensor) -> tuple[State, Tensor]:
        # No slices, whose backward pass the exporter cannot scan for a free batch size.
        row = drive + self.from_state(state[0])
        if self.hidden is not None:
            row, hidden = row.split([self.results, row.shape[1] - self.results], 1)
            row = row + self.hidden(hidden)
        next_state, output = row.split([self.order, self.results - self.order], 1)
        return (next_state,), output


class Gated(Looping):
    """One direction of a gated layer, from its drive. `start` has any cells, then the output."""

    def __init__(self, recurrent: torch.nn.Linear, start: torch.nn.Parameter | None) -> None:
        super().__init__()
        self.recurrent, self.start = recurrent, start

    def _first(self, drive: Tensor, parts: int) -> State:
        zeros = drive.new_zeros(drive.shape[0], self.recurrent.in_features)
        if self.start is None:
            return (zeros,) * parts
        return tuple(zeros + part for part in reversed(self.start.chunk(parts)))


class LSTM(Gated):
    """That of `nn.LSTM`."""

    def forward(self, drive: Tensor) -> Tensor:
        return scan(self._step, self._first(drive, 2), drive)

    def _step(self, state: State, drive: Tensor) -> tuple[State, Tensor]:
        i, f, g, o = (drive + self.recurrent(state[0])).chunk(4, 1)
        cells = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        output = o.sigmoid() * cells.tanh()
        return (output, cells), output


class GRU(Gated):
    """That of `nn.GRU`."""

    def forward(self, drive: Tensor) -> Tensor:
        return scan(self._step, self._first(drive, 1), drive)

    def _step(self, state: State, drive: Tensor) -> tuple[State, Tensor]:
        (r, z, n), own = drive.chunk(3, 1), self.recurrent(state[0]).chunk(3, 1)
        reset, keep = (r + own[0]).sigmoid(), (z + own[1]).sigmoid()
        output = (1 - keep) * (n + reset * own[2]).tanh() + keep * state[0]
        return (output,), output


class Bidirectional(torch.nn.Module):
    """Two layers side by side, of which the second runs from the end to the start."""

    def __init__(self, onward: torch.nn.Module, backward: torch.nn.Module) -> None:
        super().__init__()
        self.onward, self.backward = onward, backward

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.onward(x), self.backward(x.flip(1)).flip(1)], -1)


class Delay(torch.nn.Module):
    """Makes each feature late by its number of steps, and fills those with its first value."""

    def __init__(self, delays: Sequence[int]) -> None:
        super().__init__()
        self.delays = delays

    def forward(self, x: Tensor) -> Tensor:
        steps = torch.arange(x.shape[1], device=x.device)
        late = [x[:, (steps - delay).clamp(min=0), i] for i, delay in enumerate(self.delays)]
        return torch.stack(late, -1)
