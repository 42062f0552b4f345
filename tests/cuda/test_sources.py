"""nvcc accepts every variant, and Python agrees with it about what the sources declare."""

import re
import struct
import subprocess

import pytest

from hessianfree import formulas
from hessianfree.backend import CGState, CGStop
from hessianfree.cuda.backend import (
    chains,
    convolution,
    images,
    primitives,
    products,
    scans,
    solves,
)
from hessianfree.cuda.driver import kernels, sources
from hessianfree.cuda.driver.libraries import find_nvcc
from hessianfree.cuda.driver.nvcc import OPTIONS, PROBE, PROBE_PROGRAM
from tests.conftest import need


def nvcc(text, *flags):
    need(find_nvcc(), "nvcc is not installed")
    with open("kernels.cu", "w") as file:
        file.write(text)
    command = [find_nvcc(), *OPTIONS, "-Werror", "all-warnings", *flags, "kernels.cu"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


def whole(unit, variant):
    """All its files as one program, which spares most starts of nvcc."""
    return sources.program(variant, *sources.units()[unit])


@pytest.mark.parametrize("unit", sources.units())
@pytest.mark.parametrize("variant", sources.VARIANTS, ids="-".join)
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_every_variant_compiles(unit, variant, architecture):
    report = nvcc(whole(unit, variant), "-cubin", f"-arch={architecture}", "-Xptxas=-v")
    files = sources.units()[unit]
    kernels_of_unit = {name for name, each in sources.signatures().items() if each.file in files}
    assert set(re.findall(r"entry function '(\w+)'", report)) == kernels_of_unit
    if architecture == "sm_90" and variant.real == "float":  # float64 scans fill the registers
        assert set(re.findall(r"(\d+) bytes spill stores", report)) == {"0"}


@pytest.mark.parametrize("kernel", ["activate", "scan_forward", "penalty_sum"])
@pytest.mark.parametrize("variant", [sources.FLOAT32, sources.FLOAT64], ids="-".join)
def test_a_formula_compiles_with_only_its_kernels_file(kernel, variant):
    every = " + ".join(f"{name}(x)" for name in [*formulas.plain.FUNCTIONS, "abs"]) + " + x**1.5"
    steps = formulas.translate(every if kernel == "activate" else "tanh(x)", ("x",)).source
    program = sources.formula_program(kernel, variant, steps)
    report = nvcc(program, "-cubin", "-arch=sm_90", "-Xptxas=-v")
    assert set(re.findall(r"entry function '(\w+)'", report)) - {"add_penalty_derivative"} == {
        kernel
    }


def test_the_probe_compiles_under_its_name():
    assert f"entry function '{PROBE}'" in nvcc(PROBE_PROGRAM, "-cubin", "-Xptxas=-v")


def test_python_packs_the_parameters_that_nvcc_expects():
    entries = {}
    for unit in sources.units():
        nvcc(whole(unit, sources.FLOAT32), "-ptx")
        with open("kernels.ptx") as file:
            entries.update(re.findall(r"\.entry (\w+)\((.*?)\)", file.read(), re.DOTALL))
    for name, (_, parameters, _) in sources.signatures().items():
        declared = re.findall(r"\.(u64|f64|b8) [^\s\[,]+(?:\[(\d+)\])?", entries[name])
        formats = [kernels.argument_format([parameter]) for parameter in parameters]
        assert [int(size or 8) for _, size in declared] == list(map(struct.calcsize, formats))
        assert [kind == "f64" for kind, _ in declared] == [each == "d" for each in formats]


@pytest.mark.parametrize(
    "unit", sorted({sources.unit_of(x.file) for x in sources.signatures().values() if x.waits})
)
def test_kernels_that_may_start_early_touch_no_memory_before_they_wait(unit):
    nvcc(whole(unit, sources.MIXED), "-ptx", "-arch=sm_90")
    with open("kernels.ptx") as file:
        bodies = dict(re.findall(r"\.entry (\w+)(.*?)\n\}", file.read(), re.DOTALL))
    waiting = {name for name, body in bodies.items() if "griddepcontrol.wait" in body}
    assert waiting and waiting == {name for name in bodies if sources.signatures()[name].waits}
    for name in waiting:
        before = bodies[name].partition("griddepcontrol.wait")[0]
        assert not re.search(r"\s(ld|st)\.(?!param|local)", before)
        assert "ld.global.nc" not in bodies[name]  # ptxas may move those ahead of the wait


def test_shared_constants_agree():
    for enumeration in (CGState, CGStop):
        assert sources.enumerations()[enumeration.__name__] == [each.name for each in enumeration]
    shared = {
        kernels: ["BLOCK", "WARP", "PACK", "NARROW"],
        scans: ["SCAN_TILE", "STEP_TILE", "CLUSTER", "CLUSTER_WIDTH", "CLUSTER_EXAMPLES"],
        chains: ["CHAIN_TILE", "MOST_LINKS", "CHUNK", "SUM_PACKS"],
        primitives: ["ENTRIES_EACH", "LINE_BYTES"],
        solves: ["SHORT_VECTOR_BYTES"],
        products: ["ROW_LANES", "IN_FLIGHT"],
        images: ["EXAMPLES_EACH"],
        convolution: ["NARROW_TILES", "WIDE_TILES", "ROW_GROUPS"],
    }
    text = "".join(whole(unit, sources.FLOAT32) for unit in sources.units())
    for module, names in shared.items():
        for name in names:
            assert f"constexpr int {name} = {getattr(module, name)};" in text
