"""The modules without a loop that ``torch.nn`` lacks."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from hessianfree.backend.images import Response
from hessianfree.pytorch.export.activations import WithConstants


class Graph(torch.nn.Module):
    """Layers with skip connections. One without a source gets the first one's output."""

    def __init__(self, layers: Iterable[torch.nn.Module], sources: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(layers)
        self.sources = sources

    def forward(self, x: Tensor) -> Tensor:
        outputs = [self.layers[0](x)]
        for layer, sources in zip(list(self.layers)[1:], self.sources[1:], strict=True):
            given = [outputs[source] for source in sources or [0]]
            outputs.append(layer(given if len(given) > 1 else given[0]))
        return outputs[-1]


class Sum(torch.nn.ModuleList):
    """Gives each of several sources to its own module, and adds up the results."""

    def forward(self, sources: list[Tensor]) -> Tensor:
        first, *others = (module(x) for module, x in zip(self, sources, strict=True))
        return sum(others, first)


class SideBySide(torch.nn.Module):
    """Joins the features of several sources."""

    def forward(self, sources: list[Tensor]) -> Tensor:
        return torch.cat(sources, -1)


class Zeros(torch.nn.Module):
    """The drive of a layer that has no source, for as many examples and steps as it is given."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x[..., :1]) + x.new_zeros(self.size)


class SkipInput(torch.nn.Module):
    """The drive for ``skip_input``: the sum of the sources, given to every gate."""

    def __init__(self, bias: torch.nn.Parameter, size: int) -> None:
        super().__init__()
        self.bias, self.size, self.gates = bias, size, len(bias) // size

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x.unflatten(-1, (-1, self.size)).sum(-2)] * self.gates, -1) + self.bias


class MixedScaleDense(torch.nn.ModuleList):
    """`nn.MixedScaleDense`, with a convolution for each new channel."""

    def forward(self, x: Tensor) -> Tensor:
        for convolution in self:
            x = torch.cat([x, convolution(x).relu()], 1)
        return x


class LRN(torch.nn.Module):
    """`nn.LRN`. PyTorch's own leans the other way for an even `n`, and takes only images."""

    def __init__(self, response: Response, channels: int, axis: int) -> None:
        super().__init__()
        self.channels, self.axis = channels, axis
        n, alpha, self.beta, self.k = response
        self.factor = alpha / n
        self.reach = min((n - 1) // 2, channels - 1), min(n // 2, channels - 1)

    def forward(self, x: Tensor) -> Tensor:
        squares = torch.nn.functional.pad((x * x).movedim(self.axis, -1), self.reach)
        total = sum(squares[..., i : i + self.channels] for i in range(sum(self.reach) + 1))
        return x * ((self.k + self.factor * total) ** -self.beta).movedim(-1, self.axis)


class SoftAbs(WithConstants):
    """The hidden activation "abs" of `nn.StateSpace`."""

    roundness: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return (x * x + self.roundness).sqrt()


class Standardise(WithConstants):
    """From the user's units to the net's."""

    mean: Tensor
    scale: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.scale


class Restore(WithConstants):
    """From the net's units to the user's."""

    mean: Tensor
    scale: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.mean


class TwoClasses(torch.nn.Module):
    """The probabilities of both classes, from that of the second."""

    def forward(self, p: Tensor) -> Tensor:
        return torch.cat([1 - p, p], -1)
