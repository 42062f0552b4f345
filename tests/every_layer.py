"""Nets that have every built-in layer and nonlinearity between them, with inputs for each."""

import numpy as np

import hessianfree as hf
from hessianfree import nl, nn

BOTH, SKIP = {"bidirectional": True}, {"skip_input": True}
FORMULA = "x * tanh(log(1 + exp(x))) + abs(x)**2.5 / 7 - max(x, 0.1) * erf(x) + atan(sinh(x))"

#: The kind of net, its layers, and its connections.
NETS = {
    "dense": lambda: (
        hf.FFNet,
        [
            nn.Input(3, "tanh"),
            *(nn.Dense(4, each) for each in ("logistic", "gaussian", "softlif", "relu")),
            nn.Dense(3, nl.ReLU([0.1, 0.5, 9])),
            nn.LRN(2, alpha=1),
            nn.Dropout(),
            nn.Dense(3, "log_softmax"),
            nn.Dense(2, nl.Formula(FORMULA)),
            nn.Dense(3, "softmax"),
        ],
        {0: [1, 5], 1: [2, 4], 2: [3, 9], 3: [4], 4: [5], 5: [6], 6: [7], 7: [8], 8: [9], 9: [10]},
    ),
    "images": lambda: (
        hf.FFNet,
        [
            nn.Input(2, 7, 6),
            nn.MixedScaleDense(3, [1, 2]),
            nn.Conv(3, (3, 2), "tanh", stride=(2, 1), padding=(1, 2), dilation=(1, 2)),
            nn.LRN(4, alpha=2),
            nn.MaxPool(2, 1, 1),
            nn.AvgPool((3, 2), 2, (2, 0)),
            nn.MaxPool(3, 2, (1, 2)),
            nn.Dense(2, "tanh"),
            nn.Dense(2),
        ],
        {0: [1, 2, 8], 1: [2], 2: [3], 3: [4], 4: [5], 5: [6, 8], 6: [8], 7: [8]},
    ),
    "image to image": lambda: (
        hf.FFNet,
        [
            nn.Input(2, 3, 4, "logistic"),
            nn.Conv(2, 3, nl.ReLU([0.4, 2]), padding=1),
            nn.AvgPool(2, 1),
            nn.Conv(3, 1, "softmax"),
        ],
        None,
    ),
    "recurrent": lambda: (
        hf.RNNet,
        [
            nn.Input(2, nl.Continuous("softlif", 2)),
            nn.Recurrent(2, nl.ReLU([0.5, 2]), **BOTH, **SKIP),
            nn.Recurrent(3, nl.Continuous(nl.Formula("x * sin(x) + abs(x) / 3"), [1, 2, 4])),
            nn.Recurrent(2, "softmax"),
            nn.Dense(2),
        ],
        {0: [1, 2], 1: [2], 2: [4], 3: [4]},
    ),
    "gated": lambda: (
        hf.RNNet,
        [nn.Input(2), nn.GRU(2), nn.LSTM(2, **BOTH, **SKIP), nn.LRN(3), nn.Dense(1)],
        {0: [1, 2], 1: [2], 2: [3], 3: [4]},
    ),
    "state space": lambda: (
        hf.RNNet,
        [
            nn.Input(2),
            nn.StateSpace(2, 3, 4),
            nn.StateSpace(2, 1, 0),
            nn.StateSpace(1, 2, 2, "abs"),
        ],
        {0: [1, 3], 1: [2], 2: [3]},
    ),
}


def build(name, dtype=np.float64, **options):
    """A net in which no bias is zero."""
    kind, layers, conns = NETS[name]()
    net = kind(layers, conns=conns, dtype=dtype, rng=0, **options)
    net.W += 0.2 * np.random.default_rng(1).standard_normal(net.W.size)
    return net


def inputs_for(net, count=3, steps=4):
    lead = (count, steps) if isinstance(net, hf.RNNet) else (count,)
    shape = *lead, *net._learner.model.shapes[0].axes
    return np.random.default_rng(2).standard_normal(shape).astype(net.dtype)
