"""Plot files: those of 0.4.0 are read, and anything else is refused in little memory."""

import pickle
import struct
import tracemalloc
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from hessianfree import dataplotter

DATA = Path(__file__).parents[1] / "data"
#: Written by hessianfree 0.4.0 while it learnt XOR, and how each spells NumPy's scalar.
FILES = {
    "xor-0.4.0-numpy1-plots.pkl": b"cnumpy.core.multiarray",  # Python 3.6, NumPy 1.19
    "xor-0.4.0-plots.pkl": b"numpy._core.multiarray",  # NumPy 2
}
every_file = pytest.mark.parametrize("name", FILES)


def read(content):
    Path("plots.pkl").write_bytes(content)
    return dataplotter.read("plots.pkl")


@every_file
@pytest.mark.filterwarnings("ignore:.*(numpy.core|align)")  # of the unrestricted unpickler
def test_files_that_the_predecessor_wrote(name):
    content = (DATA / name).read_bytes()
    plots = read(content)
    assert FILES[name] in content and len(plots) == 8
    assert plots == pickle.loads(content)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_protocol_and_kind_of_number(protocol):
    values = [1, 2.5, True, np.inf, np.float32(0.1), np.float16(3), np.int64(-4), np.uint8(200)]
    plots = defaultdict(list, {"λ": values, "empty": []})
    assert read(pickle.dumps(plots, protocol)) == plots


@every_file
def test_a_file_cut_anywhere_is_refused(name):
    content = (DATA / name).read_bytes()
    for end in [*range(0, len(content), 7), len(content) - 1]:
        with pytest.raises(ValueError, match=r"plots\.pkl is not a pickle"):
            read(content[:end])


HUGE = struct.pack("<Q", 2**33)
REFUSED = {
    "text": (b"epoch,error\n0,0.5\n", "not a pickle"),
    "a picture": (b"\x89PNG\r\n\x1a\n", "not a pickle"),
    "weights": ((DATA / "xor-0.4.0-weights.npy").read_bytes(), "not a pickle"),
    "a newer protocol": (b"\x80\x09}.", "protocol"),
    "Python 2's": ((DATA / "xor-0.4.0-python2-plots.pkl").read_bytes(), "Python 2.*latin1"),
    "a call": (b"cos\nmkdir\n(Vmade\ntR.", "may not hold a os.mkdir"),
    "an array": (pickle.dumps({"a": np.ones(3)}), "may not hold a numpy"),
    "a set": (pickle.dumps({"a": {1}}), "not a plot file"),
    "a complex number": (pickle.dumps({"a": [np.complex64(1)]}), "real numbers"),
    "a huge scalar": (b"cnumpy\ndtype\n(VV2000000000\ntR.", "real numbers"),
    "huge bytes": (b"\x80\x04\x8e" + HUGE, "not a pickle"),
    "a huge frame": (b"\x80\x04\x95" + HUGE, "not a pickle"),
    "a huge bytearray": (b"\x80\x05\x96" + HUGE, "not a pickle"),
    "a huge memo": (b"]r\xff\xff\xff\x0f.", "damaged"),
    "an endless line": (b"S" * 10**5, "not a pickle"),
    "deep lists": (b"}Va\n" + b"]" * 2000 + b"a" * 1999 + b"s.", "not a plot file"),
    "words": (pickle.dumps({"a": ["1"]}), "lists of numbers"),
    "a huge number": (pickle.dumps({"a": [10**400]}), "lists of numbers"),
    "no names": (pickle.dumps({1: [1]}), "named lists"),
    "too many plots": (pickle.dumps({str(i): [] for i in range(999)}), "up to 100"),
}


@pytest.mark.parametrize(("content", "words"), REFUSED.values(), ids=REFUSED)
def test_foreign_and_absurd_files(content, words):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=words):
            read(content)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
    assert not Path("made").exists()


@every_file
def test_fuzzed_files_are_numbers_or_refused(name):
    rng, whole, refused = np.random.default_rng(0), (DATA / name).read_bytes(), 0
    for _ in range(300):
        content = bytearray(whole)
        for at in rng.integers(len(content), size=rng.integers(1, 4)):
            content[at : at + rng.integers(3)] = rng.bytes(rng.integers(3))
        try:
            plots = read(content)
        except ValueError as error:
            refused += "plots.pkl is not a" in str(error)
        else:
            assert all(np.array(values, float).ndim == 1 for values in plots.values())
    assert 150 < refused < 300


def test_the_view_refuses_half_a_file():
    Path("HF_plots.pkl").write_bytes((DATA / "xor-0.4.0-plots.pkl").read_bytes()[:100])
    with pytest.raises(ValueError, match="not a pickle"):
        dataplotter.run("HF_plots.pkl")
