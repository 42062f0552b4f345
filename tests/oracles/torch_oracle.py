"""A net's loss and its dense Gauss-Newton matrix, written independently in PyTorch."""

import torch
from torch.nn import functional

from tests.internals import model_of


def soft_lif(f, z):
    current = f.sigma * functional.softplus(z / f.sigma, threshold=50)
    return f.amp / (f.tau_ref + f.tau_rc * torch.log1p(1 / current))


FORMULAS = {
    "x * tanh(log(1 + exp(x)))": functional.mish,
    "log(cosh(y - t))": lambda y, t: (y - t).cosh().log(),
}
NONLINEARITIES = {
    "Linear": lambda f, z: z,
    "Tanh": lambda f, z: z.tanh(),
    "Logistic": lambda f, z: z.sigmoid(),
    "ReLU": lambda f, z: z.clamp(0, f.max),
    "Gaussian": lambda f, z: (-z * z).exp(),
    "SoftLIF": soft_lif,
    "Softmax": lambda f, z: z.softmax(-1),
    "LogSoftmax": lambda f, z: z.log_softmax(-1),
    "Formula": lambda f, z: FORMULAS[f.expression](z),
    "Sine": lambda f, z: z.sin(),
    "RunningSum": lambda f, z: z.tanh().cumsum(-1) / 2,
}


def apply(f, z, memory):
    """A nonlinearity's output and next state."""
    match type(f).__name__:
        case "Continuous":
            memory = memory + torch.tensor(f.coeff) * (z - memory)
            return apply(f.base, memory, None)[0], memory
        case "Smoother":
            memory = z.sin() + 0.7 * memory.tanh()
            return memory + memory**2 / 8, memory
        case "Mixer":
            memory = z.tanh().cumsum(-1) / 2 + memory.roll(1, -1) / 2
            return memory + memory.roll(-1, -1) / 4, memory
        case name:
            return NONLINEARITIES[name](f, z), memory


def state_space(net, weights, layer, drive, state):
    """The output and the next state."""
    (by_state, a), (by_hidden, b), (_, first) = (
        net.get_weights(weights, (layer, layer, *k)) for k in [(), (1,), (2,)]
    )
    total = drive + (first if state is None else state) @ by_state + a
    z, is_tanh = total[:, len(b) :], model_of(net).layers[layer].hidden_activation == "tanh"
    results = total[:, : len(b)] + (z.tanh() if is_tanh else (z * z + 0.1).sqrt()) @ by_hidden + b
    return results[:, len(first) :], results[:, : len(first)]


def step(net, weights, x, past):
    """One step through all layers: the sites, and what the next step needs."""
    previous, memories = past or (None, [x.new_zeros(len(x), size) for size in net.shape])
    outputs, next_memories = [], []
    for post, f in enumerate(net.layers):
        z = x if post == 0 else x.new_zeros(len(x), 1 if net.back_conns[post] else net.shape[post])
        for pre in net.back_conns[post]:
            matrix, bias = net.get_weights(weights, (pre, post))
            z = z + outputs[pre] @ matrix + bias
        if (post, post, 2) in net.offsets:
            z, state = state_space(net, weights, post, z, past and memories[post])
            outputs.append(z), next_memories.append(state)
            continue
        if loop := net.get_weights(weights, (post, post)):
            z = z + (loop[1] if previous is None else previous[post] @ loop[0])
        output, memory = apply(f, z, memories[post])
        outputs.append(output), next_memories.append(memory)
    return [*outputs, z], (outputs, next_memories)


def forward(net, weights, inputs):
    """Every layer's output, and then the last layer's logits."""
    if inputs.ndim == 2:
        return step(net, weights, inputs, None)[0]
    steps = inputs.shape[1]
    n, k = net.truncation or (steps, steps)
    ends = [*range(n - 1, steps, n), steps - 1]

    def sites_at(time):
        """Computed from step 0, with the weights frozen before the first window that holds it."""
        start = next((end - k + 1 for end in ends if end - k < time <= end), steps)
        past = None
        for t in range(time + 1):
            sites, past = step(net, weights if t >= start else weights.detach(), inputs[:, t], past)
        return sites

    return [torch.stack(site, 1) for site in zip(*map(sites_at, range(steps)), strict=True)]


def loss_of(net, loss, sites, targets, anchors):
    *outputs, logits = sites
    name, last = type(loss).__name__, type(net.layers[-1]).__name__
    known, t, y = ~targets.isnan(), targets.nan_to_num(), outputs[-1]
    if name == "LossSet":
        return sum(loss_of(net, each, sites, targets, anchors) for each in loss.set)
    if name in ("SparseL1", "SparseL2", "StructuralDamping"):
        layers = range(1, len(outputs) - 1) if isinstance(loss.layers, slice) else loss.layers
        centres = anchors[:-1] if name == "StructuralDamping" else [loss.target] * len(outputs)
        gaps = [outputs[i] - centres[i] for i in layers]
        return loss.weight * sum((g.abs() if name == "SparseL1" else g * g / 2).sum() for g in gaps)
    if name == "CrossEntropy":
        return -(t * (logits.log_softmax(-1) if last == "Softmax" else y.log())).sum()
    if name == "NegativeLogLikelihood":  # log_softmax leaves its own outputs as they are
        return -(t * (logits if last == "LogSoftmax" else y).log_softmax(-1)).sum()
    if name == "Formula":
        return (known * FORMULAS[loss.expression](y, t)).sum()
    if name == "BinaryCrossEntropy" and last == "Logistic":
        return functional.binary_cross_entropy_with_logits(logits, t, known * 1.0, reduction="sum")
    if name == "BinaryCrossEntropy":
        return -(known * (t * y.log() + (1 - t) * (1 - y).log())).sum()
    return (known * ((y - t).cosh().log() if name == "LogCosh" else (y - t) ** 2 / 2)).sum()


def oracle(net, inputs, targets):
    """The loss, the gradient and the matrix JᵀHJ."""
    weights, inputs, targets = (torch.tensor(x).double() for x in (net.W, inputs, targets))
    anchors = forward(net, weights, inputs)

    def flat_sites(weights):
        return torch.cat([site.flatten() for site in forward(net, weights, inputs)])

    def mean_loss(flat):
        pieces = flat.split([site.numel() for site in anchors])
        sites = [piece.view(site.shape) for piece, site in zip(pieces, anchors, strict=True)]
        return loss_of(net, net.loss, sites, targets, anchors) / len(inputs)

    at = flat_sites(weights)
    jacobian = torch.func.jacrev(flat_sites)(weights)
    gradient = torch.func.grad(mean_loss)(at) @ jacobian
    hessian = torch.func.jacrev(torch.func.grad(mean_loss))(at)
    return mean_loss(at).item(), gradient.numpy(), (jacobian.T @ hessian @ jacobian).numpy()
