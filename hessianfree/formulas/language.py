"""What a formula may say, and what that means.

A formula can come from a model file. So its text is only ever parsed, never run, and nothing but
the names of operations and floats goes on to SymPy and the compiler.
"""

import ast
import keyword
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hessianfree.formulas.graph import FormulaError, Graph, Step
from hessianfree.formulas.plain import FUNCTIONS

MOST_CHARACTERS, MOST_TOKENS, MOST_DEPTH = 2000, 300, 60

_CONSTANTS = {"pi": math.pi, "e": math.e}
# Of the arguments a and b. At a kink, each takes the side on which a is larger.
_DEFINITIONS = {
    "abs": "where(a < 0, -a, a)",
    "max": "where(a < b, b, a)",
    "min": "where(a < b, a, b)",
    "sigmoid": "1 / (1 + exp(-a))",
    "softplus": "log(1 + exp(a))",
    "tan": "sin(a) / cos(a)",
    "atanh": "(log1p(a) - log1p(-a)) / 2",
}
_ARGUMENT_COUNTS = dict.fromkeys([*FUNCTIONS, *_DEFINITIONS], 1) | {"max": 2, "min": 2, "where": 3}
_SPELLINGS = {
    "arcsinh": "asinh",
    "arctan": "atan",
    "arctanh": "atanh",
    "ln": "log",
    "logistic": "sigmoid",
    "maximum": "max",
    "minimum": "min",
}
_TOKEN = re.compile(
    r"(?P<number>(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)|(?P<name>[a-z_]\w*)"
    r"|(?P<operator>\*\*|[<>]=?|[-+*/(),])|\S",
    re.ASCII | re.IGNORECASE,
)


def as_text(expression: Any) -> str:
    """The text of a formula that is given as text, or as an expression of SymPy."""
    if isinstance(expression, str) or type(expression).__module__.startswith("sympy."):
        return str(expression)
    raise TypeError(f'expression must be text, such as "tanh(x)", not {expression!r}')


@contextmanager
def named_in_errors(text: str) -> Iterator[None]:
    """Inside, a refusal becomes a `ValueError` that shows the formula."""
    try:
        yield
    except FormulaError as error:
        shown = text if len(text) <= 80 else f"{text[:77]}..."
        raise ValueError(f"cannot use the formula {shown!r}: {error}") from None


def require_usable_name(name: Any) -> None:
    """Refuse a name that a formula could not use for a variable."""
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise ValueError(f"{name!r} is no name for a formula: use letters, digits and _")
    if keyword.iskeyword(name) or name in _ARGUMENT_COUNTS or name in _SPELLINGS:
        raise ValueError(f"the name {name!r} has a meaning of its own: choose another")


def parse(text: str, variables: tuple[str, ...]) -> ast.expr:
    """Check the size, the names and the operators of a formula, and then parse it."""
    if len(text) > MOST_CHARACTERS:
        raise FormulaError(f"it is longer than {MOST_CHARACTERS} characters")
    tokens = [_checked(token, variables) for token in _TOKEN.finditer(text)]
    if len(tokens) > MOST_TOKENS:
        raise FormulaError(f"it has more than {MOST_TOKENS} numbers, names and operators")
    try:
        tree = ast.parse(" ".join(tokens), mode="eval").body
    except SyntaxError:
        raise FormulaError(
            "it is not a whole expression; check its brackets, and write products with *"
        ) from None
    level: list[ast.AST] = [tree]
    for _ in range(MOST_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise FormulaError(f"its operations are nested more than {MOST_DEPTH} deep")
    return tree


def _checked(token: re.Match[str], variables: tuple[str, ...]) -> str:
    if token[0] in variables:  # so that a plant can have both M and m
        return token[0]
    word = _SPELLINGS.get(token[0].lower(), token[0].lower())
    if token.lastgroup is None:
        raise FormulaError(f"{word!r} is not allowed; the operators are + - * / and ** for powers")
    if token.lastgroup == "name" and word not in (*variables, *_CONSTANTS, *_ARGUMENT_COUNTS):
        raise FormulaError(
            f"the name {word[:30]!r} is unknown. It may use {', '.join([*variables, *_CONSTANTS])} "
            f"and the functions {', '.join(sorted(_ARGUMENT_COUNTS))}"
        )
    return f"{word}.0" if word.isdigit() else word


def read(tree: ast.expr, graph: Graph, variables: Mapping[str, Step]) -> Step:
    """Add a parsed formula to a graph, and return its result."""
    return _Reader(graph, variables)(tree)


class _Reader:
    def __init__(self, graph: Graph, variables: Mapping[str, Step]) -> None:
        self._graph, self._variables = graph, variables

    def __call__(self, node: ast.expr) -> Step:
        graph = self._graph
        match node:
            case ast.Constant(float(value)):
                return graph.number(value)
            case ast.Name(name) if name in self._variables:
                return self._variables[name]
            case ast.Name(name) if name in _CONSTANTS:
                return graph.number(_CONSTANTS[name])
            case ast.UnaryOp(ast.UAdd(), a):
                return self(a)
            case ast.UnaryOp(ast.USub()) | ast.BinOp(_, ast.Mult() | ast.Div()):
                return self._product(list(self._factors(node, divides=False)))
            case ast.BinOp(a, ast.Add(), b):
                return graph.apply("add", self(a), self(b))
            case ast.BinOp(a, ast.Sub(), b):
                return graph.apply("subtract", self(a), self(b))
            case ast.BinOp(ast.Name("e"), ast.Pow(), b) if "e" not in self._variables:
                return graph.apply("exp", self(b))
            case ast.BinOp(a, ast.Pow(), b):
                return graph.apply("power", self(a), self(b))
            case ast.Call(ast.Name(name), arguments, []) if name in _ARGUMENT_COUNTS:
                return self._call(name, arguments)
            case ast.Compare():
                raise FormulaError("a comparison belongs in where(a < b, if so, if not)")
        raise FormulaError(f"{ast.unparse(node)!r} is not a number")

    def _call(self, name: str, arguments: list[ast.expr]) -> Step:
        if len(arguments) != (count := _ARGUMENT_COUNTS[name]):
            raise FormulaError(f"{name} takes {count} argument(s), not {len(arguments)}")
        if name == "where":
            return self._where(arguments[0], *map(self, arguments[1:]))
        if name in FUNCTIONS:
            return self._graph.apply(name, self(arguments[0]))
        operands = dict(zip("ab", map(self, arguments), strict=False))
        if count == 2 and operands["a"].constant is not None:  # max(0, x) has max(x, 0)'s slope
            operands = {"a": operands["b"], "b": operands["a"]}
        return read(parse(_DEFINITIONS[name], ("a", "b")), self._graph, operands)

    def _where(self, condition: ast.expr, if_so: Step, if_not: Step) -> Step:
        match condition:
            case ast.Compare(a, [ast.Lt() | ast.GtE() as test], [b]):
                difference = self._graph.apply("subtract", self(a), self(b))
            case ast.Compare(a, [ast.Gt() | ast.LtE() as test], [b]):
                difference = self._graph.apply("subtract", self(b), self(a))
            case _:
                raise FormulaError("where must start with one comparison, such as a < b")
        choices = (if_so, if_not) if isinstance(test, ast.Lt | ast.Gt) else (if_not, if_so)
        return self._graph.apply("if_negative", difference, *choices)

    def _factors(self, node: ast.expr, divides: bool) -> Iterator[tuple[Step, bool]]:
        match node:
            case ast.BinOp(a, ast.Mult() | ast.Div() as operator, b):
                yield from self._factors(a, divides)
                yield from self._factors(b, divides != isinstance(operator, ast.Div))
            case ast.UnaryOp(ast.USub(), a):
                yield self._graph.number(-1), False
                yield from self._factors(a, divides)
            case ast.BinOp(a, ast.Pow(), ast.Constant(2)) if divides:
                yield from [(self(a), divides)] * 2  # dividing twice overflows later
            case _:
                yield self(node), divides

    def _product(self, factors: list[tuple[Step, bool]]) -> Step:
        """Exponentials meet each other first, so that they cancel before other terms join them.

        Otherwise the slope of ``x * exp(x) / (1 + exp(x))`` would be ``(1 + x) - x`` far out.
        """
        has_ratio = any(step.grows and not divides for step, divides in factors)

        def rank(factor: tuple[Step, bool]) -> tuple[bool, ...]:
            step, divides = factor
            return step.constant is not None, not (has_ratio and step.grows), divides

        product = self._graph.number(1)
        for step, divides in sorted(factors, key=rank):
            product = self._graph.apply("divide" if divides else "multiply", product, step)
        return product
