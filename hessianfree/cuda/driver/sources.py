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

    file: str
    parameters: list[Parameter]
    #: Whether its first statement waits for earlier work, so that it may start early.
    waits: bool

    @property
    def takes_signals(self) -> bool:
        """Whether a parameter is of the type ``Signal``."""
        return any(each.type == "Signal" for each in self.parameters)


class Variant(NamedTuple):
    """The C++ types that ``Real`` and ``Signal`` stand for in one compilation."""

    real: str
    signal: str


CORE, SCANS, GATES, IMAGES, MIXED_SCALE = "core", "scans", "gates", "images", "mixed_scale"
#: Of the kernels that few programs launch.
RARE = "rare"
_UNIT_BY_START = {"scan": SCANS, "gate": GATES, "image": IMAGES, "mixed": MIXED_SCALE}
_UNIT_BY_START |= dict.fromkeys(["foreign", "j_dot", "shared_dot"], RARE)
FLOAT32 = Variant("float", "float")
FLOAT64 = Variant("double", "double")
MIXED = Variant("float", "Bfloat16")
VARIANTS = FLOAT32, FLOAT64, MIXED


@cache
def folder() -> Path:
    """``cuda_src``, which is inside the package once it is installed, and else beside it."""
    package = Path(__file__).resolve().parents[2]
    installed = package / "cuda_src"
    return installed if installed.is_dir() else package.parent / "cuda_src"


def unit_of(file: str) -> str:
    """The group of files that the same nets need, which the start of the name tells."""
    return next((unit for start, unit in _UNIT_BY_START.items() if file.startswith(start)), CORE)


@cache
def units() -> dict[str, list[str]]:
    """The kernel files of each unit. Each is compiled alone, so that many can be at once."""
    found: dict[str, list[str]] = {CORE: []}
    for name in sorted(path.name for path in folder().glob("*.cu")):
        found.setdefault(unit_of(name), []).append(name)
    return found


@cache
def _source(file: str) -> str:
    return (folder() / file).read_text(encoding="utf-8")


@cache
def text(*files: str) -> str:
    """Some files with their headers written out, so that a hash of it finds the compiled code."""
    seen: set[str] = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        source = _source(name).replace("#pragma once", "")
        headers = "".join(expand(header) for header in _INCLUDE.findall(source))
        return f'{headers}#line 1 "{name}"\n{_INCLUDE.sub("", source)}'

    whole = "".join(expand(name) for name in files)
    return whole.encode("ascii", "replace").decode()  # PyCUDA writes it in the locale's encoding


@cache
def program(variant: Variant, *files: str) -> str:
    """The text to compile for one variant."""
    return _types(variant) + text(*files)


def programs(unit: str, variant: Variant) -> list[str]:
    """Those of a unit's files. Only kernels that take signals have a mixed variant."""
    kernels = [each for each in signatures().values() if variant != MIXED or each.takes_signals]
    files = {each.file for each in kernels}
    return [program(variant, file) for file in units()[unit] if file in files]


def formula_program(kernel: str, variant: Variant, steps: str) -> str:
    """The text to compile for a kernel that evaluates a user's formula."""
    file = signatures()[kernel].file
    return f"{_types(variant)}#define FORMULA_STEPS {steps}\n{text('formula.cuh', file)}"


def _types(variant: Variant) -> str:
    return f"#define REAL {variant.real}\n#define SIGNAL {variant.signal}\n"


@cache
def signatures() -> dict[str, Signature]:
    """The signature of every kernel."""
    return {
        kernel: Signature(file, _parameters(declared), bool(wait))
        for files in units().values()
        for file in files
        for kernel, declared, wait in _KERNEL.findall(_source(file))
    }


@cache
def enumerations() -> dict[str, list[str]]:
    """The members of every enumeration, in the order of their values."""
    found = _ENUMERATION.findall("\n".join(_source(path.name) for path in folder().glob("*.cu*")))
    return {name: re.findall(r"\w+", members) for name, members in found}


def _parameters(declared: str) -> list[Parameter]:
    found = _PARAMETER.findall(declared)
    return [Parameter(name, element or scalar, bool(element)) for element, scalar, name in found]
