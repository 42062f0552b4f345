"""The data of the race on test error. Each function gives the training and the test examples."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from hessianfree.demos import datasets

_SIDE = 28


class Examples(NamedTuple):
    """Rows of inputs and of targets, in float32."""

    inputs: np.ndarray
    targets: np.ndarray


Data = tuple[Examples, Examples]


def forces(most: int) -> Data:
    """The softened pull on the origin of four bodies, whose masses depend on their distances."""

    def pull(points: np.ndarray) -> np.ndarray:
        bodies = points.reshape(-1, 4, 3)
        squared_distances = np.square(bodies[:, :, None] - bodies[:, None]).sum(3)
        masses = 1 + np.cos(1.5 * squared_distances).sum(2) / 4
        return np.einsum("nb,nbx->nx", masses / (np.square(bodies).sum(2) + 0.5) ** 1.5, bodies)

    return _sampled(pull, 12, min(most, 500_000))


def swirls(most: int) -> Data:
    """The flow at the origin from four Gaussian vortices, each along the next one's position."""

    def flow(points: np.ndarray) -> np.ndarray:
        centres = points.reshape(-1, 4, 3)
        strengths = np.exp(-np.square(centres).sum(2) / 4)
        return np.einsum("nb,nbx->nx", strengths, np.cross(centres, np.roll(centres, 1, 1)))

    return _sampled(flow, 12, min(most, 500_000))


def noisy_arm(most: int) -> Data:
    """Where a flat arm of four links ends. Only the training targets have noise."""

    def tip(points: np.ndarray) -> np.ndarray:
        angles, lengths = 2 * points[:, :4].cumsum(1), 0.5 + points[:, 4:] / 4
        return np.stack([(lengths * wave(angles)).sum(1) for wave in (np.cos, np.sin)], 1)

    (inputs, targets), test = _sampled(tip, 8, min(most, 100_000))
    noise = np.random.default_rng(2).standard_normal(targets.shape, np.float32)
    return Examples(inputs, targets + 0.1 * noise), test


@cache
def digits(most: int) -> Data:
    """MNIST, with one-hot targets."""
    one_hot = np.eye(10, dtype=np.float32)
    train, test = (Examples(x[:most], one_hot[y[:most]]) for x, y in datasets.mnist())
    return train, test


def digit_images(most: int) -> Data:
    """MNIST, with the images as their own targets."""
    train, test = (Examples(part.inputs, part.inputs) for part in digits(most))
    return train, test


def cluttered_digits(most: int) -> Data:
    """MNIST, with a random curve drawn across each digit."""
    train, test = (
        Examples(np.maximum(x, _curves(len(x), seed)), y)
        for seed, (x, y) in enumerate(digits(most), 2)
    )
    return train, test


def curve_images(most: int) -> Data:
    """Random curves, like those of Hinton and Salakhutdinov (2006), as their own targets."""
    train, test = _curves(min(most, 60_000), 0), _curves(min(most, 10_000), 1)
    return Examples(train, train), Examples(test, test)


def _sampled(function: Callable[[np.ndarray], np.ndarray], width: int, rows: int) -> Data:
    """A function on the cube from -1 to 1. The inputs are scaled to a variance of 1."""

    def examples(count: int, seed: int) -> Examples:
        points = np.random.default_rng(seed).uniform(-1, 1, (count, width))
        return Examples(np.float32(points * 3**0.5), np.float32(function(points)))

    return examples(rows, 0), examples(min(rows, 20_000), 1)


def _curves(count: int, seed: int, dots: int = 32) -> np.ndarray:
    """Cubic Bézier curves, drawn as Gaussian dots with ink in proportion to their spacing."""
    t = np.linspace(0, 1, dots + 1)[:, None]
    bernstein = np.array([1, 3, 3, 1]) * t ** np.arange(4) * (1 - t) ** np.arange(3, -1, -1)
    controls = np.random.default_rng(seed).uniform(1, _SIDE - 2, (2, count, 4))
    path = np.float32(controls @ bernstein.T)
    spacing = np.linalg.norm(np.diff(path), axis=0)[..., None]
    offsets = path[..., 1:, None] - np.arange(_SIDE, dtype=np.float32)
    down, across = np.exp(-np.minimum(np.square(offsets), 30))  # denormal numbers are slow
    ink = np.tanh((spacing * down).swapaxes(1, 2) @ across)
    return np.round(255 * ink).reshape(count, -1) / 255
