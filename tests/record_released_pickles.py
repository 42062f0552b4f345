"""Writes data/released/kinds.pkl, the pickles of many kinds that test_pickles.py opens.

They are what commit 0255b6f stored, so run this only there, and never write them again:

PYTHONPATH=CHECKOUT_OF_0255b6f python tests/record_released_pickles.py
"""

import pickle
import sys
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))

import hessianfree as hf
from tests.pickled_kinds import FILE, KINDS, ROWS, estimators, go_on


def recorded(name, protocol):
    """A pickle of a trained net, and its weights two epochs later."""
    net = KINDS[name].build()
    history = go_on(name, net, 3)
    root = KINDS[name].root(net)
    stored = pickle.dumps((root, net, history), protocol)
    outputs = net.predict(KINDS[name].data[0][:4])
    go_on(name, net, 2)
    return {"pickle": stored, "outputs": outputs, "later": net.W.copy()}


if __name__ == "__main__":
    found = {name: recorded(name, [4, 2, 5, 0][i % 4]) for i, name in enumerate(KINDS)}
    found["optimizers"] = pickle.dumps([hf.opt.HessianFree(), hf.opt.HessianFree(9, 0.5)])
    found["estimators"] = [(pickle.dumps(x), np.asarray(x.predict(ROWS[:9]))) for x in estimators()]
    on_gpu = hf.FFNet([2, 1], rng=0, memory_limit=2**24)
    on_gpu.use_gpu = True
    found["on the GPU"] = pickle.dumps(on_gpu)
    FILE.write_bytes(pickle.dumps(found))
