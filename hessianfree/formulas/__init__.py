"""From the text of a formula to its derivatives, as NumPy functions and as CUDA code."""

from functools import lru_cache
from typing import NamedTuple

from hessianfree.formulas.derivatives import derivative
from hessianfree.formulas.evaluation import Function
from hessianfree.formulas.graph import Graph, Step, steps_to
from hessianfree.formulas.language import FormulaError, as_text, parse, read

__all__ = ["Translation", "as_text", "translate"]

# What ``cuda_src/formula.cuh`` calls the variables.
_CUDA_VARIABLES = "x", "t"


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
    try:
        value = read(parse(text, variables), graph, dict(zip(variables, inputs, strict=True)))
        if inputs[0] not in steps_to([value]):
            raise FormulaError(f"it does not depend on {variables[0]}")
        results = [value, derivative(graph, value, inputs[0])]
        if curvature:
            second = derivative(graph, results[1], inputs[0])
            results.append(graph.apply("if_negative", second, graph.number(0), second))
    except FormulaError as error:
        shown = text if len(text) <= 80 else f"{text[:77]}..."
        raise ValueError(f"cannot use the formula {shown!r}: {error}") from None
    return Translation(tuple(map(Function, results)), _cuda_source(results))


def _cuda_source(results: list[Step]) -> str:
    names: dict[Step, str] = {}
    statements = []
    for step in steps_to(results):
        if step.operation == "variable":
            arguments = _CUDA_VARIABLES[int(step.value)]
        else:
            arguments = ", ".join(names[each] for each in step.operands) or repr(step.value)
        names[step] = f"v{len(names)}"
        function = step.operation if step.operands else "number"
        statements.append(f"const auto {names[step]} = In::{function}({arguments});")
    rounded = ", ".join(f"Real(In::rounded({names[result]}))" for result in results)
    return " ".join([*statements, f"return {{{{{rounded}}}}};"])
