"""Write api.md from the signatures and the docstrings' summaries: ``make api``."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hessianfree import nn

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# API reference

Every public name, with `import hessianfree as hf`. `help(name)` has its arguments and attributes.
A class also has the members of its base, which is in brackets. `make api` writes this page.
"""
#: Each module, as users spell it, and the page that explains it.
MODULES = {
    "hessianfree": ("hf", "training.md"),
    "hessianfree.optimizers": ("hf.opt", "settings.md"),
    "hessianfree.nn": ("hf.nn", "layers.md"),
    "hessianfree.nonlinearities": ("hf.nl", "layers.md"),
    "hessianfree.loss_funcs": ("hf.loss_funcs", "layers.md"),
    "hessianfree.checking": ("hf.checking", "your-own.md"),
    "hessianfree.estimators": ("hf", "scikit-learn.md"),
    "hessianfree.pytorch": ("hessianfree.pytorch", "pytorch.md"),
    "hessianfree.gpu": ("hf.gpu", "toolbox.md"),
    "hessianfree.gpu.ops": ("hf.gpu.ops", "toolbox.md"),
    "hessianfree.gpu.profiling": ("hf.gpu.profiling", "performance.md"),
    "hessianfree.dataplotter": ("hf.dataplotter", "training.md"),
    "hessianfree.demos": ("hf.demos", "demos.md"),
}
#: Values, which have no docstring.
VALUES = {
    "__version__": "The library's version.",
    "gpu_enabled": "Whether `use_gpu=True` would work.",
}
#: Members that only other parts of the library call.
INTERNAL = {
    *("SparseL1.chosen_layers", "SparseL2.chosen_layers", "StructuralDamping.chosen_layers"),
    *("ElementwiseKernel.launch", "ElementwiseKernel.run"),
    *("ReductionKernel.launch", "ReductionKernel.run"),
}


def page() -> str:
    """The whole text."""
    modules = {name: importlib.import_module(name) for name in MODULES}
    listed = [value for module in modules.values() for _, value in _exports(module)]
    lines, first_names = [INTRODUCTION], {}
    for name, (prefix, topic) in MODULES.items():
        title = Path(__file__).with_name(topic).read_text(encoding="utf-8").partition("\n")[0]
        lines += [f"## {name}\n", f"As `{prefix}.NAME`. See [{title[2:]}]({topic}).\n"]
        for short, value in sorted(_exports(modules[name]), key=lambda item: item[0].lower()):
            if short in VALUES:
                lines.append(f"- **`{short}`**: {VALUES[short]}")
            elif value in first_names:
                lines.append(f"- **`{short}`**: The same as `{first_names[value]}`.")
            else:
                first_names[value] = f"{prefix}.{short}"
                lines += _entry(short, value, listed)
        lines.append("")
    return "\n".join(lines)


def _exports(module: Any) -> Iterator[tuple[str, Any]]:
    for name in module.__all__:
        value = None if name in VALUES else getattr(module, name)
        if not inspect.ismodule(value):
            yield name, value


def _entry(name: str, value: Any, listed: list[Any]) -> Iterator[str]:
    base = next((kind for kind in getattr(value, "__mro__", ())[1:] if kind in listed), None)
    origin = f" (`{base.__name__}`)" if base else ""
    yield f"- **`{name}`**`{_parameters(value)}`{origin}: {_summary(value)}".replace("**``", "**")
    if not inspect.isclass(value) or nn.Layer in value.__mro__[1:]:  # nobody calls a layer's passes
        return
    for member in sorted(dir(value), key=str.lower):
        if not member.startswith("_") and f"{name}.{member}" not in INTERNAL:
            yield from _member(value, member, base)


def _member(kind: type, name: str, base: type | None) -> Iterator[str]:
    value = getattr(kind, name)
    source = value.fget if isinstance(value, property) else value
    if not inspect.isfunction(source) or not source.__module__.startswith("hessianfree"):
        return
    if _summary(value) != _summary(getattr(base, name, None)):
        parameters = "" if isinstance(value, property) else _parameters(value)
        yield f"  - `{name}{parameters}`: {_summary(value)}"


def _parameters(function: Any) -> str:
    """A signature without its annotations."""
    if inspect.isclass(function) and issubclass(function, Exception):
        return ""
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    text = str(inspect.Signature(bare))
    return re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", text).replace("<factory>", "[]")


def _summary(value: Any) -> str:
    text = "" if value is None else inspect.getdoc(value) or ""
    return " ".join(text.partition("\n\n")[0].split()).replace("``", "`")


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
