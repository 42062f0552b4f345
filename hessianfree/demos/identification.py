"""Identifying a measured system: a simulation of the Cascaded Tanks."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hessianfree import nn
from hessianfree.demos import datasets
from hessianfree.nonlinearities import Continuous
from hessianfree.optimizers import HessianFree
from hessianfree.rnnet import RNNet
from hessianfree.support import pictures, validation

_WARM_UP = 50  # steps in which the net is shown the level, to set its state


def tanks(
    plots: pictures.Destination = True,
    use_gpu: bool = False,
    max_epochs: int = 100,
    seed: int = 0,
    starts: int = 3,
) -> float:
    """Identify the measured Cascaded Tanks: simulate the water level from the pump's voltage.

    The net sees the level for the first 50 steps of a record, and runs free from there.

    Parameters
    ----------
    plots : bool or path
        Whether to show the picture, or where to save it.
    use_gpu : bool
    max_epochs : int
    seed : int
    starts : int
        How many nets to train. Their simulations are averaged: nets that fit the one short record
        equally well can differ much on another.

    Returns
    -------
    float
        The RMSE of the free run on the test record, in volts.
    """
    pictures.require(plots)
    train, test = datasets.cascaded_tanks()
    mean, spread = train.mean(axis=0), train.std(axis=0)

    def examples(record: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
        voltage, level = np.moveaxis(
            sliding_window_view((record - mean) / spread, steps, 0)[::16], 1, 0
        )
        shown = np.broadcast_to(np.arange(steps) < _WARM_UP, level.shape)
        return np.stack([voltage, level * shown, shown], axis=-1), np.where(shown, np.nan, level)

    def trained(rng: np.random.RandomState) -> RNNet:
        slow_units = Continuous("tanh", tau=np.geomspace(5, 50, 16))
        net = RNNet(
            [nn.Input(3), nn.Recurrent(16, slow_units), nn.Dense(8, "tanh"), nn.Dense(1)],
            W_rec_params={"coeff": 0.5},
            use_gpu=use_gpu,
            rng=rng,
        )
        optimizer = HessianFree(weight_decay=0.02)
        net.run_epochs(*examples(train, 256), optimizer, max_epochs, print_period=50)
        return net

    rng = np.random.RandomState(seed)
    nets = [trained(rng) for _ in range(validation.whole_number("starts", starts, 1))]

    def simulated(record: np.ndarray) -> np.ndarray:
        runs = [net.predict(examples(record, len(record))[0])[0, _WARM_UP:, 0] for net in nets]
        return np.mean(runs, axis=0) * spread[1] + mean[1]

    records = {"training": train, "test": test}
    rmse = {
        name: float(np.sqrt(np.mean((simulated(record) - record[_WARM_UP:, 1]) ** 2)))
        for name, record in records.items()
    }
    print(f"free-running RMSE: training {rmse['training']:.3f} V, test {rmse['test']:.3f} V")
    if plots:
        figure = pictures.new_figure(9, 5.5)
        for axes, (name, record) in zip(figure.subplots(2), records.items(), strict=True):
            axes.plot(record[:, 1], color="lightgray", linewidth=4, label="measured")
            axes.plot(range(_WARM_UP, len(record)), simulated(record), label="simulated")
            axes.set(
                title=f"Cascaded Tanks, {name} record: RMSE {rmse[name]:.2f} V", ylabel="level (V)"
            )
        axes.set_xlabel("step (4 s)")
        axes.legend()
        pictures.present(figure, plots, "tanks")
    return rmse["test"]
