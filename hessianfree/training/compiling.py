"""Starting on the kernels that a new net will launch, while the host does other things."""

import numpy as np

from hessianfree.cuda.driver import device, sources
from hessianfree.nn.gated import Gated
from hessianfree.nn.mixed_scale import MixedScaleDense
from hessianfree.nn.model import Model


def compile_ahead(model: Model, dtype: np.dtype) -> None:
    """A wrong guess costs only time: whatever is launched is compiled then."""
    layers = model.layers
    needs = {  # the slowest first
        sources.GATES: any(isinstance(x, Gated) for x in layers),
        sources.SCANS: any(x.remembers and not isinstance(x, Gated) for x in layers),
        sources.CORE: True,
        sources.IMAGES: any(shape.image for shape in model.shapes),
        sources.MIXED_SCALE: any(isinstance(x, MixedScaleDense) for x in layers),
    }
    device.expect([unit for unit, is_needed in needs.items() if is_needed], dtype)
