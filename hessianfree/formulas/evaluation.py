"""Evaluating a formula in NumPy: in the arrays' type, and in wide numbers where that fails."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hessianfree.formulas import plain, wide
from hessianfree.formulas.graph import Step, steps_to

_CHUNK = 1 << 14  # entries at a time, so that the steps' results stay in the processor's cache


class Function:
    """The NumPy form of one result. It takes an array for each variable, and broadcasts them."""

    def __init__(self, result: Step) -> None:
        self.steps = steps_to([result])

    def __call__(self, *arguments: ArrayLike) -> np.ndarray:
        dtype = np.result_type(np.asarray(arguments[0]), np.float32)
        arrays = np.broadcast_arrays(*(np.asarray(each, dtype) for each in arguments))
        flat, out = [array.ravel() for array in arrays], np.empty(arrays[0].size, dtype)
        for start in range(0, out.size, _CHUNK):
            part = slice(start, start + _CHUNK)
            self._fill(out[part], [array[part] for array in flat])
        return out.reshape(arrays[0].shape)

    def _fill(self, out: np.ndarray, inputs: list[np.ndarray]) -> None:
        def number(value: float) -> Any:
            return np.asarray(value).astype(out.dtype)

        try:  # nearly always, NumPy can tell us that no entry needs checking
            with np.errstate(all="raise"):
                out[...] = self._run(plain.OPERATIONS, number, inputs)
        except FloatingPointError:
            with np.errstate(all="ignore"):
                out[...] = self._run(plain.OPERATIONS, number, inputs, plain.checked)
                lost = np.isnan(out) & ~np.isnan(inputs).any(axis=0)
                if lost.any():
                    widened = [wide.number(array[lost]) for array in inputs]
                    out[lost] = wide.rounded(self._run(wide.OPERATIONS, wide.number, widened))

    def _run(self, *arguments: Any) -> Any:
        return run(self.steps, *arguments)[self.steps[-1]]


def run(
    steps: Sequence[Step],
    operations: dict[str, Callable[..., Any]],
    number: Callable[[float], Any],
    inputs: Any,
    check: Callable[[str, Any, list[Any]], Any] | None = None,
) -> dict[Step, Any]:
    """Take some steps in one kind of number, and return the value of each."""
    values: dict[Step, Any] = {}
    for step in steps:
        if step.operation == "variable":
            values[step] = inputs[int(step.value)]
            continue
        operands = [values[each] for each in step.operands] or [step.value]
        result = (operations[step.operation] if step.operands else number)(*operands)
        values[step] = check(step.operation, result, operands) if check else result
    return values
