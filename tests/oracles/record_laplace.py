"""Writes data/laplace_torch.npz: what laplace-torch makes of two small nets.

It needs no part of this library, so run it in an environment of its own:

pip install torch==2.13.0 laplace-torch==0.5.1
python tests/oracles/record_laplace.py
"""

from pathlib import Path

import numpy as np
import torch
from laplace import Laplace
from torch.utils.data import DataLoader, TensorDataset

ROWS, PRIOR_PRECISION, NOISE = 40, 2.0, 0.3


def record(likelihood, outputs):
    layers = torch.nn.Linear(3, 6), torch.nn.Tanh(), torch.nn.Linear(6, outputs)
    model, x, new = torch.nn.Sequential(*layers), torch.randn(ROWS, 3), 2 * torch.randn(9, 3)
    if likelihood == "regression":
        y = model(x).detach() + NOISE * torch.randn(ROWS, outputs)
    else:
        y = torch.arange(ROWS) % outputs
    noise = NOISE if likelihood == "regression" else 1.0
    laplace = Laplace(
        model, likelihood, "all", "full", sigma_noise=noise, prior_precision=PRIOR_PRECISION
    )
    laplace.fit(DataLoader(TensorDataset(x, y), batch_size=16))
    mean, covariance = laplace._glm_predictive_distribution(new)
    weights = torch.cat([torch.cat([each.weight.T.ravel(), each.bias]) for each in layers[::2]])
    found = {"W": weights, "x": x, "y": y, "new": new, "mean": mean, "covariance": covariance}
    return {f"{likelihood} {name}": value.detach().numpy() for name, value in found.items()}


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    np.savez(
        Path(__file__).parents[1] / "data" / "laplace_torch.npz",
        prior_precision=PRIOR_PRECISION,
        noise=NOISE,
        **record("regression", 2),
        **record("classification", 3),
    )
