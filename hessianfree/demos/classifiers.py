"""Feed-forward classifiers: three ways to learn XOR, and MNIST."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hessianfree.demos import datasets
from hessianfree.ffnet import FFNet
from hessianfree.loss_funcs import ClassificationError, CrossEntropy
from hessianfree.optimizers import SGD, HessianFree, Optimizer
from hessianfree.support import pickles

_XOR_INPUTS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
_XOR = np.array([0, 1, 1, 0])


def xor(use_hf: bool = True) -> FFNet:
    """Learn XOR with five hidden units, by Hessian-free training or by gradient descent."""
    net = FFNet([2, 5, 1], rng=0)
    if use_hf:
        return _learn_xor(net, _XOR, HessianFree(), max_epochs=60)
    return _learn_xor(net, _XOR, SGD(l_rate=4), max_epochs=4000)


def crossentropy() -> FFNet:
    """Learn XOR as two classes, with softmax and cross-entropy."""
    net = FFNet([2, 5, 2], layers=["linear", "tanh", "softmax"], loss_type=CrossEntropy(), rng=0)
    return _learn_xor(net, np.eye(2)[_XOR], HessianFree(), max_epochs=60)


def connections() -> FFNet:
    """Learn XOR with a net whose connections skip layers."""
    net = FFNet([2, 5, 5, 1], layers="tanh", conns={0: [1, 2], 1: [2, 3], 2: [3]}, rng=0)
    return _learn_xor(net, _XOR, HessianFree(), max_epochs=60)


def _learn_xor(net: FFNet, targets: np.ndarray, optimizer: Optimizer, max_epochs: int) -> FFNet:
    net.run_epochs(_XOR_INPUTS, targets, optimizer, max_epochs, print_period=max_epochs // 4)
    for x, target, output in zip(_XOR_INPUTS, targets, net.predict(_XOR_INPUTS), strict=True):
        print(f"input {x}  target {target}  output {output.round(3)}")
    return net


def mnist(
    model_args: Mapping[str, Any] | None = None, run_args: Mapping[str, Any] | None = None
) -> FFNet:
    """Classify the MNIST digits, from ``./mnist.pkl`` if there is one.

    Parameters
    ----------
    model_args : dict, optional
        Keywords of `FFNet`, such as ``use_gpu``.
    run_args : dict, optional
        Keywords of `FFNet.run_epochs`, such as ``optimizer``.

    Returns
    -------
    FFNet
    """
    train, test = _pickled_mnist() if Path("mnist.pkl").is_file() else datasets.mnist()
    one_hot = np.eye(10, dtype=np.float32)
    defaults: dict[str, Any] = {
        "shape": [784, 256, 128, 10],
        "layers": ["linear", "relu", "relu", "softmax"],
        "loss_type": CrossEntropy(),
        "rng": 0,
    }
    net = FFNet(**defaults | dict(model_args or {}))
    options: dict[str, Any] = {
        "optimizer": HessianFree(weight_decay=1e-4),
        "max_epochs": 10,
        "print_period": 1,
        "test": (test.pixels, one_hot[test.labels]),
        "test_err": ClassificationError(),
        "restore_best": False,  # or the test set would choose the weights that it then scores
    }
    net.run_epochs(train.pixels, one_hot[train.labels], **options | dict(run_args or {}))
    accuracy = np.mean(net.predict(test.pixels).argmax(axis=1) == test.labels)
    print(f"test accuracy {accuracy:.2%}")
    return net


def _pickled_mnist() -> tuple[datasets.Images, datasets.Images]:
    """The classic file: (pixels, labels) for training, validation and test."""
    train, _, test = pickles.load_arrays("mnist.pkl")
    return datasets.Images(*train), datasets.Images(*test)
