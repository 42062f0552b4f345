"""Filling in a template of ``cuda_src/toolbox``, and compiling it."""

import re
from functools import cache
from string import Template
from typing import Any

from hessianfree.cuda.driver import sources
from hessianfree.cuda.driver.device import Device
from hessianfree.cuda.driver.libraries import cuda
from hessianfree.cuda.driver.nvcc import compiled

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
# Where a message points: "operation(2)" from nvcc, and "operation:2:" from its preprocessor.
_PLACE = re.compile(r"^(\w+)[(:](\d+)[):].*error", re.MULTILINE)


class CompileError(ValueError):
    """The code of a kernel does not compile."""


@cache
def text_of(name: str) -> str:
    """A file of the toolbox with its headers written out, which spares the preprocessor."""
    text = (sources.folder() / "toolbox" / name).read_text(encoding="utf-8")
    return _INCLUDE.sub(lambda found: text_of(found[1]), text.replace("#pragma once", ""))


def program(template: str, fields: dict[str, Any], code: dict[str, str]) -> str:
    """The text to compile. The user's pieces of `code` are marked, so that errors point there."""
    marked = {
        label: f'#line 1 "{label}"\n{text}\n#line 1 "generated.cu"' for label, text in code.items()
    }
    text = Template(text_of(template)).substitute(fields | marked)
    if "complex<" in text:
        text = text_of("complex.cuh") + text
    return text.encode("ascii", "replace").decode()  # PyCUDA writes it in the locale's encoding


def load(device: Device, text: str, name: str, sizes: list[int], code: dict[str, str]) -> Any:
    """The kernel of a program, whose arguments have those sizes."""
    if text not in device.generated:
        try:
            module = compiled(text).module
        except cuda().driver.CompileError as error:
            raise CompileError(_explain(name, error, code)) from None
        device.generated[text] = module.get_function(name).prepare([f"{size}s" for size in sizes])
    return device.generated[text]


def _explain(name: str, error: Any, code: dict[str, str]) -> str:
    message = error.stderr or error.stdout or error.msg
    message = message.decode(errors="replace") if isinstance(message, bytes) else message
    lines = {
        (label, number): f"  {label}, line {number}: {line.strip()}\n"
        for label, text in code.items()
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip()
    }
    places = dict.fromkeys((label, int(number)) for label, number in _PLACE.findall(message))
    # An unclosed bracket is noticed only after the user's code has ended.
    blamed = [lines[place] for place in places if place in lines] or list(lines.values())
    return f"{name} does not compile:\n{''.join(blamed)}The compiler says:\n{message.strip()}"
