"""The problems of the race on ordinary models: data, a model as a user would write it, a loss."""

from collections.abc import Callable
from itertools import pairwise
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from profiling.optimizers.generalization import data

#: The training inputs and targets, and then those of the test.
Data = tuple[Tensor, Tensor, Tensor, Tensor]
_CONTEXT, _LETTERS = 48, 128


class Problem(NamedTuple):
    """One race. ``load(most)`` gives at most so many rows."""

    load: Callable[[int], Data]
    model: Callable[[], nn.Module]
    loss: Callable[[Tensor, Tensor], Tensor]
    error: Callable[[Tensor, Tensor], Tensor]
    unit: str
    batch: int
    seconds: float
    #: The peers', as in AdamW.
    weight_decay: float = 0.0
    #: Those of the same net as an `FFNet`, if it can be one.
    widths: tuple[int, ...] = ()


class Transformer(nn.Module):
    """It predicts each next letter."""

    def __init__(self, width: int = 64, depth: int = 2) -> None:
        super().__init__()
        self.letters, self.places = nn.Embedding(_LETTERS, width), nn.Embedding(_CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, _LETTERS))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(_CONTEXT))

    def forward(self, letters: Tensor) -> Tensor:
        x = self.letters(letters) + self.places.weight
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)
        return self.head(x)


def convolutional(channels: tuple[int, ...] = (1, 16, 32, 32)) -> nn.Module:
    """Strided convolutions with batch norm, which take 28 pixels down to 4."""
    blocks = (
        (nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU())
        for before, after in pairwise(channels)
    )
    layers = [layer for block in blocks for layer in block]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * channels[-1], 10))


def windows(text: str, most: int) -> Data:
    """Overlapping pieces of a text. The test's are of its last tenth, and do not overlap."""
    letters = torch.tensor(list(text.encode("ascii", "replace")))
    train, test = letters.tensor_split([len(letters) * 9 // 10])
    train, test = train.unfold(0, _CONTEXT + 1, 1), test.unfold(0, _CONTEXT + 1, _CONTEXT)
    return train[:most, :-1], train[:most, 1:], test[:most, :-1], test[:most, 1:]


def letter_loss(logits: Tensor, letters: Tensor) -> Tensor:
    """The mean cross-entropy over all places."""
    return F.cross_entropy(logits.flatten(0, 1), letters.flatten())


def _dense(widths: tuple[int, ...], activation: type[nn.Module]) -> nn.Module:
    pairs = ((nn.Linear(*sides), activation()) for sides in pairwise(widths))
    return nn.Sequential(*[layer for pair in pairs for layer in pair][:-1])


def _smooth(most: int) -> Data:
    x = torch.rand(2, min(most, 20_000), 8, generator=torch.Generator().manual_seed(0)) * 2 - 1
    a, b, c, d, e, f, g, h = x.unbind(-1)
    y = (2 * a + b * c).sin() * (-d * d).exp() + (3 * e * f).cos() / 2 + g / (3 + h + a)
    return x[0], y[0, :, None], x[1], y[1, :, None]


def _forces(most: int) -> Data:
    (x, y), (test_x, test_y) = (map(torch.tensor, part) for part in data.forces(min(most, 50_000)))
    return x, y, test_x, test_y


def _digits(most: int) -> Data:
    (x, y), (test_x, test_y) = (map(torch.tensor, part) for part in data.digits(most))
    return x.view(-1, 1, 28, 28), y.argmax(1), test_x.view(-1, 1, 28, 28), test_y.argmax(1)


def _manual(most: int) -> Data:
    """Python's reference manual, which comes with it. Some topics repeat others' paragraphs."""
    paragraphs = (part for _, text in sorted(topics.items()) for part in text.split("\n\n"))
    return windows("\n\n".join(dict.fromkeys(paragraphs)), most)


def _rmse(outputs: Tensor, targets: Tensor) -> Tensor:
    return F.mse_loss(outputs, targets).sqrt()


def _wrong(logits: Tensor, labels: Tensor) -> Tensor:
    return 100 * (logits.argmax(1) != labels).double().mean()


_WIDTHS = 8, 224, 224, 224, 1
PROBLEMS = {
    "regression": Problem(
        _smooth, lambda: _dense(_WIDTHS, nn.Tanh), F.mse_loss, _rmse, "RMSE", 256, 30, 0, _WIDTHS
    ),
    "convolutions": Problem(
        _digits, convolutional, F.cross_entropy, _wrong, "% wrong", 64, 10, 0.05
    ),
    "transformer": Problem(_manual, Transformer, letter_loss, letter_loss, "nats", 16, 10, 0.05),
    "forces": Problem(
        _forces, lambda: _dense((12, 128, 128, 128, 3), nn.GELU), F.mse_loss, _rmse, "RMSE", 128, 10
    ),
}
