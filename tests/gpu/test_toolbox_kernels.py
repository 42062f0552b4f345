"""Users' kernels, against NumPy; and the same text against CuPy, where there is CuPy."""

import re
import subprocess
import sys
from itertools import combinations, product
from types import SimpleNamespace

import numpy as np
import pytest

import hessianfree as hf
from hessianfree.cuda.backend import GpuBackend
from hessianfree.cuda.driver import libraries
from hessianfree.cuda.driver.device import current_device
from hessianfree.gpu import ElementwiseKernel, ReductionKernel
from hessianfree.gpu.ops import reductions
from hessianfree.gpu.toolbox import loops
from tests.conftest import EMULATED, need
from tests.strided import LAYOUTS, Twin, assert_same, random

SQUARED_DIFFERENCE = ("T x, T y", "T z", "z = (x - y) * (x - y)", "squared_difference")
INDEXED = ("T x", "int64 z", "z = x > 0 ? i : -_ind.size()")
TOTAL = ("T x", "raw T z", "atomicAdd(&z[0], x)")
DOT = ("T x, T y", "T z", "x * y", "a + b", "z = a", "0", "dot")
MSE = ("T x, T y", "T z", "(x - y) * (x - y)", "a + b", "z = a / _in_ind.size()", "0", "mse")
EXTREMES = (
    *(
        "T x, T shift",
        "T low, T high",
        "Range(x, x)",
        "Range(min(a.low, b.low), max(a.high, b.high))",
    ),
    *(
        "low = a.low + shift, high = a.high * _out_ind.size()",
        "Range(100, -100)",
        "extremes",
        "Range",
    ),
    "struct Range { T low, high; __device__ Range(T low, T high) : low(low), high(high) {} };",
)
SHAPES = [(), (1,), (7,), (1031,), (0,), (3, 0, 2), (37, 3), (2, 67), (36, 48), (5, 9, 16)]
BROADCASTS = [
    ((33, 8), (8,)),
    ((33, 1), (1, 70)),
    ((4, 1, 5), (3, 1)),
    ((), (9, 2)),
    ((0, 3), (3,)),
]
DTYPES = ["f4", "f8", "f2", "i1", "c8"]
ALL_DTYPES = [*DTYPES, "i2", "i4", "i8", "u1", "u2", "u4", "u8", "c16"]


@pytest.fixture
def rng(gpu):
    return np.random.default_rng(0)


@pytest.fixture
def cupy(gpu):
    if EMULATED:
        pytest.skip("CuPy needs a GPU")
    return pytest.importorskip("cupy")


def pairs(rng, dtype, shapes=SHAPES):
    """Two arrays at a time, in the table of shapes and strides."""
    for shape, layout in product(shapes, LAYOUTS):
        yield Twin.random(rng, shape, dtype, layout), Twin.random(rng, shape, dtype, layout)
        if layout != "contiguous":
            yield Twin.random(rng, shape, dtype, layout), Twin.random(rng, shape, dtype)
    for shapes in BROADCASTS:
        yield tuple(Twin.random(rng, shape, dtype) for shape in shapes)


def every_axis(x, y):
    rank = max(x.host.ndim, y.host.ndim)
    several = (axes for count in range(2, rank) for axes in combinations(range(rank), count))
    return [None, *range(-rank, 0), *several]


@pytest.mark.parametrize("dtype", DTYPES)
def test_elementwise_over_shapes_and_strides(rng, dtype):
    kernel = ElementwiseKernel(*SQUARED_DIFFERENCE)
    for x, y in pairs(rng, dtype):
        assert_same(kernel(x, y), (x.host - y.host) ** 2)


@pytest.mark.parametrize("dtype", DTYPES)
def test_reductions_over_shapes_strides_and_axes(rng, dtype):
    kernel = ReductionKernel(*DOT, reduce_type=np.float32 if dtype == "f2" else None)
    for x, y in pairs(rng, dtype, SHAPES if dtype == "f4" else SHAPES[-4:]):
        terms = x.host.astype(np.result_type(dtype, "f8")) * y.host
        for axis, keepdims in zip(every_axis(x, y), [False, True] * 4, strict=False):
            expected = terms.sum(axis, keepdims=keepdims)
            expected = expected.astype("i8") if dtype == "i1" else expected
            found = kernel(x, y, axis=axis, keepdims=keepdims)
            assert_same(found, expected.astype(dtype), np.sqrt(terms.size))


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_the_same_text_gives_cupys_results(rng, cupy, dtype):
    texts = [SQUARED_DIFFERENCE, *[INDEXED] * (dtype[0] != "c")]
    mapping = [(ElementwiseKernel(*text), cupy.ElementwiseKernel(*text)) for text in texts]
    folding = ReductionKernel(*DOT), cupy.ReductionKernel(*DOT)
    for x, y in pairs(rng, dtype, [*SHAPES, *[(301, 520)] * (dtype != "f2")]):
        theirs = cupy.asarray(x), cupy.asarray(y)
        for ours, oracle in mapping:
            assert_same(ours(*theirs[: ours.nin]), oracle(*theirs[: ours.nin]).get())
        for axis, keepdims in product(every_axis(x, y), [False, True]):
            found, expected = (kernel(*theirs, axis=axis, keepdims=keepdims) for kernel in folding)
            assert_same(found, expected.get(), np.sqrt(max(x.host.size, y.host.size)))


def test_raw_arrays_and_structs_give_cupys_results(rng, cupy):
    x, y = (cupy.asarray(random(rng, (60, 50), "f4")) for _ in range(2))
    for text, arguments, options in [
        (("T x, raw T y", "T z", "z = x + y[_ind.size() - i - 1]"), (x, y.T), {}),
        (("raw T x, int32 k", "T z", "z = x[k * i] * x.shape()[1]"), (x[::2], 3), {"size": 400}),
        (("float32 x, float32 y", "float32 z, bool w", "z = exp(x) / y; w = x < y"), (x, 0.7), {}),
    ]:
        found = ElementwiseKernel(*text)(*arguments, **options)
        expected = cupy.ElementwiseKernel(*text, reduce_dims=False)(*arguments, **options)
        for ours, theirs in zip(
            *(r if type(r) is tuple else [r] for r in (found, expected)), strict=True
        ):
            assert_same(ours, theirs.get())
    assert_same(ReductionKernel(*MSE)(x, y, axis=0), cupy.ReductionKernel(*MSE)(x, y, axis=0).get())
    oracle = cupy.ReductionKernel(*EXTREMES[:7], reduce_type="Range", preamble=EXTREMES[8])
    outputs = cupy.empty(60, "f4"), cupy.empty(60, "f4")
    oracle(x, 2, *outputs, axis=1)  # it returns only the first
    for ours, theirs in zip(ReductionKernel(*EXTREMES)(x, 2, axis=1), outputs, strict=True):
        assert_same(ours, theirs.get())


def test_examples_as_cupys_users_write_them(gpu):
    x, y = (gpu.to_gpu(np.array(v, "f4")) for v in ([1.5, 2, 3.5, 4], [1, 2.5, 3.5, 3]))
    typed = ElementwiseKernel("float32 x, float32 y", "float32 z", *SQUARED_DIFFERENCE[2:])
    assert isinstance(typed(x, y), gpu.GPUArray)
    assert typed(x, y).get().tolist() == [0.25, 0.25, 0, 1]
    assert typed(x, 2).get().tolist() == [0.25, 0, 2.25, 4]
    assert ReductionKernel(*MSE)(x, y).get() == 0.375


def test_the_index_counts_in_c_order_whatever_the_strides(rng):
    kernel = ElementwiseKernel(*INDEXED)
    for shape, source, target in product([(12, 20), (2, 3, 2, 3, 2)], LAYOUTS, LAYOUTS):
        x, out = Twin.random(rng, shape, "f4", source), Twin.random(rng, shape, "i8", target)
        assert kernel(x, out) is out
        size = x.host.size
        assert_same(out, np.where(x.host > 0, np.arange(size).reshape(shape), -size))


def test_outputs_can_be_read_and_left_alone(rng):
    kernel = ElementwiseKernel(
        "T x, T k", "T z, bool w", "w = x > 0; if (!w) continue; z += twice(k * x) // a comment",
        preamble="#define BLOCK 2\n__device__ T twice(T x) { return BLOCK * x; }",
    )  # fmt: skip
    x, z, w = (Twin.random(rng, (9, 70), dtype) for dtype in ("f4", "f4", "?"))
    assert kernel(x, 3, z, w) == (z, w)
    assert_same(z, z.host + 6 * np.maximum(x.host, 0))
    assert_same(w, x.host > 0)


def test_raw_arrays(rng):
    reverse = ElementwiseKernel("T x, raw T y", "T z", "z = x + y[_ind.size() - i - 1]")
    for shape, layout in [
        ((5, 3), "contiguous"),
        ((90, 101), "contiguous"),
        ((5, 3), "transposed"),
    ]:
        x, y = Twin.random(rng, shape, "f4"), Twin.random(rng, shape, "f4", layout)
        assert_same(reverse(x, y), x.host + y.host[::-1, ::-1])
    diagonal = ElementwiseKernel(
        "raw T y", "raw T z", "ptrdiff_t at[] = {i, i}; z[i] = y[at] * y.size()"
    )
    assert_same(diagonal(y, size=3), y.host.diagonal() * 15)
    count = ElementwiseKernel("int32 x", "raw int32 bins", "atomicAdd(&bins[x + 3], 1)")
    x, bins = Twin.random(rng, (999,), "i4"), Twin(np.zeros(7, "i4"))
    assert_same(count(x, bins), np.bincount(x.host + 3).astype("i4"))
    lookup = ReductionKernel("int32 x, raw T table", "T z", "table[x + 3]", "a + b", "z = a", 0)
    assert_same(lookup(x, bins), bins.get()[x.host + 3].sum(dtype="i4"))


def test_atomic_sums_of_int64(rng):
    x = Twin.random(rng, (999,), "i8")
    assert_same(ElementwiseKernel(*TOTAL)(x, Twin(np.array([-(2**40)]))), [x.host.sum() - 2**40])


def test_complex_numbers_mix_with_any_real_ones(rng):
    x = Twin.random(rng, (9,), "c8")
    kernel = ElementwiseKernel("T x", "T z", "z = (1 - 2 * x) / 0.5 + i + x * abs(x)")
    assert_same(kernel(x), 2 - 4 * x.host + np.arange(9, dtype="f4") + x.host * abs(x.host), 9)
    assert_same(ReductionKernel(*MSE)(x, 0), (x.host**2).mean())


def test_outputs_and_then_numbers_decide_types(rng):
    ramp = ElementwiseKernel("T step", "T z", "z = step * i")
    assert_same(ramp(2.7, Twin(np.zeros(5, "i2"))), np.arange(0, 10, 2, "i2"))
    assert_same(ramp(np.array(0.5), size=3), [0, 0.5, 1])


@pytest.mark.parametrize(
    ("shape", "axis"), [((40001,), None), ((9000, 3), 0), ((600, 68), 0), ((3, 9000), 1)]
)
def test_reductions_that_span_blocks(rng, thread_order, shape, axis):
    x = Twin.random(rng, shape, "f4")
    assert_same(
        ReductionKernel(*MSE)(x, 1, axis=axis),
        ((x.host - 1.0) ** 2).sum(axis, "f8").astype("f4") / x.host.size,
    )
    low, high = ReductionKernel(*EXTREMES)(x, 2, axis=axis)
    assert_same(low, x.host.min(axis) + 2)
    assert_same(high, x.host.max(axis) * high.size)


def test_an_identity_may_be_nan(rng):
    x = Twin.random(rng, (5, 9), "f4")
    largest = ReductionKernel("T x", "T z", "x", "fmax(a, b)", "z = a", np.nan)
    assert_same(largest(x, axis=1), x.host.max(1))


def test_reducing_into_out(rng):
    kernel, x = ReductionKernel(*DOT), Twin.random(rng, (6, 5, 8), "f4")
    for layout, axis in product(LAYOUTS, [0, 2, ()]):
        expected = (x.host**2).sum(axis, keepdims=axis == 0)
        out = Twin.random(rng, expected.shape, "f4", layout)
        assert kernel(x, x, axis=axis, keepdims=axis == 0, out=out) is out
        assert_same(out, expected)


def test_outputs_may_overlap_inputs(rng, gpu):
    host = random(rng, (40, 40), "f4")
    x = gpu.to_gpu(host)
    assert_same(ElementwiseKernel(*SQUARED_DIFFERENCE)(x, x.T, x), (host - host.T) ** 2)
    x = gpu.to_gpu(host)
    assert_same(ReductionKernel(*DOT)(x, 1, x[-1], axis=1), host.sum(1), 6)


def test_64_bit_indices(rng, monkeypatch):
    monkeypatch.setattr(loops, "NARROW_LIMIT", 0)
    mapping, folding = ElementwiseKernel(*SQUARED_DIFFERENCE), ReductionKernel(*DOT)
    for x, y in pairs(rng, "f4", [(5, 9, 16)]):
        assert_same(mapping(x, y), (x.host - y.host) ** 2)
        assert_same(folding(x, y, axis=-1), (x.host * y.host).sum(-1), 9)
    assert any("Index = long long" in text for text in current_device().generated)


def test_more_elements_than_32_bits_count(gpu):
    if EMULATED or libraries.cuda().driver.mem_get_info()[0] < 2**33:
        pytest.skip("this needs a GPU with 8 GiB free")
    size = 2**32 + 5
    marks = ElementwiseKernel("", "uint8 z", "z = i >= _ind.size() - 7")(size=size)
    assert hf.gpu.ops.sum(marks).get() == 7
    assert marks[size - 8 :].get().tolist() == [0, *[1] * 7]


def test_one_compilation_serves_all_shapes_and_nothing_is_launched_for_none(rng, machine):
    def generated():
        return sum("once_" in text for text in current_device().generated)

    for x, y in pairs(rng, "f4", [(7,), (36, 48)]):
        ElementwiseKernel(*SQUARED_DIFFERENCE[:3], "once")(x, y)
    assert generated() == 1
    before, empty = machine.counts["launches"], Twin(np.zeros((0, 3), "f8"))
    assert ElementwiseKernel(*SQUARED_DIFFERENCE[:3], "once")(empty, empty).shape == (0, 3)
    assert ReductionKernel(*DOT)(empty, empty, axis=1).shape == (0,)
    assert (machine.counts["launches"], generated()) == (before, 1)


def test_the_streams_of_arguments_are_honoured(rng):
    driver = libraries.cuda().driver
    theirs = driver.Stream(1)  # not ordered with the default stream
    x = Twin(np.zeros(5000, "f4"), stream=theirs.handle)
    kernel, ours = ElementwiseKernel(*SQUARED_DIFFERENCE), driver.Stream(1)
    foreign = type("Stream", (), {"ptr": ours.handle})()
    for stream in (None, ours, foreign):
        driver.memset_d8_async(x.memory.gpudata, 0x40, x.host.nbytes, theirs)
        found = kernel(x, 0, stream=stream)
        driver.memset_d8_async(x.memory.gpudata, 0, x.host.nbytes, theirs)
        theirs.synchronize()
        ours.synchronize()
        assert_same(found, np.full(20000, 0x40, "u1").view("f4") ** 2)


def test_pytorchs_current_stream_is_honoured(machine, monkeypatch):
    driver = libraries.cuda().driver
    theirs, x = driver.Stream(1), Twin(np.zeros(50, "f4"))
    x.device = "cuda:0"
    streams = SimpleNamespace(current_stream=lambda _: SimpleNamespace(cuda_stream=theirs.handle))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Twin, cuda=streams))
    driver.memset_d8_async(x.memory.gpudata, 0x40, x.host.nbytes, theirs)
    assert_same(hf.gpu.ops.add(x, 0), np.full(200, 0x40, "u1").view("f4"))


@pytest.mark.skipif(EMULATED, reason="PyTorch needs a real GPU")
def test_a_tensor_is_read_after_the_work_on_its_stream(gpu):
    torch = pytest.importorskip("torch")
    x = torch.zeros(5000, device="cuda")
    hf.gpu.ops.add(x, 1).get()  # so that no compiler gives the stream time to finish
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        found = hf.gpu.ops.add(x.fill_(2), 1)
    assert_same(found, np.full(5000, 3, "f4"))


@pytest.mark.parametrize(
    "declaration",
    [
        ("raw T x", "T z", "z = x[_ind.size() - 1 - i]"),
        ("T x", "raw T z", "z[_ind.size() - 1 - i] = x"),
    ],
    ids=["raw input", "raw output"],
)
def test_an_output_may_be_an_input_if_either_is_raw(declaration, thread_order):
    x = Twin(np.arange(3000, dtype="f4"))
    assert_same(ElementwiseKernel(*declaration)(x, x), x.host[::-1])


def test_calls_on_a_stream_are_ordered_with_calls_on_none(rng):
    kernel, stream = ElementwiseKernel(*SQUARED_DIFFERENCE), libraries.cuda().driver.Stream(1)
    x = Twin.random(rng, (9000,), "f4")
    total = ReductionKernel(*DOT)(kernel(x, 0), 1, stream=stream)
    assert_same(kernel(total, 0), np.float32((x.host.astype("f8") ** 2).sum() ** 2))


def test_calls_on_many_streams_are_all_ordered_with_calls_on_none(rng):
    kernel, x = ElementwiseKernel(*SQUARED_DIFFERENCE), Twin.random(rng, (9,), "f4")
    outs = [Twin(np.zeros(9, "f4")) for _ in range(12)]
    streams = [libraries.cuda().driver.Stream(1) for _ in outs]
    for out, stream in zip(outs, streams, strict=True):
        kernel(x, 0, out, stream=stream)
    for out in outs:
        assert_same(kernel(out, 0), x.host**4)


@pytest.mark.parametrize("taker", ["net", "wrapper"])
def test_dropped_memory_is_reused_only_after_a_stream_has_read_it(rng, gpu, taker):
    kernel, stream = ElementwiseKernel(*SQUARED_DIFFERENCE), libraries.cuda().driver.Stream(1)
    x, out = gpu.to_gpu(np.full((3, 3), 2, "f4")), Twin(np.zeros((3, 3), "f4"))
    kernel(kernel(x, 0), 0, out, stream=stream)
    if taker == "net":
        GpuBackend(np.float32).vector(9)
    else:
        hf.gpu.multiply(x, x)
    assert_same(out, np.full((3, 3), 16, "f4"))  # this waits for the taker, not for the stream


def test_cupys_streams(cupy):
    slow = cupy.ElementwiseKernel("", "float32 z", "for (int k = 0; k < 3000000; ++k) z += 1")
    kernel = ElementwiseKernel(*SQUARED_DIFFERENCE)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for given in (None, None, stream):  # the first call waits for the compilers
            x, out = cupy.zeros(64, "f4"), cupy.zeros(64, "f4")
            kernel(slow(x), 2999998, out, stream=given)
            assert out.get().tolist() == [4] * 64


@pytest.mark.parametrize(
    ("in_params", "problem"),
    [
        ("T", r"'T' where '\[raw\] TYPE name'"),
        ("T x,", "'' where"),
        ("const T x", "'const T x' where"),
        ("float32 *x", "'float32 .x' where"),
        ("flaot32 x", "'flaot32 x', whose type"),
        ("object x", "'object x', whose type"),
        ("T n", "'T n'.*reserved"),
        ("T _x", "'T _x'.*reserved"),
        ("T z", "two parameters are named 'z'"),
    ],
)
def test_malformed_parameter_lists(in_params, problem):
    with pytest.raises(ValueError, match=problem):
        ElementwiseKernel(in_params, "T z", "z = 0")


def test_bad_declarations():
    with pytest.raises(ValueError, match="name must"):
        ElementwiseKernel("T x", "T z", "z = x", "two words")
    with pytest.raises(TypeError, match="in_params must be a string"):
        ElementwiseKernel(["T x"], "T z", "z = x")
    with pytest.raises(TypeError, match="reduce_type must"):
        ReductionKernel(*DOT, reduce_type=3)


def test_bad_calls(rng):
    mapping, folding = ElementwiseKernel(*SQUARED_DIFFERENCE), ReductionKernel(*DOT)
    x, row, wide = Twin(np.ones((2, 3), "f4")), Twin(np.ones(2, "f4")), Twin(np.ones(3))
    frozen = Twin(x.host, data=(int(x.memory.gpudata), True))
    crooked, repeated = Twin(x.host, strides=(6, 2)), Twin(x.host, strides=(0, 4))
    raw = ElementwiseKernel("T x", "raw T z", "z[i] = x")
    no_identity = ReductionKernel(*DOT[:5], None)
    for error, problem, call in [
        (TypeError, r"inputs \(x, y\).*not 1 arg", lambda: mapping(x)),
        (TypeError, "y must have dtype float32, like x.*not float64", lambda: mapping(x, wide)),
        (TypeError, "x must have dtype float64, like z", lambda: mapping(x, x, wide)),
        (TypeError, "y must be an array on the GPU.*ndarray", lambda: mapping(x, x.host)),
        (TypeError, "z must be an array on the GPU.*int", lambda: mapping(x, x, 1)),
        (TypeError, "y = 1j cannot be cast", lambda: mapping(x, 1j)),
        (TypeError, "x has dtype >f4", lambda: mapping(Twin(np.ones(2, ">f4")), 1)),
        (TypeError, "decides the type U", lambda: ElementwiseKernel("T x", "U z", "z = x")(x)),
        (TypeError, "stream must be", lambda: mapping(x, x, stream="default")),
        (ValueError, r"x \(2, 3\), y \(2,\)", lambda: mapping(x, row)),
        (ValueError, r"z must have shape \(2, 3\)", lambda: mapping(x, x, Twin(np.ones(3, "f4")))),
        (ValueError, "z is read-only", lambda: mapping(x, x, frozen)),
        (ValueError, "z is written", lambda: mapping(x, x, repeated)),
        (ValueError, "multiples of 4", lambda: mapping(crooked, x)),
        (ValueError, "size= only", lambda: mapping(x, x, size=6)),
        (ValueError, "needs size=", lambda: mapping(1, 2)),
        (ValueError, "z is raw", lambda: raw(x)),
        (ValueError, "axis 2 is out of bounds", lambda: folding(x, x, axis=2)),
        (ValueError, "names an axis twice", lambda: folding(x, x, axis=(1, -1))),
        (TypeError, "axis must be", lambda: folding(x, x, axis=1.0)),
        (ValueError, r"z must have shape \(3,\)", lambda: folding(x, x, axis=0, out=row)),
        (TypeError, "both by position", lambda: folding(x, x, row, axis=1, out=row)),
        (ValueError, "no identity", lambda: no_identity(Twin(np.ones(0)), 1)),
    ]:
        with pytest.raises(error, match=problem):
            call()


def test_a_compile_error_shows_the_users_line(rng):
    x = Twin(np.ones(3, "f4"))
    with pytest.raises(hf.gpu.CompileError) as caught:
        ElementwiseKernel("T x", "T z", "T fine = x;\nz = fine + typo", "mine")(x)
    ours, theirs = str(caught.value).split("The compiler says:")
    assert "mine" in ours and "operation, line 2: z = fine + typo" in ours and "line 1" not in ours
    assert re.search("typo.* (undefined|not declared)", theirs)
    with pytest.raises(hf.gpu.CompileError, match=r"reduce_expr, line 1: a \+ c"):
        ReductionKernel("T x", "T z", "x", "a + c", "z = a", 0)(x)


@pytest.mark.parametrize("dtype", ["f4", "f2", "c8", "i8", "i1"])
def test_nvcc_takes_the_generated_text(rng, monkeypatch, dtype):
    monkeypatch.undo()  # the emulator's stand-in for finding it
    need(nvcc := libraries.find_nvcc(), "nvcc is not installed")
    monkeypatch.setattr(current_device(), "generated", texts := {})
    reductions._kernel.cache_clear()  # its plans hold kernels that were compiled before
    x = Twin(np.ones(3, dtype))
    ElementwiseKernel(*(TOTAL if dtype == "i8" else SQUARED_DIFFERENCE))(x, Twin(np.ones(3, dtype)))
    hf.gpu.ops.sum(x) if dtype == "i1" else ReductionKernel(*MSE)(x, x)
    for text in texts:
        flags = ["-std=c++17", "-Werror", "all-warnings", "-arch=sm_75", "-ptx", "-x", "cu"]
        command = [nvcc, *flags, "-", "-o", "/dev/stdout"]
        result = subprocess.run(command, input=text, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert re.search(r"ld\.global\S*\.(v4\.\w32|v2\.\w64)", result.stdout)
        assert ".local" not in result.stdout
        assert ("#include" in text) == (dtype == "c8")  # without one, the disk cache is quick
    assert len(texts) == 2
