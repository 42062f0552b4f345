"""A loss from the text of its formula."""

from hessianfree import formulas
from hessianfree.backend import Penalty
from hessianfree.loss_funcs.output import PointwiseLoss


class Formula(PointwiseLoss):
    """A function of each output ``y`` and its target ``t``, summed over the outputs.

    It runs on both devices, and is saved with the net. Where the second derivative is negative,
    the curvature is 0. It needs the extra ``formula``. ``docs/your-own.md`` lists what a formula
    may contain.

    Parameters
    ----------
    expression : str
        Such as ``"log(cosh(y - t))"``.
    """

    def __init__(self, expression: str) -> None:
        self.expression = formulas.as_text(expression)
        self._translated()  # refuses a bad formula now

    def __repr__(self) -> str:
        return f"Formula({self.expression!r})"

    @property
    def _penalty(self) -> Penalty:  # type: ignore[override]
        (value, derivative, curvature), source = self._translated()
        return Penalty("FORMULA", value, derivative, curvature, source)

    def _translated(self) -> formulas.Translation:
        return formulas.translate(self.expression, ("y", "t"), curvature=True)
