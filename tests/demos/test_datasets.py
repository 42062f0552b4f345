"""Finding, downloading and reading the demos' data."""

import gzip
import hashlib
import struct
import sys
import threading
import tracemalloc
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from hessianfree.demos import datasets

IMAGES = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)


def idx(array):
    return (
        struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.tobytes()
    )


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves the current folder on loopback, with an empty cache and no local data."""
    monkeypatch.delenv("HESSIANFREE_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(datasets.downloads, "_cache", lambda: tmp_path / "cache")
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{http.server_port}"
        http.shutdown()


def test_mnist_downloads_from_the_first_good_mirror_and_is_cached(server, monkeypatch):
    Path("good").mkdir(), Path("tampered").mkdir(), Path("cut").mkdir()
    for part in datasets.MNIST_SHA256:
        content = idx(IMAGES if "images" in part else np.uint8([7, 2]))
        monkeypatch.setitem(datasets.MNIST_SHA256, part, hashlib.sha256(content).hexdigest())
        Path(f"good/{part}-ubyte.gz").write_bytes(gzip.compress(content))
        Path(f"tampered/{part}-ubyte.gz").write_bytes(gzip.compress(content[:-1] + b"!"))
        Path(f"cut/{part}-ubyte.gz").write_bytes(gzip.compress(content)[:-9])

    for mirrors in (["absent", "cut", "tampered", "good"], []):
        monkeypatch.setattr(datasets, "MNIST_MIRRORS", [f"{server}/{name}" for name in mirrors])
        train, test = datasets.mnist()
        np.testing.assert_allclose(train.pixels, IMAGES.reshape(2, 12) / 255)
        assert test.labels.tolist() == [7, 2] and train.pixels.dtype == np.float32


def test_a_failed_download_says_where_to_put_the_file(server):
    Path("file").write_text("not what was expected")
    with pytest.raises(
        FileNotFoundError, match=r"(?s)HESSIANFREE_DATA.*does not match the known hash"
    ):
        datasets.fetch("file", [f"{server}/file"], "0" * 64)
    assert list(Path("cache").iterdir()) == []


def test_only_a_download_needs_pooch(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "pooch", None)
    with pytest.raises(ImportError, match=r"HESSIANFREE_DATA.*\[demos\]"):
        datasets.fetch("file", [f"{server}/file"], "0" * 64)
    Path("cache").mkdir(), Path("cache/file").write_text("kept")
    assert datasets.fetch("file", [f"{server}/file"], "0" * 64).read_text() == "kept"


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\0\0\x08\x03\0",
        idx(IMAGES)[:-1],
        b"\0\0\x08\x01\xff\xff\xff\xff",
        gzip.compress(idx(IMAGES), mtime=0)[:-9],
    ],
)
def test_damaged_idx_files(content):
    Path("images").write_bytes(content)
    with pytest.raises(ValueError, match="images"):
        datasets.read_idx(Path("images"))


def outcome(content):
    """The array in a file or the words that refuse it, having taken little memory."""
    Path("images").write_bytes(content)
    tracemalloc.start()
    try:
        return datasets.read_idx(Path("images"))
    except ValueError as error:
        assert str(error).startswith("images ")
        return str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 4 * 2**20


def header(*shape):
    return struct.pack(f">3sB{len(shape)}I", b"\0\0\x08", len(shape), *shape)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_idx_file_cut_anywhere_is_refused(pack):
    whole = pack(idx(IMAGES))
    np.testing.assert_array_equal(outcome(whole), IMAGES)
    assert all(isinstance(outcome(whole[:end]), str) for end in range(len(whole)))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"<!DOCTYPE html><title>404</title>", "not an IDX file"),
        (b"PK\x03\x04" + bytes(30), "not an IDX file"),
        (b"\0\0\x0d\x01\0\0\0\x01" + bytes(4), "unsigned bytes"),
        (header(*[1] * 255) + b"1", "not an IDX file"),
        (header(*[2**32 - 1] * 4), "claims the shape"),
        (header(0, *[2**32 - 1] * 3), "claims the shape"),
        (header(2**14, 2**14) + b"123", "but has 3"),
        (idx(IMAGES) + b"!", "but has more"),
    ],
    ids=["page", "zip", "floats", "many axes", "huge", "huge and empty", "large", "too long"],
)
def test_foreign_and_absurd_idx_files(content, words, pack):
    assert words in outcome(pack(content))


@pytest.mark.parametrize(
    ("start", "words"),
    [(b"", "not an IDX file"), (idx(IMAGES), "has more"), (header(2**16, 2**15), "claims")],
    ids=["no header", "a small shape", "the true shape"],
)
def test_gzip_that_expands_to_two_gigabytes(start, words):
    assert words in outcome(gzip.compress(start) + gzip.compress(bytes(2**23)) * 2**8)


@pytest.mark.parametrize("packed", ["never", "before", "after"])
def test_fuzzed_idx_files(packed):
    rng, refused = np.random.default_rng(0), 0
    for _ in range(400):
        array = rng.integers(256, size=rng.integers(1, 5, rng.integers(1, 5)), dtype=np.uint8)
        content = bytearray(
            gzip.compress(idx(array), mtime=0) if packed == "before" else idx(array)
        )
        for at in rng.integers(len(content), size=rng.integers(1, 4)):
            content[at : at + rng.integers(3)] = rng.bytes(rng.integers(3))
        result = outcome(gzip.compress(content) if packed == "after" else content)
        if isinstance(result, str):
            refused += 1
        else:  # only gzip's checksum can notice a changed pixel
            assert idx(result) == (idx(array) if packed == "before" else content)
    assert 200 < refused < 400


def test_images_and_labels_that_do_not_match(tmp_path, monkeypatch):
    monkeypatch.setenv("HESSIANFREE_DATA", str(tmp_path))
    Path("mnist").mkdir()
    for part in datasets.MNIST_SHA256:
        Path(f"mnist/{part}-ubyte.gz").write_bytes(idx(IMAGES))
    with pytest.raises(ValueError, match="a label for each"):
        datasets.mnist()


def test_the_real_mnist_files():
    names = {part: f"mnist/{part}-ubyte" for part in datasets.MNIST_SHA256}
    paths = {part: datasets.find(f"{x}.gz") or datasets.find(x) for part, x in names.items()}
    if not all(paths.values()):
        pytest.skip("MNIST is neither under HESSIANFREE_DATA nor in the cache")
    for part, path in paths.items():
        content = (gzip.decompress if path.suffix else bytes)(path.read_bytes())
        assert hashlib.sha256(content).hexdigest() == datasets.MNIST_SHA256[part]
    train, test = datasets.mnist()
    assert train.pixels.shape == (60_000, 784) and test.labels[:3].tolist() == [7, 2, 1]


TANKS = '"uEst","uVal","yEst","yVal","Ts",\n1.5,2,3,4,4,\n5,6,7,8.25,,\n\n'


@pytest.mark.parametrize(
    "content",
    [TANKS.encode(), TANKS.replace("\n", "\r\n").encode("utf-8-sig")],
    ids=["as published", "Windows"],
)
def test_the_tanks_columns(content, tmp_path, monkeypatch):
    monkeypatch.setenv("HESSIANFREE_DATA", str(tmp_path))
    Path("cascaded_tanks.csv").write_bytes(content)
    train, test = datasets.cascaded_tanks()
    assert train.tolist() == [[1.5, 3], [5, 7]] and test.tolist() == [[2, 4], [6, 8.25]]


def test_the_tanks_download_as_a_zip(server, monkeypatch):
    with zipfile.ZipFile("tanks.zip", "w") as archive:
        archive.writestr("CascadedTanksFiles/dataBenchmark.csv", TANKS)
    monkeypatch.setattr(datasets, "TANKS_URL", f"{server}/tanks.zip")
    monkeypatch.setattr(datasets, "TANKS_SHA256", hashlib.sha256(TANKS.encode()).hexdigest())
    assert datasets.cascaded_tanks()[1][1, 1] == 8.25


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a,b\n1,2",
        TANKS.splitlines()[0],
        TANKS.replace(",", ";"),
        TANKS.replace("1.5", '"1,5"'),
        TANKS.replace("1.5", "NaN"),
        TANKS.replace(",8.25,,", ""),
        pytest.param("x" * 200_000, id="one long line"),
    ],
)
def test_other_tables_are_not_taken_for_the_tanks(text, tmp_path, monkeypatch):
    monkeypatch.setenv("HESSIANFREE_DATA", str(tmp_path))
    Path("cascaded_tanks.csv").write_text(text)
    with pytest.raises(ValueError, match=r"cascaded_tanks\.csv must be as published"):
        datasets.cascaded_tanks()


def test_the_silverbox_comes_from_a_file_or_from_its_package(monkeypatch):
    whole = SimpleNamespace(u=np.arange(2.0**17), y=-np.arange(2.0**17))
    package = SimpleNamespace(Silverbox=lambda train_test_split: whole)
    monkeypatch.setitem(sys.modules, "nonlinear_benchmarks", package)
    monkeypatch.setattr(datasets, "find", lambda name: Path(name).is_file() and name)
    ends = [[40_650, -105_711], [105_712, -127_399], [100, -40_574]]
    with pytest.raises(ValueError, match="not the published Silverbox"):
        datasets.silverbox()
    wave, squares = np.cos(whole.u) @ whole.u, whole.u @ whole.u
    monkeypatch.setattr(datasets, "SILVERBOX_SUMS", [[wave, -wave], [squares, squares]])
    for _ in "package", "file":
        assert [[part[0, 0], part[-1, 1]] for part in datasets.silverbox()] == ends
        np.savez("silverbox.npz", **vars(whole))
    np.savez("silverbox.npz", u=whole.u)
    with pytest.raises(ValueError, match="must hold the 131,072 samples"):
        datasets.silverbox()
