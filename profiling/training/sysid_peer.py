"""jax-sysid's side of ``race_identification.py``. It runs where hessianfree is not installed.

It fits a linear model, and then the same with a net beside it, by Adam and L-BFGS as its manual
does. While there is time it starts again, and it keeps the model with the lowest training error.
"""

import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax_sysid.models import LinearModel, Model

HIDDEN, DECAY = 16, 1e-4
#: The evaluations of a start, which a long record has no time for.
ADAM, LBFGS, LINEAR = 1000, 4000, 100


def next_state(x: Any, u: Any, params: Any) -> Any:
    """A linear step, and a net's."""
    a, b, _, into, bias, out = params[:6]
    return a @ x + b @ u + out @ jnp.append(jax.nn.swish(into @ jnp.append(x, u) + bias), 1)


def output(x: Any, u: Any, params: Any) -> Any:
    """Likewise."""
    into, bias, out = params[6:]
    return params[2] @ x + out @ jnp.append(jax.nn.swish(into @ jnp.append(x, u) + bias), 1)


def fitted(u: np.ndarray, y: np.ndarray, order: int, seconds: float, seed: int) -> Any:
    """The best model that there is time for."""
    rng, end, decay = np.random.default_rng(seed), time.process_time() + seconds, DECAY
    decay *= min(1, (1000 / len(u)) ** 2)  # a long record needs next to none

    def train(model: Any, adam: int, lbfgs: int) -> tuple[float, float]:
        started = time.process_time()
        model.loss(rho_x0=decay, rho_th=decay)
        model.optimization(adam_epochs=adam, lbfgs_epochs=lbfgs, iprint=-1)
        model.fit(y, u)
        error = np.mean((model.predict(model.x0, u)[0] - y) ** 2)
        return np.nan_to_num(error, nan=np.inf), time.process_time() - started

    def started_from(linear: Any) -> Any:
        model, weights = Model(order, 1, 1, next_state, output), list(linear.params[:3])
        for size in order, 1:
            weights += [rng.normal(0, 0.5, (HIDDEN, order + 1)), rng.normal(0, 0.5, HIDDEN)]
            weights.append(np.zeros((size, HIDDEN + 1)))
        model.init(params=weights, x0=linear.x0)
        return model

    train(linear := LinearModel(order, 1, 1, seed=seed), 0, LINEAR)
    # It has no limit on time, so two short fits tell what an evaluation and a compilation take.
    model = started_from(linear)
    short, long = (train(model, 0, count)[1] for count in (5, 45))
    each, best = max((long - short) / 40, 5e-7 * len(u)), (np.inf, model)
    while (count := int((end - time.process_time() - short) / each)) > LINEAR:
        adam = ADAM if count > ADAM + LBFGS else 0
        error, _ = train(model, adam, min(count, LBFGS))
        best = min(best, (error, model), key=lambda pair: pair[0])
        model = started_from(linear) if adam else model
    return best[1]


def serve() -> None:
    """Replace a file of records with the seconds of the fit, and the simulations of the tests."""
    jax.config.update("jax_enable_x64", True)
    path, (order, seconds, seed, head) = sys.argv[1], map(float, sys.argv[2:])
    with np.load(path) as file:
        records = list(file.values())
    mean, scale = records[0].mean(axis=0), records[0].std(axis=0)
    train, *tests = (np.hsplit((record - mean) / scale, 2) for record in records)
    started = time.process_time()
    model = fitted(*train, int(order), seconds, int(seed))
    results = [np.array(time.process_time() - started)]
    for u, y in tests:
        first = model.learn_x0(u[: int(head)], y[: int(head)], LBFGS_refinement=True)
        results.append(np.ravel(model.predict(first, u)[0]) * scale[1] + mean[1])
    np.savez(path, *results)
