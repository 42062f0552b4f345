"""Running a function that is named on the command line."""

import ast
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def run_named(
    program: str, functions: Mapping[str, Callable[..., Any]], argv: Sequence[str]
) -> None:
    """Run ``NAME [ARG | KEY=ARG]...``. An argument is a Python literal, or else a string."""
    choices = "".join(
        f"\n  {name} {' '.join(inspect.signature(function).parameters)}".rstrip()
        for name, function in functions.items()
    )
    usage = f"usage: python -m {program} NAME [ARG | KEY=ARG]...\nnames and arguments:{choices}"
    if list(argv) in (["-h"], ["--help"]):
        print(usage)
        return
    if not argv or argv[0] not in functions:
        raise SystemExit(usage)
    args, kwargs = [], {}
    for word in argv[1:]:
        key, equals, value = word.partition("=")
        if equals and key.isidentifier():
            kwargs[key] = _literal(value)
        else:
            args.append(_literal(word))
    try:
        inspect.signature(functions[argv[0]]).bind(*args, **kwargs)
    except TypeError as error:
        raise SystemExit(f"{argv[0]}: {error}\n{usage}") from None
    functions[argv[0]](*args, **kwargs)


def _literal(word: str) -> Any:
    try:
        return ast.literal_eval(word)
    except (ValueError, SyntaxError):
        return word
