"""K-FAC as a preconditioner: when its factors are sampled, and when they are inverted."""

from collections.abc import Hashable
from typing import Any

from hessianfree.backend import Array, Backend, Precision
from hessianfree.curvature.kfac import KFACFactors, KFACSettings
from hessianfree.curvature.kfac_inverse import KFACInverse
from hessianfree.nn.parameters import Block
from hessianfree.objective import Objective
from hessianfree.optimizers.preconditioners.base import Point, Preconditioner
from hessianfree.support.cache import RecentlyUsed


class Kronecker(Preconditioner[Objective]):
    """The damped inverse of running averages of the factors."""

    def __init__(self, backend: Backend, size: int, settings: KFACSettings | None = None) -> None:
        super().__init__(backend, size)
        self._factors = KFACFactors(backend, settings or KFACSettings())
        self._inverses: RecentlyUsed[KFACInverse] = RecentlyUsed(1)
        self._precision = Precision.FULL
        self._updates = 0  # since the averages began
        self._age = 0  # of the inverse, in updates

    @property
    def _inverse(self) -> KFACInverse:
        factors = self._factors
        return self._inverses.get(id(factors.layers), lambda: KFACInverse(factors, self.size))

    def fit(self, point: Point[Objective], shift: float) -> None:
        if not self._factors.weight or (point.period == 1 and point.is_typical):
            self._sample(point)
            self._start_inverting(point, shift)
            self._inverse.finish()
        self._precision = Precision.FULL if point.precision is Precision.FULL else Precision.TF32

    def look_ahead(self, point: Point[Objective], shift: float, succeeded: bool) -> None:
        self._updates += 1
        self._age += 1
        if point.period == 1:
            return
        self._inverse.finish()
        settings = self._factors.settings
        due = self._age >= min(point.period, 1 + self._updates // settings.ramp) or not succeeded
        rows = point.objective.count * point.worth * point.period
        if due or rows <= settings.steady_half_life / 2:
            self._sample(point)
        if due:
            self._start_inverting(point, shift)
            if not succeeded or self._updates < settings.ramp:
                self._inverse.finish()

    def apply(self, residual: Array, out: Array) -> None:
        self._inverse.apply(residual, out, self._precision)

    def dry_run(self, objective: Objective, precision: Precision, residuals: int) -> object:
        super().dry_run(objective, precision, residuals)
        samplers, self._factors.samplers = self._factors.samplers, RecentlyUsed(2)
        return samplers

    def replay_key(self) -> Hashable:
        return self._inverse, self._precision

    def state_dict(self) -> dict[str, Any]:
        factors = self._factors
        if not factors.layers:
            return {}
        if self._inverse.is_pending:
            factors.backend.await_background()
        return {
            "blocks": [[list(block) for block in blocks] for blocks in factors.layers],
            "counts": [factors.weight, self._updates, self._age, self._inverse.is_pending],
            "arrays": [self.backend.download(array) for array in self._inverse.arrays()],
        } | ({"nested": factors.nested} if factors.nested else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            layout = [tuple(Block(*block) for block in blocks) for blocks in state["blocks"]]
            self._factors.allocate(layout, list(state.get("nested", [])))
            inverse = self._inverse
            self._factors.weight, self._updates, self._age, inverse.is_pending = state["counts"]
            for values, array in zip(state["arrays"], inverse.arrays(), strict=True):
                self.backend.upload(values, array)

    def _sample(self, point: Point[Objective]) -> None:
        factors, settings = self._factors, self._factors.settings
        if factors.weight:
            self._inverse.finish()  # it reads the factors
        half_life = settings.half_life if point.period == 1 else settings.steady_half_life
        factors.sample(point.objective, point.precision, point.number, point.worth, half_life)

    def _start_inverting(self, point: Point[Objective], shift: float) -> None:
        self._inverse.start(point.objective, point.precision, point.with_ridge(shift))
        self._age = 0
