"""A whole net or estimator as a module of PyTorch, which the other files here import."""

from typing import Any

from hessianfree.pytorch.weights import layer_to_torch
from hessianfree.support import extras


def to_torch(net: Any, index: int | None = None) -> Any:
    """Build a PyTorch module from a whole model, or from one layer, with a copy of the weights.

    Parameters
    ----------
    net : FFNet, RNNet or a fitted estimator
    index : int, optional
        Of a net's layer that has weights. The input layer is 0, and the last is also -1.

    Returns
    -------
    torch.nn.Module
        On the CPU, in the model's dtype. That of a whole model is in evaluation mode, and computes
        ``predict``, or a classifier's ``predict_proba``. That of a `Dense` or `Conv` layer leaves
        the nonlinearity to you.

    Raises
    ------
    TypeError
        If the model has a layer, a nonlinearity or a forward pass of your own.

    Notes
    -----
    A whole model's module takes a tensor of shape (batch, features), (batch, channels, height,
    width) or (batch, steps, features), and can be trained further.

    A `Dense` or `Conv` layer must have one source. A recurrent layer's module is ``batch_first``,
    and takes the sources side by side; for ``skip_input``, its input matrix is a stack of
    identities. Unless the bias that `nn.Recurrent` has for step 0 is zero, its module is a subclass
    of ``RNN`` that holds it as ``start_l0``.
    """
    if index is not None:
        return layer_to_torch(net, index)
    extras.require("torch", "to_torch")
    from hessianfree.pytorch.export.whole import whole_module

    return whole_module(net)
