"""The tasks of the race on test error: each is data, a net in both libraries, and a budget."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch.nn import functional

import hessianfree as hf
from hessianfree import nn
from profiling.optimizers.generalization import data

Measure = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
# Each nonlinearity in PyTorch, and the gain on starting weights that lets a deep net of it train.
_ACTIVATIONS = {
    "linear": (torch.nn.Identity, 1),
    "softmax": (torch.nn.Identity, 1),
    "tanh": (torch.nn.Tanh, 1),
    "relu": (torch.nn.ReLU, 2**0.5),
    "logistic": (torch.nn.Sigmoid, 3),
}


class Goal(NamedTuple):
    """A loss in both libraries, and the error that all are judged by."""

    our_loss: type[hf.loss_funcs.LossFunction]
    #: The peers' nets end in logits, which `link` turns into outputs.
    peer_loss: Measure
    link: Callable[[torch.Tensor], torch.Tensor]
    error: Measure
    unit: str


REGRESSION = Goal(
    hf.loss_funcs.SquaredError,
    functional.mse_loss,
    lambda logits: logits,
    lambda outputs, y: (outputs - y).square().mean().sqrt(),
    "RMSE",
)
RECONSTRUCTION = Goal(
    hf.loss_funcs.BinaryCrossEntropy,
    lambda z, y: functional.binary_cross_entropy_with_logits(z, y, reduction="sum") / len(y),
    torch.sigmoid,
    lambda outputs, y: (outputs - y).square().sum(1).mean(),
    "squared error",
)
CLASSIFICATION = Goal(
    hf.loss_funcs.CrossEntropy,
    functional.cross_entropy,
    lambda logits: logits.softmax(1),
    lambda outputs, y: 100 * (outputs.argmax(1) != y.argmax(1)).double().mean(),
    "% wrong",
)


class DenseNet(NamedTuple):
    """The widths from the input on, and the nonlinearity after each layer."""

    widths: list[int]
    activations: list[str]

    def ours(self) -> list[nn.Layer]:
        return [nn.Input(self.widths[0]), *map(nn.Dense, self.widths[1:], self.activations)]

    def peers(self) -> torch.nn.Module:
        modules = []
        for (fan_in, width), name in zip(pairwise(self.widths), self.activations, strict=True):
            activation, gain = _ACTIVATIONS[name]
            modules += [linear := torch.nn.Linear(fan_in, width), activation()]
            torch.nn.init.normal_(linear.weight, std=gain / fan_in**0.5)
        return torch.nn.Sequential(*modules[:-1])


class ConvolutionalNet:
    """Two blocks of two convolutions and a pooling, then dropout and two dense layers."""

    def ours(self) -> list[nn.Layer]:
        layers: list[nn.Layer] = [nn.Input(1, 28, 28)]
        for channels in (32, 64):
            layers += [nn.Conv(channels, 3, "relu", padding=1) for _ in range(2)]
            layers.append(nn.MaxPool(2))
        return [*layers, nn.Dropout(0.3), nn.Dense(128, "relu"), nn.Dense(10, "softmax")]

    def peers(self) -> torch.nn.Module:
        parts = torch.nn
        modules: list[parts.Module] = [parts.Unflatten(1, (1, 28, 28))]
        for before, channels in pairwise((1, 32, 64)):
            for fan_in in (before, channels):
                modules += [parts.Conv2d(fan_in, channels, 3, padding=1), parts.ReLU()]
            modules.append(parts.MaxPool2d(2))
        modules += [parts.Dropout(0.3), parts.Flatten(), parts.Linear(64 * 7 * 7, 128)]
        modules += [parts.ReLU(), parts.Linear(128, 10)]
        return parts.Sequential(*modules).to(memory_format=torch.channels_last)


class PeerOptions(NamedTuple):
    """What the peers are given by hand, and the rates that they are tuned over."""

    batch: int
    rates: tuple[float, ...]
    weight_decay: float = 0.05
    refresh_period: int = 80
    bf16: bool = False


class Task(NamedTuple):
    """One race. ``load(most)`` gives at most so many rows."""

    title: str
    load: Callable[[int], data.Data]
    net: DenseNet | ConvolutionalNet
    goal: Goal
    seconds: float
    peers: PeerOptions


_LOW, _HIGH = (1e-3, 3e-3, 1e-2), (3e-3, 1e-2, 2e-2)
_SURROGATE = Task(
    "Surrogate of forces",
    data.forces,
    DenseNet([12, 256, 256, 256, 256, 3], ["tanh"] * 4 + ["linear"]),
    REGRESSION,
    4,
    PeerOptions(4096, _HIGH, weight_decay=0, refresh_period=20),
)
_AUTOENCODER = Task(
    "MNIST autoencoder",
    data.digit_images,
    DenseNet(
        [784, 1000, 500, 250, 30, 250, 500, 1000, 784],
        ["logistic"] * 3 + ["linear"] + ["logistic"] * 4,
    ),
    RECONSTRUCTION,
    3,
    PeerOptions(2048, _HIGH),
)
USUAL = {
    "surrogate": _SURROGATE,
    "smoother": _SURROGATE._replace(title="Smoother surrogate", load=data.swirls),
    "autoencoder": _AUTOENCODER,
    "curves": _AUTOENCODER._replace(title="Autoencoder of curves", load=data.curve_images),
    "classifier": Task(
        "MNIST classifier",
        data.digits,
        DenseNet([784, 1024, 512, 10], ["relu", "relu", "softmax"]),
        CLASSIFICATION,
        1.5,
        PeerOptions(1024, _LOW),
    ),
    "convnet": Task(
        "MNIST convolutional net",
        data.digits,
        ConvolutionalNet(),
        CLASSIFICATION,
        4,
        PeerOptions(512, _LOW, bf16=True),
    ),
}
#: For a last look, so that there are tasks on which no constant was tuned.
RESERVED = {
    "noisy": Task(
        "Noisy surrogate of an arm",
        data.noisy_arm,
        DenseNet([8, 192, 192, 192, 2], ["tanh"] * 3 + ["linear"]),
        REGRESSION,
        2,
        PeerOptions(2048, _LOW, refresh_period=20),
    ),
    "cluttered": Task(
        "Classifier of cluttered digits",
        data.cluttered_digits,
        DenseNet([784, 512, 512, 256, 10], ["relu"] * 3 + ["softmax"]),
        CLASSIFICATION,
        1.5,
        PeerOptions(1024, _LOW),
    ),
}
TASKS = USUAL | RESERVED
