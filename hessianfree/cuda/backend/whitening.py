"""The launches of ``cuda_src/whitening.cu``."""

from hessianfree.backend import Array
from hessianfree.backend.whitening import Adaptation, Limits
from hessianfree.cuda.backend.runtime import GpuRuntime


class GpuWhitening(GpuRuntime):
    """Its scalars stay on the device, so that a whole update is one graph."""

    def divide_by_rms(self, x: Array, rate: float, state: Array, out: Array) -> None:
        self._pointwise("divide_by_rms", out, x=x, rate=rate, state=state, out=out)

    def whitening_change(
        self,
        root: Array,
        factor: Array,
        gram: Array,
        norms: Array,
        samples: int,
        how: Adaptation,
        copy: Array,
    ) -> None:
        matrices = {"root": root, "factor": factor, "gram": gram, "copy": copy}
        numbers = {"norms": norms, "samples": samples, **how._asdict()}
        self._pointwise("whitening_change", gram, **matrices, **numbers)

    def add_momentum(
        self,
        x: Array,
        state: Array,
        limits: Limits,
        how: Array,
        scale: float,
        mean: Array,
        out: Array,
    ) -> None:
        numbers = {
            "state": state,
            "most_norm": limits.norm,
            "most_gram": limits.gram,
            "scale": scale,
            "how": how,
        }
        self._pointwise("add_momentum", out, x=x, mean=mean, out=out, **numbers)
