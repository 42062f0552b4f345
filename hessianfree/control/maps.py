"""The functions that a plant is made of. Each takes some matrices, and every row by itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hessianfree.backend import Array, Backend
from hessianfree.backend.memory import Dry
from hessianfree.control import differences

#: ``evaluate(arguments, out)``.
Evaluate: TypeAlias = Callable[[Sequence[Array], Array], None]


class Point(NamedTuple):
    """Where a map is differentiated. The arrays stay put, while their values change."""

    arguments: Sequence[Array]
    values: Array
    #: To fill for each of the first arguments. A row holds that row's Jacobian, flattened.
    jacobians: Sequence[Array]


class Map(ABC):
    """A function with `size` results in each row."""

    size: int
    #: Whether it calls nothing but primitives.
    is_recordable = True
    is_smooth = True

    @abstractmethod
    def __call__(self, *arguments: np.ndarray) -> np.ndarray:
        """The values, on the host."""

    @abstractmethod
    def evaluator(self, backend: Backend, rows: int) -> Evaluate:
        """Allocate what evaluating so many rows needs."""

    @abstractmethod
    def differentiator(self, backend: Backend, point: Point) -> Callable[[], None]:
        """Allocate what differentiating needs, and return the work that does it."""


class MatrixMap(Map):
    """The sum of each argument times its matrix. None stands for zeros."""

    def __init__(self, *matrices: np.ndarray | None) -> None:
        self._matrices = {i: matrix for i, matrix in enumerate(matrices) if matrix is not None}
        self.size = next(iter(self._matrices.values())).shape[1]

    def __call__(self, *arguments: np.ndarray) -> np.ndarray:
        return np.sum([arguments[i] @ matrix for i, matrix in self._matrices.items()], axis=0)

    def evaluator(self, backend: Backend, rows: int) -> Evaluate:
        matrices = [(i, _uploaded(backend, matrix)) for i, matrix in self._matrices.items()]

        def evaluate(arguments: Sequence[Array], out: Array) -> None:
            for place, (index, matrix) in enumerate(matrices):
                backend.matmul(arguments[index], matrix, out, increment=place > 0)

        return evaluate

    def differentiator(self, backend: Backend, point: Point) -> Callable[[], None]:
        for index, out in enumerate(point.jacobians):
            if index in self._matrices:
                backend.iadd(out, _uploaded(backend, self._matrices[index].T.ravel()))
        return _do_nothing


@lru_cache(maxsize=64)
def side_by_side(*widths: int) -> MatrixMap:
    """The map that joins its first arguments, which have these widths."""
    return MatrixMap(*np.split(np.eye(sum(widths)), np.cumsum(widths[:-1], dtype=int)))


class HostMap(Map):
    """One that NumPy computes, in float64."""

    @abstractmethod
    def jacobians(
        self, arguments: Sequence[np.ndarray], values: np.ndarray, varying: int
    ) -> list[np.ndarray]:
        """Those by so many of the first arguments, where a rollout has found these values."""

    def evaluator(self, backend: Backend, rows: int) -> Evaluate:
        def evaluate(arguments: Sequence[Array], out: Array) -> None:
            backend.upload(self(*_on_host(backend, arguments)), out)

        return _do_nothing if isinstance(backend, Dry) else evaluate

    def differentiator(self, backend: Backend, point: Point) -> Callable[[], None]:
        return _do_nothing if isinstance(backend, Dry) else partial(self._fill, backend, point)

    def _fill(self, backend: Backend, point: Point) -> None:
        arguments, values = _on_host(backend, point.arguments), backend.download(point.values)
        found = self.jacobians(arguments, values, len(point.jacobians))
        for jacobian, out in zip(found, point.jacobians, strict=True):
            backend.upload(jacobian.reshape(out.shape), out)


class FunctionMap(HostMap):
    """A user's function, which errors call `name`. It is differentiated by finite differences."""

    is_recordable = is_smooth = False

    def __init__(self, name: str, function: Callable[..., Any], size: int = 0) -> None:
        self.name, self.size, self._function = name, size, function

    def __call__(self, *arguments: np.ndarray) -> np.ndarray:
        rows = len(arguments[0])
        try:
            result = self._function(*(np.array(each, float) for each in arguments))
        except Exception as error:
            shapes = " and ".join(str(each.shape) for each in arguments)
            error.add_note(
                f"The plant's {self.name} was given arrays of shape {shapes}. It must take any "
                "number of rows: give it whatever differs between starts in signals="
            )
            raise
        if isinstance(result, list | tuple):
            result = np.column_stack([np.full(rows, x) if np.ndim(x) == 0 else x for x in result])
        values = np.asarray(result)
        values = values[:, None] if values.ndim == 1 else values
        if values.ndim != 2 or values.shape != (rows, self.size or values.shape[1]):
            raise ValueError(
                f"the plant's {self.name} must return shape ({rows}, {self.size or 'columns'}) "
                f"for {rows} rows, or a tuple of those columns, not shape {np.shape(result)}"
            )
        if values.dtype.kind not in "biuf":
            raise TypeError(f"the plant's {self.name} must return real numbers, not {values.dtype}")
        return values if values.dtype.kind == "f" else values.astype(float)

    def jacobians(
        self, arguments: Sequence[np.ndarray], values: np.ndarray, varying: int
    ) -> list[np.ndarray]:
        centre = self(*arguments)
        rounding = np.sqrt(max(np.finfo(each.dtype).eps for each in (values, centre)))
        if (abs(centre - values) > rounding * abs(centre).max()).any():
            raise ValueError(
                f"the plant's {self.name} gave other results when it was called again, with the "
                "rows of all steps together. Each row of its result must depend only on that row "
                "of its arguments: put memory in the state, and noise or the time in signals="
            )
        return [differences.jacobian(self, arguments, centre, index) for index in range(varying)]


def _on_host(backend: Backend, arrays: Sequence[Array]) -> list[np.ndarray]:
    return [np.asarray(x if backend.is_host else backend.download(x), float) for x in arrays]


def _uploaded(backend: Backend, values: np.ndarray) -> Array:
    return backend.to_device(np.ascontiguousarray(values, backend.dtype))


def _do_nothing(*arguments: Any) -> None:
    pass
