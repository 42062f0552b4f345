"""Deep autoencoders of handwritten digits, after Martens (2010)."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hessianfree.demos import datasets
from hessianfree.ffnet import FFNet
from hessianfree.loss_funcs import BinaryCrossEntropy, SquaredError
from hessianfree.optimizers import HessianFree
from hessianfree.optimizers.base import stepper_of
from hessianfree.support import pictures
from hessianfree.training import History


class Task(NamedTuple):
    """A data set, and the settings to train on it with."""

    load: Callable[[], tuple[datasets.Images, datasets.Images]]
    encoder: tuple[int, ...]
    #: For races on the training error. The demo lets it choose itself.
    weight_decay: float
    seconds: float

    def new_net(self, use_gpu: bool, seed: int) -> FFNet:
        """The encoder and its mirror image, with logistic units and a linear code."""
        half = ["linear", *["logistic"] * (len(self.encoder) - 2)]
        return FFNet(
            [*self.encoder, *self.encoder[-2::-1]],
            layers=[*half, *half, "logistic"],
            loss_type=BinaryCrossEntropy(),
            use_gpu=use_gpu,
            rng=seed,
        )


TASKS = {
    "digits": Task(datasets.digits, (64, 128, 64, 32, 8), 3e-4, 10),
    "mnist": Task(datasets.mnist, (784, 1000, 500, 250, 30), 1e-5, 10),
}


class Result(NamedTuple):
    """A trained autoencoder, and its squared error per image after each epoch."""

    net: FFNet
    seconds: list[float]
    train_error: list[float]
    test_error: list[float]


def autoencoder(
    data: str = "digits",
    use_gpu: bool = False,
    seconds: float | None = None,
    precision: str = "auto",
    seed: int = 0,
    plots: pictures.Destination = True,
) -> Result:
    """Train a deep autoencoder with logistic units and a linear code.

    Parameters
    ----------
    data : {"digits", "mnist"}
    use_gpu : bool
    seconds : float, optional
        How long to train; 10 by default.
    precision : str
        As for `HessianFree`.
    seed : int
    plots : bool or path
        Whether to show the learning curve and reconstructions, or where to save them.

    Returns
    -------
    Result
        Errors are squared errors, summed over pixels and averaged over images.
    """
    pictures.require(plots)
    if data not in TASKS:
        raise ValueError(f"data must be one of {', '.join(TASKS)}, not {data!r}")
    task = TASKS[data]
    train, test = (part.pixels for part in task.load())
    net = task.new_net(use_gpu, seed)
    result = Result(net, [], [], [])

    def measure(net: FFNet, history: History) -> None:
        result.seconds.append(history.seconds[-1])
        result.train_error.append(2 * history.test_error[-1])  # SquaredError has a factor 1/2
        result.test_error.append(float(np.square(net.predict(test) - test).sum() / len(test)))
        epochs = len(result.seconds)
        if epochs % 10 == 0:
            update = stepper_of(net.optimizer).summary().words
            print(f"epoch {epochs:3}  {_summary(result)}  {update}")

    net.run_epochs(
        train,
        train,
        HessianFree(precision=precision),
        test_err=SquaredError(),
        print_period=None,
        max_time=task.seconds if seconds is None else seconds,
        callback=measure,
    )
    print(f"finished   {_summary(result)}")
    if plots:
        _draw(result, test[:12], plots)
    return result


def _summary(result: Result) -> str:
    return (
        f"{result.seconds[-1]:5.1f} s  train error {result.train_error[-1]:6.3f}  "
        f"test error {result.test_error[-1]:6.3f}"
    )


def _draw(result: Result, images: np.ndarray, destination: pictures.Destination) -> None:
    figure = pictures.new_figure(8, 6)
    curve, gallery = figure.subplots(2, height_ratios=[3, 1.1])
    curve.semilogy(result.seconds, result.train_error, label="training images")
    curve.semilogy(result.seconds, result.test_error, label="test images")
    curve.set(xlabel="seconds", ylabel="squared error per image")
    curve.set_title(f"Autoencoder {'-'.join(map(str, result.net.shape))}")
    curve.yaxis.set_major_formatter("{x:g}")
    curve.yaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "235" else "")
    curve.grid(which="both", alpha=0.3)
    curve.legend()
    gallery.imshow(_mosaic([images, result.net.predict(images)]), cmap="gray_r", vmin=0, vmax=1)
    gallery.set_title("Test images, and below them their reconstructions")
    gallery.axis("off")
    pictures.present(figure, destination, "autoencoder")


def _mosaic(rows: Sequence[np.ndarray]) -> np.ndarray:
    side = math.isqrt(rows[0].shape[1])
    return np.block([[np.pad(image.reshape(side, side), 1) for image in row] for row in rows])
