"""Conjugate gradient for ``(G + shift I) x = -g``. It knows only vectors and operators."""

import math
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from hessianfree.backend import Array, CGState, CGStop, CGVectors, VectorBackend
from hessianfree.objective import Curvature
from hessianfree.optimizers import tuning
from hessianfree.optimizers.convergence import ConvergenceChecks
from hessianfree.optimizers.preconditioners import Preconditioner
from hessianfree.support.cache import RecentlyUsed


class LinearSystem(NamedTuple):
    """The quadratic model ``x·g + x·(G + shift I)x / 2`` over the free weights."""

    curvature: Curvature
    gradient: Array
    shift: float
    free: Array | None
    preconditioner: Preconditioner[Any] | None = None

    def replay_key(self) -> Hashable | None:
        """What a CUDA graph of an iteration freezes; None if there can be none."""
        own = self.preconditioner.replay_key() if self.preconditioner else ()
        if own is None or not self.curvature.recordable:
            return None
        return self.curvature, own, id(self.free)


class Iterate(NamedTuple):
    """CG's solution after an iteration, counted from 0, and the model's value there."""

    iteration: int
    vector: Array
    model_value: float


@cache
def snapshot_iterations(max_iterations: int) -> tuple[int, ...]:
    """Those after which a solve keeps its solution."""
    found, due = [], tuning.SOLVER.first_snapshot
    while due < max_iterations:
        found.append(due)
        due = int(due * tuning.SOLVER.snapshot_spacing)
    return tuple(found)


class ConjugateGradient:
    """A solver for systems of one size. Its vectors stay put, so an iteration is recorded once."""

    def __init__(self, backend: VectorBackend, size: int) -> None:
        self.backend = backend
        self.size = size
        self._solution, self._residual, self._direction, self._product = (
            backend.vector(size) for _ in range(4)
        )
        self._snapshots: list[tuple[Array, Callable[[], None]]] = []
        self._checks = ConvergenceChecks(backend)
        self._allocate_state(capacity=256)

    def solve(
        self, system: LinearSystem, start: Array, max_iterations: int, tolerance: float
    ) -> list[Iterate]:
        """Minimise the model from `start`.

        Returns
        -------
        list of Iterate
            Snapshots at growing intervals, then the final solution. They last until the next solve.
        """
        with np.errstate(all="ignore"):  # overflow ends in a breakdown, which keeps the solution
            self.backend.copy(start, self._solution)
            scalars = self._run(system, max_iterations, tolerance, may_give_up=True)
            if not math.isfinite(scalars[CGState.MODEL]):
                if system.curvature.recover:
                    system.curvature.recover()
                self.backend.fill(self._solution, 0)
                scalars = self._run(system, max_iterations, tolerance, may_give_up=False)
        return self._iterates(scalars, snapshot_iterations(max_iterations))

    def arm(self, shift: float, tolerance: float = 0) -> None:
        """Set the scalars for a new solve. Without a tolerance there is no test of progress."""
        scalars = np.zeros(CGState.MODEL + 1)
        scalars[CGState.SHIFT] = shift
        scalars[CGState.TOLERANCE] = tolerance or -math.inf
        self.backend.upload(scalars, self._state[: len(scalars)])

    def first_direction(self, system: LinearSystem) -> Array:
        """The preconditioned residual at zero, which one iteration only scales."""
        self.backend.combine(-1, system.gradient, 0, system.gradient, self._residual)
        return _precondition(self.backend, system, self._vectors(system))

    def solve_from_zero(self, system: LinearSystem, iterations: int) -> Array:
        """The solution after some iterations, once armed. It never waits for the device."""
        backend, vectors = self.backend, self._vectors(system)
        backend.combine(-1, system.gradient, 0, system.gradient, self._residual)
        backend.fill(self._solution, 0)
        _aim(backend, system, vectors, self._state)
        for remaining in reversed(range(iterations)):
            if backend.is_known_set(self._state[CGState.STOP :]):
                break
            if remaining:
                _iterate(backend, system, vectors, self._state)
            else:  # no direction is needed after the last
                system.curvature.apply(vectors.direction, vectors.product)
                backend.cg_advance(vectors, self._state)
        return self._solution

    def curvature_along(self, system: LinearSystem, x: Array) -> float:
        """``x·(G + shift I)x``, from one product."""
        system.curvature.apply(x, self._product)
        return self.backend.inner(x, self._product) + system.shift * self.backend.inner(x, x)

    def model_value(self, system: LinearSystem, x: Array) -> float:
        """The model's value at `x`, from one product."""
        return self.backend.inner(x, system.gradient) + self.curvature_along(system, x) / 2

    def _run(
        self, system: LinearSystem, max_iterations: int, tolerance: float, may_give_up: bool
    ) -> np.ndarray:
        """Iterate from the solution as it stands, and return the scalars."""
        backend, checks = self.backend, self._checks
        self.arm(system.shift, tolerance)
        backend.copy(system.gradient, self._direction)  # where a replay finds it
        run = self._runner(system)
        checks.restart(queues=system.replay_key() is not None)
        # A device need not be waited for: if the start has overflowed, the first iteration breaks
        # down. But NaN must not reach a preconditioner, which could not recover from it.
        if may_give_up and (system.preconditioner is not None or not checks.queues):
            run(_measure_start)
            scalars = backend.download(self._state)
            if not math.isfinite(scalars[CGState.MODEL]):
                return scalars
            run(_aim)
        else:
            run(_measure_start, _aim)

        done, due = 0, snapshot_iterations(max_iterations)
        for index, end in enumerate([*(iteration + 1 for iteration in due), max_iterations]):
            while done < end:
                if done == self._capacity:
                    self._grow_state()
                    run = self._runner(system)
                count = checks.stretch(min(end, self._capacity) - done)
                run(*[_iterate] * count)
                done += count
                if done == end and index < len(due):
                    self._take_snapshot(index)
                if checks.finds_set(self._stop, count):
                    return backend.download(self._state)
        return backend.download(self._state)

    def _vectors(self, system: LinearSystem) -> CGVectors:
        return CGVectors(
            self._solution, self._residual, self._direction, self._product, system.free
        )

    def _runner(self, system: LinearSystem) -> Callable[..., None]:
        """A function that takes some steps on a system, as one CUDA graph if there can be one."""
        system = system._replace(gradient=None)  # which a graph would only keep alive
        take = partial(_take, (self.backend, system, self._vectors(system), self._state))
        if (key := system.replay_key()) is None:
            return take
        replays = self._replays.get(key, dict)

        def replay(*steps: Callable[..., None]) -> None:
            if steps not in replays:
                replays[steps] = self.backend.record(partial(take, *steps))
            replays[steps]()

        return replay

    def _take_snapshot(self, index: int) -> None:
        if index == len(self._snapshots):
            vector = self.backend.vector(self.size)
            copy = partial(self.backend.copy, self._solution, vector)
            self._snapshots.append((vector, self.backend.record(copy)))
        self._snapshots[index][1]()

    def _iterates(self, scalars: np.ndarray, due: tuple[int, ...]) -> list[Iterate]:
        last = int(scalars[CGState.ITERATIONS]) - 1
        model = scalars[CGState.MODEL + 1 :]
        # The host may have queued iterations, and snapshots, beyond the one that stopped.
        latest = last if scalars[CGState.STOP] in (CGStop.RUNNING, CGStop.SLOW) else last - 1
        snapshots = zip(due, self._snapshots, strict=False)
        return [
            *(Iterate(i, vector, float(model[i])) for i, (vector, _) in snapshots if i <= latest),
            Iterate(last, self._solution, float(model[last])),
        ]

    def _allocate_state(self, capacity: int) -> None:
        self._capacity = capacity
        self._state = self.backend.vector(CGState.MODEL + 1 + capacity, np.float64)
        self._stop = self._state[CGState.STOP : CGState.STOP + 1]
        # For each of an epoch's two sizes of batch.
        self._replays: RecentlyUsed[dict[Hashable, Callable[[], None]]] = RecentlyUsed(2)

    def _grow_state(self) -> None:
        scalars = self.backend.download(self._state)
        self._allocate_state(4 * self._capacity)
        self.backend.upload(scalars, self._state[: len(scalars)])


def _take(arguments: tuple[Any, ...], *steps: Callable[..., None]) -> None:
    for step in steps:
        step(*arguments)


def _measure_start(
    backend: VectorBackend, system: LinearSystem, vectors: CGVectors, state: Array
) -> None:
    if system.free is not None:
        backend.multiply(vectors.solution, system.free, vectors.solution)
    system.curvature.apply(vectors.solution, vectors.product)
    backend.cg_begin(vectors, vectors.direction, state)


def _aim(backend: VectorBackend, system: LinearSystem, vectors: CGVectors, state: Array) -> None:
    """Take the first direction from the residual."""
    backend.copy(_precondition(backend, system, vectors), vectors.direction)
    backend.dot(vectors.residual, vectors.direction, state[CGState.ALIGNMENT :][:1])


def _iterate(
    backend: VectorBackend, system: LinearSystem, vectors: CGVectors, state: Array
) -> None:
    system.curvature.apply(vectors.direction, vectors.product)
    if system.preconditioner is None:
        backend.cg_advance_and_conjugate(vectors, state)
        return
    backend.cg_advance(vectors, state)
    preconditioned = _precondition(backend, system, vectors)
    backend.dot(vectors.residual, preconditioned, state[CGState.ALIGNMENT :][:1])
    backend.cg_conjugate(preconditioned, vectors.direction, state)


def _precondition(backend: VectorBackend, system: LinearSystem, vectors: CGVectors) -> Array:
    """The preconditioned residual. It takes the place of the product, which has been used."""
    if system.preconditioner is None:
        return vectors.residual
    system.preconditioner.apply(vectors.residual, vectors.product)
    if system.free is not None:
        backend.multiply(vectors.product, system.free, vectors.product)
    return vectors.product
