"""The maths of the LSTM and the GRU, for NumPy's arrays and for compiled loops alike.

`drive`, `own` and the derivatives `d` have an entry for each gate, as ``gates.py`` describes.
``cuda_src/gate_cells.cuh`` is their twin.
"""

from typing import Any

import numpy as np

from hessianfree.backend.activations import logistic
from hessianfree.backend.compiled import helper


@helper
def lstm(drive: Any, own: Any, last: Any) -> tuple[Any, Any, Any]:
    """The output, the memory and the derivatives, after the `last` memory."""
    i, f = logistic(drive[0] + own[0]), logistic(drive[1] + own[1])
    g, o = np.tanh(drive[2] + own[2]), logistic(drive[3] + own[3])
    written, kept, lost = i * g, f * last, 1 - f
    memory = written + kept
    squashed = np.tanh(memory)
    h = o * squashed
    by_gates = written * (1 - i), kept * lost, i - written * g, h * (1 - o)
    return h, memory, (*by_gates, lost, o - h * squashed)


@helper
def gru(drive: Any, own: Any, last: Any) -> tuple[Any, Any, Any]:
    """Like `lstm`."""
    r, z = logistic(drive[0] + own[0]), logistic(drive[1] + own[1])
    n = np.tanh(drive[2] + r * own[2])
    kept, lost = z * (last - n), 1 - z
    h, by_n = n + kept, lost * (1 - n * n)
    by_own = by_n * r
    return h, h, (by_own * own[2] * (1 - r), kept * lost, by_n, lost, by_own)


@helper
def lstm_jvp(gates: Any, d: Any, carried: Any) -> tuple[Any, Any]:
    """The tangents of the output and of the memory, from those of `drive` plus `own`."""
    memory = carried + (d[0] * gates[0] + d[1] * gates[1] + d[2] * gates[2] - d[4] * carried)
    return d[3] * gates[3] + d[5] * memory, memory


@helper
def gru_jvp(drive: Any, own: Any, d: Any, carried: Any) -> tuple[Any, Any]:
    """Like `lstm_jvp`, with the two shares apart."""
    of_gates = d[0] * (drive[0] + own[0]) + d[1] * (drive[1] + own[1]) + d[2] * drive[2]
    output = carried + (of_gates + d[4] * own[2] - d[3] * carried)
    return output, output


@helper
def lstm_vjp(output: Any, d: Any, carried: Any) -> tuple[Any, Any]:
    """The cotangents of the gates and of the last memory."""
    memory = carried + d[5] * output
    gates = d[0] * memory, d[1] * memory, d[2] * memory, d[3] * output
    return gates, memory - d[4] * memory


@helper
def gru_vjp(output: Any, d: Any, carried: Any) -> tuple[Any, Any, Any]:
    """The cotangents of `drive`, of `own` and of the last memory."""
    memory = carried + output
    r, z = d[0] * memory, d[1] * memory
    return (r, z, d[2] * memory), (r, z, d[4] * memory), memory - d[3] * memory
