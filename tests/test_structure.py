"""Imports point down only, the optimizers keep to themselves, and extras stay optional."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import SEARCH_PATH

PACKAGE = Path(__file__).parents[1] / "hessianfree"
FLOORS = [
    ["version", "support"],
    ["backend", "formulas"],
    ["gpu.driver"],
    ["gpu.backend"],
    ["gpu"],
    ["nonlinearities"],
    ["loss_funcs", "nn"],
    ["objective"],
    ["optimizers"],
    ["training"],
    ["compat", "saving"],
    ["processes"],
    ["ffnet"],
    ["rnnet"],
    ["loading", "checking", "pytorch"],
    ["demos", "dataplotter", "gpu.profiling", "gpu.ops.recurrences", "estimators"],
    ["__init__"],
]
HEIGHT = {name: height for height, names in enumerate(FLOORS) for name in names}


def part_of(module):
    """The longest name in the table that holds a module."""
    return max((name for name in HEIGHT if f"{module}.".startswith(f"{name}.")), key=len)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", sorted(PACKAGE.rglob("*.py")), ids=lambda path: path.stem)
def test_imports_point_down(path):
    own = part_of(".".join(path.relative_to(PACKAGE).with_suffix("").parts))
    ours = (name.partition(".")[2] for name in imports(path) if name.startswith("hessianfree."))
    assert [
        name for name in map(part_of, ours) if name != own and HEIGHT[name] >= HEIGHT[own]
    ] == []


def test_only_their_own_folder_reads_the_private_names_of_optimizers():
    def is_private_read(node):
        is_private = isinstance(node, ast.Attribute) and node.attr.startswith("_")
        return is_private and ast.unparse(node.value).endswith(("optimizer", "optimizer()"))

    assert [
        f"{path.relative_to(PACKAGE)}: {ast.unparse(node)}"
        for path in PACKAGE.rglob("*.py")
        if path.relative_to(PACKAGE).parts[0] not in ("optimizers", "pytorch")
        for node in filter(is_private_read, ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    ] == []


def test_importing_loads_nothing_optional():
    result = subprocess.run(
        [sys.executable, "-c", "import hessianfree, sys; print(*sys.modules)"],
        env=os.environ | {"PYTHONPATH": SEARCH_PATH},
        capture_output=True,
        text=True,
        check=True,
    )
    optional = {"pycuda", "skcuda", "cuda", "nvmath", "matplotlib", "sklearn", "scipy", "torch"}
    optional |= {"sympy", "mpi4py"}
    assert not optional & set(result.stdout.split())
