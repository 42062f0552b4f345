"""A net of recurrent layers, run through the modules of torch.nn, a sequence at a time."""

import numpy as np
import torch

from hessianfree import nn
from tests.internals import model_of

POINTWISE = {"Linear": lambda z: z, "Tanh": torch.tanh, "Logistic": torch.sigmoid}


def parameters(net, weights, index):
    """A layer's weights under torch's names, and the blocks of its loop."""
    layer, named, loops = model_of(net).layers[index], {}, []
    for way, suffix in enumerate(["_l0", "_l0_reverse"][: 1 + layer.bidirectional]):
        links = [
            net.get_weights(weights, (pre, index, way)[: 2 + way]) for pre in net.back_conns[index]
        ]
        loops.append(net.get_weights(weights, (index, index, way)[: 2 + way]))
        identity = torch.eye(layer.size).double().repeat(1, loops[-1][0].shape[1] // layer.size)
        matrices = [identity if layer.skip_input else matrix for matrix, _ in links]
        named["weight_ih" + suffix] = torch.cat(matrices).T
        named["bias_ih" + suffix] = sum(bias for _, bias in links)
        named["weight_hh" + suffix] = loops[-1][0].T
        named["bias_hh" + suffix] = loops[-1][1] * (not isinstance(layer, nn.Recurrent))
    return named, loops


def run_layer(net, weights, index, x, start):
    layer = model_of(net).layers[index]
    named, loops = parameters(net, weights, index)
    options = {"bidirectional": layer.bidirectional, "dtype": torch.float64}
    if isinstance(layer, nn.Recurrent):
        module = torch.nn.RNN(
            x.shape[1], layer.size, nonlinearity=type(layer.activation).__name__.lower(), **options
        )
        if start is None:  # the output that the bias of step 0 stands for
            start = torch.stack([torch.linalg.solve(matrix.T, bias) for matrix, bias in loops])
    else:
        module = getattr(torch.nn, type(layer).__name__)(x.shape[1], layer.size, **options)
    return torch.func.functional_call(module, named, (x, start))


def run(net, weights, x, starts=None, masks=None):
    """For one sequence: every layer's output, and the modules' final states by layer."""
    outputs, ends = [x], {}
    for index, layer in list(enumerate(model_of(net).layers))[1:]:
        sources = [outputs[pre] for pre in net.back_conns[index]]
        if layer.recurs:
            start = (starts or {}).get(index)
            output, ends[index] = run_layer(net, weights, index, torch.cat(sources, 1), start)
        elif isinstance(layer, nn.Dropout):
            output = sources[0] * torch.tensor(masks[index][: len(x)])
        else:
            pairs = [net.get_weights(weights, (pre, index)) for pre in net.back_conns[index]]
            z = sum(source @ w + b for source, (w, b) in zip(sources, pairs, strict=True))
            output = POINTWISE[type(layer.activation).__name__](z)
        outputs.append(output)
    return outputs, ends


def run_truncated(net, weights, x):
    """Each window runs from a state that the weights cannot move, and keeps its new steps."""
    period, length = net.truncation
    parts = []
    for new in range(0, len(x), period):
        stop = min(new + period, len(x))
        first = max(stop - length, 0)
        starts = run(net, weights.detach(), x[:first])[1] if first else None
        parts.append([y[new - first :] for y in run(net, weights, x[first:stop], starts)[0]])
    return [torch.cat(pieces) for pieces in zip(*parts, strict=True)]


def rows_of(net, weights, inputs, layer, masks):
    """A layer's outputs, one sequence below another."""
    sequences = [torch.tensor(x) for x in inputs]
    if net.truncation:
        return torch.cat([run_truncated(net, weights, x)[layer] for x in sequences])
    pairs = zip(sequences, masks, strict=True)
    return torch.cat([run(net, weights, x, masks=own)[0][layer] for x, own in pairs])


def derivatives(net, inputs, v, layer, masks):
    """A layer's outputs, their tangent, and the function that pulls a cotangent back."""
    weights = torch.tensor(net.W, requires_grad=True)
    rows = rows_of(net, weights, inputs, layer, masks)
    cotangent = torch.zeros_like(rows, requires_grad=True)
    (pulled,) = torch.autograd.grad(rows, weights, cotangent, create_graph=True)
    (tangent,) = torch.autograd.grad(pulled, cotangent, torch.tensor(v), retain_graph=True)

    def pull_back(u):
        return torch.autograd.grad(rows, weights, torch.tensor(np.array(u)), retain_graph=True)[
            0
        ].numpy()

    return rows.detach().numpy(), tangent.numpy(), pull_back
