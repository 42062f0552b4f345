"""Layer objects, from which a net can be built instead of from a list of sizes.

>>> import hessianfree as hf
>>> from hessianfree import nn
>>> hf.FFNet([nn.Input(4), nn.Dense(8, "tanh"), nn.Dense(3, "softmax")]).shape
[4, 8, 3]
"""

from hessianfree.nn.convolution import Conv
from hessianfree.nn.dense import Dense, Input, Recurrent
from hessianfree.nn.dropout import Dropout
from hessianfree.nn.gated import GRU, LSTM
from hessianfree.nn.layer import Layer
from hessianfree.nn.mixed_scale import MixedScaleDense
from hessianfree.nn.normalization import LRN
from hessianfree.nn.pooling import AvgPool, MaxPool
from hessianfree.nn.state_space import StateSpace

__all__ = [
    "GRU",
    "LRN",
    "LSTM",
    "AvgPool",
    "Conv",
    "Dense",
    "Dropout",
    "Input",
    "Layer",
    "MaxPool",
    "MixedScaleDense",
    "Recurrent",
    "StateSpace",
]
