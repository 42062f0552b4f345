"""Imports point down only, the optimizers keep to themselves, and extras stay optional."""

import ast
import os
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from tests.conftest import SEARCH_PATH

PACKAGE = Path(__file__).parents[1] / "hessianfree"
LEVELS = [
    ["version", "support"],
    ["backend", "formulas"],
    ["cuda"],
    ["nonlinearities"],
    ["loss_funcs", "nn"],
    ["control"],
    ["objective"],
    ["curvature"],
    ["optimizers"],
    ["training"],
    ["saving"],
    ["processes"],
    ["ffnet"],
    ["rnnet"],
    ["identification", "checking", "pytorch"],
    ["demos", "dataplotter", "gpu", "estimators"],
    ["loading"],
    ["__init__"],
]
HEIGHT = {name: height for height, names in enumerate(LEVELS) for name in names}
FILES = {path.relative_to(PACKAGE).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")}


def imports(file):
    """The package's files that one imports anywhere, be it in a function or only for types."""
    names = []
    for node in ast.walk(ast.parse(FILES[file].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    for package, *parts in (name.split(".") for name in names):
        if package == "hessianfree":
            places = parts, [*parts, "__init__"], parts[:-1], [*parts[:-1], "__init__"]
            yield next(place for place in map(tuple, places) if place in FILES)


@pytest.mark.parametrize("file", sorted(FILES), ids="/".join)
def test_imports_point_down(file):
    others = {other[0] for other in imports(file)} - {file[0]}
    assert [name for name in others if HEIGHT[name] >= HEIGHT[file[0]]] == []


def test_no_files_import_each_other_in_a_circle():
    TopologicalSorter({file: set(imports(file)) for file in FILES}).prepare()


@pytest.mark.parametrize("folder", ["cuda", "gpu"])
def test_no_subfolders_import_each_other_in_a_circle(folder):
    needs = defaultdict(set)
    for file in (file for file in FILES if file[0] == folder):
        needs[file[1]] |= {other[1] for other in imports(file) if other[0] == folder} - {file[1]}
    TopologicalSorter(needs).prepare()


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
    optional |= {"sympy", "mpi4py", "pooch", "numba"}
    assert not optional & set(result.stdout.split())
