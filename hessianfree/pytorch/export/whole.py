"""Putting the modules of the layers together, between an estimator's scalings."""

from typing import Any

import numpy as np
import torch
from torch.nn import Module

from hessianfree.ffnet import FFNet
from hessianfree.pytorch.export import modules, sequences
from hessianfree.pytorch.export.layers import chained, layer_module
from hessianfree.support.overrides import is_overridden
from hessianfree.support.pipeline import Pipeline


def whole_module(model: Any) -> Module:
    """The module of a net or a fitted estimator, in evaluation mode."""
    if isinstance(model, FFNet):
        module = _of_net(model)
    elif hasattr(model, "_pipeline"):
        _require_own_methods(model)
        module = _of_pipeline(model._pipeline())
    else:
        raise TypeError(
            f"to_torch takes one of hessianfree's nets or estimators, not a {type(model).__name__}"
        )
    if not any(isinstance(each, sequences.Looping) for each in module.modules()):
        # Tracing leaves only PyTorch's own classes, so that a pickle needs nothing else.
        module = torch.fx.symbolic_trace(module)
    return module.eval()


def _of_net(net: FFNet) -> Module:
    for name in "forward", "predict":
        if is_overridden(net, name):
            raise _refusal(net, name)
    with net._learner.lock.taken():
        model, weights = net._learner.current_model(), net.W.copy()
    layers = [layer_module(model, index, weights) for index in range(len(model.layers))]
    return modules.Graph(layers, model.sources)


def _of_pipeline(pipeline: Pipeline) -> Module:
    def units(scaling: Any) -> dict[str, torch.Tensor]:
        mean, scale = (torch.tensor(np.asarray(x, pipeline.net.dtype)) for x in scaling[:2])
        return {"mean": mean, "scale": scale}

    forms = {"vector": torch.nn.Flatten(-2), "two classes": modules.TwoClasses()}
    return chained(
        modules.Standardise(**units(pipeline.inputs)),
        sequences.Delay(pipeline.delays) if any(pipeline.delays) else torch.nn.Identity(),
        _of_net(pipeline.net),
        modules.Restore(**units(pipeline.outputs)),
        forms.get(pipeline.form, torch.nn.Identity()),
    )


def _require_own_methods(estimator: Any) -> None:
    for name in "predict", "predict_proba", "simulate":
        method = getattr(estimator, name, None)
        if method and not getattr(method, "__module__", "").startswith("hessianfree."):
            raise _refusal(estimator, name)


def _refusal(model: Any, method: str) -> TypeError:
    return TypeError(
        f"{type(model).__name__} replaces {method} with code of your own, which cannot become a "
        "module"
    )
