"""From the text of a formula to its derivatives, as NumPy functions and as CUDA code."""

from functools import lru_cache
from typing import NamedTuple

from hessianfree.formulas.cuda import cuda_source
from hessianfree.formulas.derivatives import derivative
from hessianfree.formulas.evaluation import Function
from hessianfree.formulas.graph import Graph, steps_to
from hessianfree.formulas.language import FormulaError, as_text, named_in_errors, parse, read

__all__ = ["Translation", "as_text", "translate"]


class Translation(NamedTuple):
    """A formula's value and its derivatives by the first variable, for both devices."""

    functions: tuple[Function, ...]
    #: The statements that ``cuda_src/formula.cuh`` takes as ``FORMULA_STEPS``.
    source: str


@lru_cache(maxsize=256)
def translate(text: str, variables: tuple[str, ...], curvature: bool = False) -> Translation:
    """Check a formula, and find its derivative and, if asked, its curvature, clipped at zero."""
    graph = Graph()
    inputs = [graph.variable(index) for index in range(len(variables))]
    with named_in_errors(text):
        value = read(parse(text, variables), graph, dict(zip(variables, inputs, strict=True)))
        if inputs[0] not in steps_to([value]):
            raise FormulaError(f"it does not depend on {variables[0]}")
        results = [value, derivative(graph, value, inputs[0])]
        if curvature:
            second = derivative(graph, results[1], inputs[0])
            results.append(graph.apply("if_negative", second, graph.number(0), second))
    return Translation(tuple(map(Function, results)), cuda_source(results))
