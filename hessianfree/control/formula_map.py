"""A plant's function from formulas.

On the host NumPy computes it. Elsewhere each operation is a primitive on a column, so that all
plants share a few small kernels, and a CUDA graph can hold a whole rollout.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from hessianfree.backend import Activation, Array, Backend, Penalty
from hessianfree.control.maps import Evaluate, HostMap, Point
from hessianfree.formulas.cuda import cuda_source
from hessianfree.formulas.evaluation import Function
from hessianfree.formulas.graph import Graph, Step
from hessianfree.formulas.systems import Columns, System, translate_system


@dataclass(frozen=True)
class FormulaMap(HostMap):
    """The fields are the arguments of `translate_system`. Each group of names is one matrix."""

    texts: tuple[str, ...]
    groups: tuple[tuple[str, ...], ...]
    varying: int
    definitions: tuple[tuple[str, str], ...]

    def __post_init__(self) -> None:
        is_smooth = all(step.operation != "if_negative" for step in self._system.values.steps)
        vars(self).update(size=len(self.texts), is_smooth=is_smooth)

    def __call__(self, *arguments: np.ndarray) -> np.ndarray:
        return self._system.values(np.concatenate(arguments, axis=1))

    def jacobians(
        self, arguments: Sequence[np.ndarray], values: np.ndarray, varying: int
    ) -> list[np.ndarray]:
        variables = np.concatenate(arguments, axis=1)
        return [jacobian(variables) for jacobian in self._system.jacobians]

    def evaluator(self, backend: Backend, rows: int) -> Evaluate:
        if backend.is_host:
            return super().evaluator(backend, rows)
        return ColumnProgram(backend, self._system.values, rows, is_derivative=False)

    def differentiator(self, backend: Backend, point: Point) -> Callable[[], None]:
        if backend.is_host:
            return super().differentiator(backend, point)
        rows, jacobians = point.values.shape[0], self._system.jacobians
        programs = [ColumnProgram(backend, each, rows, is_derivative=True) for each in jacobians]

        def differentiate() -> None:
            for program, out in zip(programs, point.jacobians, strict=True):
                program(point.arguments, out)

        return differentiate

    def __reduce__(self) -> tuple[Any, ...]:
        return FormulaMap, (self.texts, self.groups, self.varying, self.definitions)

    @cached_property
    def _system(self) -> System:
        return translate_system(self.texts, self.groups, self.varying, self.definitions)


class ColumnProgram:
    """Computes `columns` with a backend's primitives, for matrices of so many rows."""

    def __init__(self, backend: Backend, columns: Columns, rows: int, is_derivative: bool) -> None:
        self._backend, self._columns, self._is_derivative = backend, columns, is_derivative
        self._arrays: dict[Step, Array] = {}
        last_readers = {operand: step for step in columns.steps for operand in step.operands}
        spare: list[Array] = []
        for step in columns.steps:
            if step.operation == "variable":
                continue
            is_reused = spare and step.operands
            self._arrays[step] = spare.pop() if is_reused else backend.vector(rows).reshape(rows, 1)
            if step.constant is not None:
                backend.fill(self._arrays[step], step.constant)
            spare += [
                self._arrays[each]
                for each in dict.fromkeys(step.operands)
                if each.operands and last_readers[each] is step and each not in columns.results
            ]

    def __call__(self, arguments: Sequence[Array], out: Array) -> None:
        variables = [each[:, i : i + 1] for each in arguments for i in range(each.shape[1])]
        arrays = dict(self._arrays)
        for step in self._columns.steps:
            if step.operation == "variable":
                arrays[step] = variables[int(step.value)]
            elif step.operands:
                self._take(step, [arrays[each] for each in step.operands], arrays[step])
        for index, result in enumerate(self._columns.results):
            self._backend.copy(arrays[result], out[:, index : index + 1])

    def _take(self, step: Step, operands: list[Array], out: Array) -> None:
        backend, a, b = self._backend, operands[0], operands[-1]
        first, last = step.operands[0].constant, step.operands[-1].constant
        match step.operation:
            case "add" | "subtract":
                backend.combine(1, a, 1 if step.operation == "add" else -1, b, out)
            case "divide" if last is not None:
                backend.combine(1 / last, a, 0, b, out)
            case "multiply" | "divide" if self._is_derivative and first is None:
                # Its kernel knows that 0 times infinity is 0, as in the slope of sqrt(max(x, 0)).
                backend.fill(out, 0)
                backend.add_penalty_gradient(_of_two(step.operation), a, b, 1, out)
            case "multiply":
                backend.multiply(a, b, out)
            case "divide":
                backend.activate(_of_one("power", -1), b, None, out, None)
                backend.multiply(a, out, out)
            case "if_negative":
                backend.combine(0, a, 0, a, out)  # a test that is NaN stays so
                for side, values in zip(("if_so", "if_not"), operands[1:], strict=True):
                    backend.add_penalty_gradient(_of_two(side), values, a, 1, out)
            case "power":
                backend.activate(_of_one("power", last), a, None, out, None)
            case _:
                backend.activate(_of_one(step.operation), a, None, out, None)


@cache
def _of_one(operation: str, *constants: float) -> Activation:
    """An operation on one column, as a nonlinearity."""
    graph = Graph()
    result = graph.apply(operation, graph.variable(0), *map(graph.number, constants))
    return Activation("FORMULA", (), Function(result), Function(result), cuda_source([result]))


@cache
def _of_two(operation: str) -> Penalty:
    """An operation on two columns, as the derivative of a loss, whose kernel reads two."""
    graph = Graph()
    x, t, zero = graph.variable(0), graph.variable(1), graph.number(0)
    choices = {"if_so": ("if_negative", t, x, zero), "if_not": ("if_negative", t, zero, x)}
    result = graph.apply(*choices.get(operation, (operation, x, t)))
    functions = Function(zero), Function(result), Function(zero)
    return Penalty("FORMULA", *functions, cuda_source([zero, result]))
