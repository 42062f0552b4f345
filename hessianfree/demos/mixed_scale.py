"""Mixed-scale dense nets that denoise photographs, and label noisy shapes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hessianfree import nn
from hessianfree.demos import noisy_images
from hessianfree.ffnet import FFNet
from hessianfree.loss_funcs import CrossEntropy, SquaredError
from hessianfree.support import pictures

_PHOTOGRAPH_NOISE = 0.1
_TRAIN_IMAGES, _TEST_IMAGES = 256, 32
_SHOWN = 4
_COLOURS = np.array([[0, 0, 0], [230, 159, 0], [86, 180, 233], [0, 158, 115], [204, 121, 167]])


class Scale(NamedTuple):
    """The size of a run."""

    depth: int
    side: int
    seconds: float

    @classmethod
    def of(cls, use_gpu: bool, **given: Any) -> "Scale":
        """What suits the device, but for what is given."""
        usual = cls(100, 256, 10) if use_gpu else cls(20, 64, 40)
        return usual._replace(**{key: value for key, value in given.items() if value is not None})


def denoise(
    use_gpu: bool = False,
    depth: int | None = None,
    side: int | None = None,
    seconds: float | None = None,
    plots: pictures.Destination = True,
) -> float:
    """Take the noise out of parts of colour photographs, and test on other parts.

    Parameters
    ----------
    use_gpu : bool
    depth, side : int, optional
        Of the net and of the images: 100 and 256 on the GPU, 20 and 64 on the CPU.
    seconds : float, optional
        How long to train: 10 on the GPU, 40 on the CPU.
    plots : bool or path
        Whether to show some test images, or where to save them.

    Returns
    -------
    float
        The peak signal-to-noise ratio on the test images, in decibels. The inputs have 20.
    """
    pictures.require(plots)
    scale = Scale.of(use_gpu, depth=depth, side=side, seconds=seconds)
    train = noisy_images.photographs(_TRAIN_IMAGES, scale.side, _PHOTOGRAPH_NOISE)
    test = noisy_images.photographs(_TEST_IMAGES, scale.side, _PHOTOGRAPH_NOISE, for_test=True)
    denoised = _trained(train.noisy, train.clean, "linear", scale, use_gpu).predict(test.noisy)
    before, after = (-10 * np.log10(np.mean((x - test.clean) ** 2)) for x in (test.noisy, denoised))
    print(f"test images: {before:.1f} dB with noise, {after:.1f} dB denoised")
    if plots:
        rows = {
            f"noisy, {before:.1f} dB": test.noisy,
            f"denoised, {after:.1f} dB": denoised,
            "original": test.clean,
        }
        figure = _gallery({name: np.moveaxis(x, 1, 3).clip(0, 1) for name, x in rows.items()})
        pictures.present(figure, plots, "denoise")
    return float(after)


def segment(
    use_gpu: bool = False,
    depth: int | None = None,
    side: int | None = None,
    seconds: float | None = None,
    plots: pictures.Destination = True,
    noise: float | None = None,
) -> float:
    """Label each pixel as background, or as part of a square, hollow square, disc or ring.

    Parameters
    ----------
    use_gpu, depth, side, seconds, plots
        As for `denoise`.
    noise : float, optional
        Its standard deviation: 1 on the GPU, and 0.1 for the CPU's smaller net.

    Returns
    -------
    float
        The share of the test images' pixels that get the right label.
    """
    pictures.require(plots)
    scale = Scale.of(use_gpu, depth=depth, side=side, seconds=seconds)
    noise = (1 if use_gpu else 0.1) if noise is None else noise
    train = noisy_images.shapes(_TRAIN_IMAGES, scale.side, noise)
    test = noisy_images.shapes(_TEST_IMAGES, scale.side, noise, seed=1)
    net = _trained(train.noisy, train.labels, "softmax", scale, use_gpu)
    found, wanted = (np.argmax(x, axis=1) for x in (net.predict(test.noisy), test.labels))
    accuracy = float(np.mean(found == wanted))
    print(
        f"test pixels: {accuracy:.1%} labelled rightly; {np.mean(wanted == 0):.1%} are background"
    )
    if plots:
        rows = {f"labelled, {accuracy:.1%} right": _COLOURS[found], "truth": _COLOURS[wanted]}
        figure = _gallery({"input": test.noisy[:, 0]} | rows)
        for kind, colour in zip(noisy_images.KINDS, _COLOURS, strict=True):
            figure.axes[0].fill([], [], color=colour / 255, label=kind)
        figure.legend(loc="outside lower center", ncols=len(_COLOURS), frameon=False)
        pictures.present(figure, plots, "segment")
    return accuracy


def _trained(inputs: Any, targets: Any, activation: str, scale: Scale, use_gpu: bool) -> FFNet:
    net = FFNet(
        [
            nn.Input(*inputs.shape[1:]),
            nn.MixedScaleDense(scale.depth),
            nn.Conv(targets.shape[1], 1, activation),
        ],
        loss_type=CrossEntropy() if activation == "softmax" else SquaredError(),
        use_gpu=use_gpu,
        rng=0,
    )
    net.run_epochs(inputs, targets, max_time=scale.seconds)
    return net


def _gallery(rows: Mapping[str, np.ndarray]) -> Any:
    figure = pictures.new_figure(2.4 * _SHOWN, 2.45 * len(rows))
    for line, (name, images) in zip(figure.subplots(len(rows), _SHOWN), rows.items(), strict=True):
        line[0].set_ylabel(name)
        for axes, image in zip(line, images, strict=False):
            axes.imshow(image, cmap="gray", interpolation="nearest")
            axes.set(xticks=[], yticks=[])
    return figure
