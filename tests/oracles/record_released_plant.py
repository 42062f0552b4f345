"""Writes data/released/pendulum.*, a net whose last layer is a plant.

They are what commit 0255b6f stored, so run this only there, and never write them again:

PYTHONPATH=CHECKOUT_OF_0255b6f python tests/oracles/record_released_plant.py
"""

import pickle
from pathlib import Path

import numpy as np

import hessianfree as hf
from hessianfree import nn
from hessianfree.demos.dynamics import Pendulum

if __name__ == "__main__":
    folder = Path(__file__).parents[1] / "data" / "released"
    plant = Pendulum(np.array([[0.3, -0.5], [1.0, 0.2]]), steps=28)
    net = hf.RNNet([nn.Input(2), nn.Recurrent(3), nn.Dense(2, plant)], rng=0)
    net.run_epochs(plant, None, hf.opt.HessianFree(5, init_damping=10), 2, print_period=None)
    net.save(folder / "pendulum.npz")
    (folder / "pendulum.pkl").write_bytes(pickle.dumps((net, net.predict(plant))))
