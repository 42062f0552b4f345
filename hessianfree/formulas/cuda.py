"""A formula's steps as CUDA code."""

from hessianfree.formulas.graph import Step, steps_to

# What ``cuda_src/formula.cuh`` calls the variables.
_VARIABLES = "x", "t"


def cuda_source(results: list[Step]) -> str:
    """The statements that ``cuda_src/formula.cuh`` takes as ``FORMULA_STEPS``."""
    names: dict[Step, str] = {}
    statements = []
    for step in steps_to(results):
        if step.operation == "variable":
            arguments = _VARIABLES[int(step.value)]
        else:
            arguments = ", ".join(names[each] for each in step.operands) or repr(step.value)
        names[step] = f"v{len(names)}"
        function = step.operation if step.operands else "number"
        statements.append(f"const auto {names[step]} = In::{function}({arguments});")
    rounded = ", ".join(f"Real(In::rounded({names[result]}))" for result in results)
    return " ".join([*statements, f"return {{{{{rounded}}}}};"])
