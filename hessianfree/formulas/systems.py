"""Several formulas in several variables, and their Jacobian."""

import ast
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hessianfree.formulas import plain
from hessianfree.formulas.derivatives import derivative
from hessianfree.formulas.evaluation import Function, run
from hessianfree.formulas.graph import Graph, Step, steps_to
from hessianfree.formulas.language import named_in_errors, parse, read

_MOST_STEPS = 20_000  # no kernel holds them all, so this only bounds the time to read them


class Columns:
    """Results of one graph, as a NumPy function from a column per variable to one per result."""

    def __init__(self, results: Sequence[Step]) -> None:
        self.results, self.steps = results, steps_to(results)

    def __call__(self, variables: np.ndarray) -> np.ndarray:
        out = np.empty((len(self.results), len(variables)))
        try:
            with np.errstate(all="raise", under="ignore"):
                values = run(self.steps, plain.OPERATIONS, float, variables.T)
        except FloatingPointError:
            values = {result: Function(result)(*variables.T) for result in set(self.results)}
        for row, result in zip(out, self.results, strict=True):
            row[:] = values[result]
        return out.T


class System(NamedTuple):
    """The values of some formulas, and their derivatives."""

    values: Columns
    #: For each group of variables that was asked for, the Jacobian flattened by rows.
    jacobians: list[Columns]


@lru_cache(maxsize=64)
def translate_system(
    texts: tuple[str, ...],
    groups: tuple[tuple[str, ...], ...],
    varying: int,
    definitions: tuple[tuple[str, str], ...] = (),
) -> System:
    """Check formulas, and differentiate them by the first `varying` groups of variables.

    `definitions` are further names, each for a formula in the variables and the earlier ones.
    """
    graph = Graph(_MOST_STEPS)
    variables = [name for group in groups for name in group]
    known = {name: graph.variable(index) for index, name in enumerate(variables)}

    def added(text: str) -> Step:
        with named_in_errors(text):
            return read(parse(text, tuple(known)), graph, known)

    for name, text in definitions:
        known[name] = added(text)
    values = [added(text) for text in texts]
    with named_in_errors(", ".join(texts)):
        jacobians = [
            Columns([derivative(graph, value, known[name]) for value in values for name in group])
            for group in groups[:varying]
        ]
    return System(Columns(values), jacobians)


def names_in(text: str, known: Sequence[str]) -> set[str]:
    """Those of the known names that a formula uses."""
    with named_in_errors(text):
        nodes = ast.walk(parse(text, tuple(known)))
    return {node.id for node in nodes if isinstance(node, ast.Name)} & set(known)
