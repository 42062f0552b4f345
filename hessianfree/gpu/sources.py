"""The text of the CUDA sources, and the kernels' parameter lists as that text declares them."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_KERNEL = re.compile(r"^KERNEL (\w+)\((.*?)\)", re.MULTILINE | re.DOTALL)
_PARAMETER = re.compile(r"(?:View<(?:const )?(\w+)>|(\w+)) (\w+)")
_ENUMERATION = re.compile(r"^enum (\w+) : Index \{(.*?)\}", re.MULTILINE | re.DOTALL)


class Parameter(NamedTuple):
    """A kernel's parameter. `type` is that of the elements if it is a view."""

    name: str
    type: str
    is_view: bool


class Variant(NamedTuple):
    """The C++ types that ``Real`` and ``Signal`` stand for in one compilation."""

    real: str
    signal: str


FLOAT32 = Variant("float", "float")
FLOAT64 = Variant("double", "double")
MIXED = Variant("float", "Bfloat16")
VARIANTS = FLOAT32, FLOAT64, MIXED


def folder() -> Path:
    """``cuda_src``, which is inside the package once it is installed, and else beside it."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "cuda_src"
    return installed if installed.is_dir() else package.parent / "cuda_src"


@cache
def text() -> str:
    """Every kernel file, with its headers written out.

    It is one unit because starting nvcc costs more than compiling a file. Without includes,
    PyCUDA finds the compiled code in its disk cache by hashing, and does not preprocess.
    """
    seen: set[str] = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        source = (folder() / name).read_text(encoding="utf-8").replace("#pragma once", "")
        headers = "".join(expand(header) for header in _INCLUDE.findall(source))
        return f'{headers}#line 1 "{name}"\n{_INCLUDE.sub("", source)}'

    whole = "".join(expand(path.name) for path in sorted(folder().glob("*.cu")))
    return whole.encode("ascii", "replace").decode()  # PyCUDA writes it in the locale's encoding


def program(variant: Variant) -> str:
    """The text to compile for one variant."""
    return f"#define REAL {variant.real}\n#define SIGNAL {variant.signal}\n{text()}"


@cache
def signatures() -> dict[str, list[Parameter]]:
    """The parameters of every kernel."""
    return {
        kernel: [
            Parameter(name, element or scalar, bool(element))
            for element, scalar, name in _PARAMETER.findall(parameters)
        ]
        for kernel, parameters in _KERNEL.findall(text())
    }


@cache
def enumerations() -> dict[str, list[str]]:
    """The members of every enumeration, in the order of their values."""
    return {name: re.findall(r"\w+", members) for name, members in _ENUMERATION.findall(text())}
