"""A nonlinearity from the text of its formula."""

import numpy as np

from hessianfree import formulas
from hessianfree.nonlinearities.base import Pointwise
from hessianfree.support.overrides import built_in


@built_in
class Formula(Pointwise):
    """A function of each unit's input ``x``, which runs on both devices and is saved with the net.

    It needs the extra ``formula``. ``docs/your-own.md`` lists what a formula may contain.

    Parameters
    ----------
    expression : str
        Such as ``"x * tanh(log(1 + exp(x)))"``.
    """

    _kernel = "FORMULA"

    def __init__(self, expression: str) -> None:
        super().__init__()
        self.expression = formulas.as_text(expression)
        self._translated()  # refuses a bad formula now

    def activation(self, x: np.ndarray) -> np.ndarray:
        return self._translated().functions[0](x)

    def d_activation(self, x: np.ndarray, a: np.ndarray) -> np.ndarray:
        return self._translated().functions[1](x)

    def __repr__(self) -> str:
        return f"Formula({self.expression!r})"

    def _source(self) -> str:
        return self._translated().source

    def _translated(self) -> formulas.Translation:
        return formulas.translate(self.expression, ("x",))
