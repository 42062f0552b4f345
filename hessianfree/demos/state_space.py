"""From a measured record to a simulation, in one call."""

import numpy as np

from hessianfree.demos import datasets
from hessianfree.identification import StateSpaceModel
from hessianfree.support import pictures

_HEAD = 50  # steps of a test record that may set the initial state


def identify(
    system: str = "tanks",
    plots: pictures.Destination = True,
    use_gpu: bool = False,
    max_time: float = 60,
    seed: int = 0,
) -> list[float]:
    """Identify a measured system with a `StateSpaceModel`, and simulate its test records.

    Parameters
    ----------
    system : {"tanks", "silverbox"}
    plots : bool or path
        Whether to show the picture, or where to save it.
    use_gpu : bool
    max_time : float
    seed : int

    Returns
    -------
    list of float
        The RMSE of the free run on each test record, in volts.
    """
    loaders = {"tanks": datasets.cascaded_tanks, "silverbox": datasets.silverbox}
    if system not in loaders:
        raise ValueError(f"system must be 'tanks' or 'silverbox', not {system!r}")
    pictures.require(plots)
    train, *tests = loaders[system]()

    model = StateSpaceModel(max_time=max_time, random_state=seed, use_gpu=use_gpu).fit(*train.T)
    inputs, outputs = [test[:, 0] for test in tests], [test[:, 1] for test in tests]
    simulated = model.simulate(inputs, y_init=[y[:_HEAD] for y in outputs])

    errors = [(y - y_sim)[_HEAD:] for y, y_sim in zip(outputs, simulated, strict=True)]
    rmse = [float(np.sqrt(np.mean(error**2))) for error in errors]
    print(f"order {model.order_}, with {model.hidden_} hidden units")
    print(f"free-running test RMSE: {' and '.join(f'{each:.3g} V' for each in rmse)}")
    if plots:
        pictures.present(model.plot(inputs, outputs), plots, system)
    return rmse
