"""The text of the CUDA sources, and the kernels' parameter lists as that text declares them."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_KERNEL = re.compile(
    r"^\w*KERNEL (\w+)\(([^)]*)\)\s*\{\s*(follow_earlier_work\(\);)?", re.MULTILINE
)
_PARAMETER = re.compile(r"(?:View<(?:const )?(\w+)>|(\w+)) (\w+)")
_ENUMERATION = re.compile(r"^enum (\w+) : Index \{(.*?)\}", re.MULTILINE | re.DOTALL)


class Parameter(NamedTuple):
    """A kernel's parameter. `type` is that of the elements if it is a view."""

    name: str
    type: str
    is_view: bool


class Signature(NamedTuple):
    """Where a kernel is, and what it takes."""

    unit: str
    parameters: list[Parameter]
    #: Whether its first statement waits for earlier work, so that it may start early.
    waits: bool


class Variant(NamedTuple):
    """The C++ types that ``Real`` and ``Signal`` stand for in one compilation."""

    real: str
    signal: str


CORE = "core"
_UNIT_BY_START = {"scan": "scans", "gate": "gates", "image": "images", "mixed": "mixed_scale"}
FLOAT32 = Variant("float", "float")
FLOAT64 = Variant("double", "double")
MIXED = Variant("float", "Bfloat16")
VARIANTS = FLOAT32, FLOAT64, MIXED


def folder() -> Path:
    """``cuda_src``, which is inside the package once it is installed, and else beside it."""
    package = Path(__file__).resolve().parents[2]
    installed = package / "cuda_src"
    return installed if installed.is_dir() else package.parent / "cuda_src"


def units() -> dict[str, list[str]]:
    """The kernel files, grouped into what is compiled together.

    Starting nvcc costs more than compiling most files, so those that every net needs share a
    unit. The others have one for each kind of layer, by the start of their names.
    """
    found: dict[str, list[str]] = {CORE: []}
    for name in sorted(path.name for path in folder().glob("*.cu")):
        unit = next(
            (unit for start, unit in _UNIT_BY_START.items() if name.startswith(start)), CORE
        )
        found.setdefault(unit, []).append(name)
    return found


@cache
def text(unit: str) -> str:
    """A unit's files, with their headers written out."""
    return _expanded(units()[unit])


def _expanded(files: list[str]) -> str:
    """Some files, with their headers written out.

    Without includes, PyCUDA finds the compiled code in its disk cache by hashing, and does not
    have to run the preprocessor.
    """
    seen: set[str] = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        source = (folder() / name).read_text(encoding="utf-8").replace("#pragma once", "")
        headers = "".join(expand(header) for header in _INCLUDE.findall(source))
        return f'{headers}#line 1 "{name}"\n{_INCLUDE.sub("", source)}'

    whole = "".join(expand(name) for name in files)
    return whole.encode("ascii", "replace").decode()  # PyCUDA writes it in the locale's encoding


def program(unit: str, variant: Variant) -> str:
    """The text to compile for one variant of a unit."""
    return _types(variant) + text(unit)


def formula_program(kernel: str, variant: Variant, steps: str) -> str:
    """The text to compile for a kernel that evaluates a user's formula: only the kernel's file."""
    files = units()[signatures()[kernel].unit]
    file = next(name for name in files if f"KERNEL {kernel}(" in _expanded([name]))
    return f"{_types(variant)}#define FORMULA_STEPS {steps}\n{_expanded(['formula.cuh', file])}"


def _types(variant: Variant) -> str:
    return f"#define REAL {variant.real}\n#define SIGNAL {variant.signal}\n"


@cache
def signatures() -> dict[str, Signature]:
    """The signature of every kernel."""
    return {
        kernel: Signature(unit, _parameters(declared), bool(wait))
        for unit in units()
        for kernel, declared, wait in _KERNEL.findall(text(unit))
    }


@cache
def enumerations() -> dict[str, list[str]]:
    """The members of every enumeration, in the order of their values."""
    found = _ENUMERATION.findall("".join(map(text, units())))
    return {name: re.findall(r"\w+", members) for name, members in found}


def _parameters(declared: str) -> list[Parameter]:
    found = _PARAMETER.findall(declared)
    return [Parameter(name, element or scalar, bool(element)) for element, scalar, name in found]
