"""A convolutional classifier of the MNIST digits."""

import numpy as np

from hessianfree import nn
from hessianfree.demos import datasets
from hessianfree.ffnet import FFNet
from hessianfree.loss_funcs import ClassificationError, CrossEntropy
from hessianfree.optimizers import HessianFree
from hessianfree.support import pictures
from hessianfree.training import History

LAYERS = (
    nn.Input(1, 28, 28),
    nn.Conv(16, 5, "relu"),
    nn.MaxPool(2),
    nn.Conv(32, 5, "relu"),
    nn.MaxPool(2),
    nn.Dropout(0.3),
    nn.Dense(10, "softmax"),
)
_SHOWN = 16


def convolution(
    use_gpu: bool = False,
    seconds: float | None = None,
    images: int | None = None,
    seed: int = 0,
    plots: pictures.Destination = True,
) -> tuple[FFNet, History]:
    """Classify the MNIST digits with two convolutions, pooling and dropout.

    Parameters
    ----------
    use_gpu : bool
    seconds : float, optional
        How long to train: by default 5 on the GPU, and 60 on the CPU.
    images : int, optional
        How many of the training images to use; by default, all.
    seed : int
    plots : bool or path
        Whether to show the learning curve, filters and mistakes, or where to save them.

    Returns
    -------
    FFNet, History
        The test errors are shares of wrong answers. They decide nothing.
    """
    pictures.require(plots)
    train, test = datasets.mnist()
    one_hot = np.eye(10, dtype=np.float32)
    net = FFNet(LAYERS, loss_type=CrossEntropy(), use_gpu=use_gpu, rng=seed)
    history = net.run_epochs(
        train.pixels[:images],
        one_hot[train.labels[:images]],
        HessianFree(),
        test=(test.pixels, one_hot[test.labels]),
        test_err=ClassificationError(),
        print_period=10 if use_gpu else 1,
        max_time=(5 if use_gpu else 60) if seconds is None else seconds,
        patience=10**6,
        restore_best=False,
    )
    print(f"test accuracy {1 - history.test_error[-1]:.2%}")
    if plots:
        _draw(net, history, test, plots)
    return net, history


def _draw(
    net: FFNet, history: History, test: datasets.Images, destination: pictures.Destination
) -> None:
    figure = pictures.new_figure(8, 6)
    curve, filters, mistakes = figure.subplots(3, height_ratios=[5, 1, 1])
    # By update, since a CPU may have time for only one epoch.
    curve.semilogy(net.optimizer.plots["training error (log)"])
    curve.set(xlabel="update", ylabel="loss on the minibatch")
    curve.locator_params("x", integer=True)
    curve.set_title(
        f"A convolutional net of {net.W.size:,} weights: "
        f"{history.test_error[-1]:.2%} of test digits wrong after {history.seconds[-1]:.0f} s"
    )
    curve.grid(which="both", alpha=0.3)

    first = net.W[: net.offsets[0, 1][1]].reshape(*LAYERS[1].size, -1).transpose(2, 0, 1)
    tiles = [np.pad(each / abs(each).max(), 1, constant_values=np.nan) for each in first]
    filters.imshow(np.hstack(tiles), cmap="RdBu_r", vmin=-1, vmax=1)
    filters.set_title("The first layer's filters")
    filters.axis("off")

    guesses = net.predict(test.pixels).argmax(axis=1)
    wrong = np.flatnonzero(guesses != test.labels)[:_SHOWN]
    side = LAYERS[0].image[1]
    strip = test.pixels[wrong].reshape(-1, side, side).swapaxes(0, 1).reshape(side, -1)
    mistakes.imshow(strip, cmap="gray_r", vmin=0, vmax=1)
    labels = [f"{test.labels[i]} as {guesses[i]}" for i in wrong]
    mistakes.set_xticks(side * (np.arange(len(wrong)) + 0.5), labels, fontsize=8)
    mistakes.set(yticks=[], title="Its first mistakes")
    pictures.present(figure, destination, "convolution")
