"""`Recurrent`, `LSTM` and `GRU` as the one-layer ``torch.nn.RNN``, ``LSTM`` and ``GRU``.

The module takes the layer's sources side by side. For ``skip_input``, its input matrix is a stack
of identities.
"""

from typing import Any

import numpy as np

from hessianfree.nn import Recurrent
from hessianfree.nn.directions import Directed
from hessianfree.nn.gated import Gated
from hessianfree.nonlinearities import ReLU, Tanh
from hessianfree.nonlinearities.base import is_plain
from hessianfree.pytorch.weights.modules import require_match, values_of

_SUFFIXES = "_l0", "_l0_reverse"
_NAMES = "weight_ih", "bias_ih", "weight_hh", "bias_hh"


def to_module(layer: Directed, links: Any, loops: Any) -> Any:
    """Build the module, with ``batch_first``."""
    import torch

    from hessianfree.pytorch.weights.started_rnn import StartedRNN

    kind, settings = _twin(layer, links)
    has_start = isinstance(layer, Recurrent) and any(bias.any() for _, bias in loops)
    state = {}
    for way, (matrix, bias) in enumerate(loops):
        matrices, biases = zip(*(blocks[way] for blocks in links), strict=True)
        inputs = _identities(layer, links) if layer.skip_input else np.vstack(matrices)
        parts = dict(zip(_NAMES, [inputs.T, sum(biases), matrix.T, bias], strict=True))
        if has_start:
            kind, parts = StartedRNN, parts | {"bias_hh": 0 * bias, "start": bias}
        for name, values in parts.items():
            state[name + _SUFFIXES[way]] = torch.tensor(np.array(values, matrix.dtype, order="C"))
    # Built without values, which would use up PyTorch's random numbers.
    dtype = state["weight_hh_l0"].dtype
    module = kind(**settings, batch_first=True, device="meta", dtype=dtype).to_empty(device="cpu")
    module.load_state_dict(state)
    return module


def from_module(layer: Directed, module: Any, links: Any, loops: Any) -> None:
    """Read the module. The first source gets its input bias."""
    kind, settings = _twin(layer, links)
    require_match(repr(layer), module, kind, settings | {"proj_size": 0})
    ways: list[list[Any]] = [
        [values_of(module, name + suffix).T for name in _NAMES]
        for suffix in _SUFFIXES[: len(loops)]
    ]
    if layer.skip_input and any((way[0] != _identities(layer, links)).any() for way in ways):
        raise ValueError(f"{layer!r} has no input matrix, so weight_ih must be stacked identities")

    for way, (inputs, input_bias, own, own_bias) in enumerate(ways):
        if isinstance(layer, Recurrent):  # its own bias is for step 0 alone
            input_bias = input_bias + own_bias
            own_bias = values_of(module, "start" + _SUFFIXES[way])
        loops[way][0][...], loops[way][1][...] = own, own_bias
        for matrix, bias in (blocks[way] for blocks in links):
            matrix[...], bias[...] = inputs[: len(matrix)], input_bias
            inputs, input_bias = inputs[len(matrix) :], 0


def _twin(layer: Directed, links: Any) -> tuple[Any, dict[str, Any]]:
    import torch

    if not links:
        raise ValueError(f"{layer!r} has no source, and a torch module needs one")
    if isinstance(layer, Gated) and layer.learn_start:
        raise ValueError(f"{layer!r} has no twin: a torch module holds no initial state")
    settings = {
        "input_size": sum(len(blocks[0][0]) or layer.size for blocks in links),
        "hidden_size": layer.size,
        "num_layers": 1,
        "bidirectional": layer.bidirectional,
    }
    if isinstance(layer, Gated):
        return getattr(torch.nn, layer.cell.name), settings
    activation: Any = layer.activation
    if is_plain(activation, Tanh):
        return torch.nn.RNN, settings | {"nonlinearity": "tanh"}
    if is_plain(activation, ReLU) and np.all(np.asarray(activation.max) >= ReLU().max):
        return torch.nn.RNN, settings | {"nonlinearity": "relu"}
    raise ValueError(f"{layer!r} has no twin: torch.nn.RNN has only tanh, and ReLU without a max")


def _identities(layer: Directed, links: Any) -> np.ndarray:
    return np.tile(np.eye(layer.size), (len(links), layer.gates))
