"""Finding, downloading and reading the demos' data."""

import gzip
import hashlib
import struct
import threading
import tracemalloc
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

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
    Path("good").mkdir(), Path("tampered").mkdir()
    for part in datasets.MNIST_SHA256:
        content = idx(IMAGES if "images" in part else np.uint8([7, 2]))
        monkeypatch.setitem(datasets.MNIST_SHA256, part, hashlib.sha256(content).hexdigest())
        Path(f"good/{part}-ubyte.gz").write_bytes(gzip.compress(content))
        Path(f"tampered/{part}-ubyte.gz").write_bytes(gzip.compress(content[:-1] + b"!"))

    for mirrors in (["absent", "tampered", "good"], []):
        monkeypatch.setattr(datasets, "MNIST_MIRRORS", [f"{server}/{name}" for name in mirrors])
        train, test = datasets.mnist()
        np.testing.assert_allclose(train.pixels, IMAGES.reshape(2, 12) / 255)
        assert test.labels.tolist() == [7, 2] and train.pixels.dtype == np.float32


def test_a_failed_download_says_where_to_put_the_file(server):
    Path("file").write_text("not what was expected")
    with pytest.raises(FileNotFoundError, match=r"(?s)HESSIANFREE_DATA.*wrong hash"):
        datasets.fetch("file", [f"{server}/file"], "0" * 64)
    assert datasets.find("file") is None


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
    paths = {part: datasets.find(f"mnist/{part}-ubyte.gz") for part in datasets.MNIST_SHA256}
    if not all(paths.values()):
        pytest.skip("MNIST is neither under HESSIANFREE_DATA nor in the cache")
    for part, path in paths.items():
        assert (
            hashlib.sha256(gzip.decompress(path.read_bytes())).hexdigest()
            == datasets.MNIST_SHA256[part]
        )
    train, test = datasets.mnist()
    assert train.pixels.shape == (60_000, 784) and test.labels[:3].tolist() == [7, 2, 1]


TANKS = '"uEst","uVal","yEst","yVal","Ts",\n1.5,2,3,4,4,\n5,6,7,8.25,,\n\n'


@pytest.mark.parametrize(
    "content",
    [
        TANKS.encode(),
        TANKS.replace("\n", "\r\n").encode("utf-8-sig"),
        TANKS.replace(",", ";").replace(".", ",").encode(),
        TANKS.replace(",", "\t").encode("utf-16"),
        ("Cascaded Tanks\n\n" + TANKS.replace("\n5", "\n,,,,,\n5")).encode(),
        ("\ufeff" + TANKS.replace(",", "\t").replace(".", ",")).encode("utf-16-be"),
        ("sep=;\nMesswerte, Füllstand\r" + TANKS.replace(",", ";")).encode("cp1252"),
        TANKS.replace("1.5", '"1,5"').replace("8.25", '"8,25"').encode(),
        TANKS.replace(",", "   ").encode(),
        TANKS.upper().replace('"', "").replace(",", " | ").replace("1.5", "１．５").encode(),
    ],
    ids=[
        *("as published", "Windows", "semicolons", "tabs", "title and blank rows"),
        *("big-endian", "a code page", "quoted commas", "spaces", "typed by hand"),
    ],
)
def test_the_tanks_as_people_save_them(content, tmp_path, monkeypatch):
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


@pytest.mark.parametrize("text", ["x;y\n1,234;−2", "x\ty\n1,234\t-2,0", "y,x\n-2,1234e-3"])
def test_numbers_that_are_clear_from_their_file(text):
    Path("table.csv").write_text(text, encoding="utf-8")
    assert datasets.read_columns(Path("table.csv"), ["x", "y"]).tolist() == [[1.234, -2]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "header line"),
        ("a,b\n1,2", "header line"),
        ("x,y\n\n", "no rows"),
        ("x,y,X\n1,2,3", "more than one column x"),
        ("x,y\n1,2\n3,?", r"line 3 of table.csv, column y, must be a finite number, not '\?'"),
        ("x,y\n1,2\n3", "line 3.*column y.*not ''"),
        ("x,y\nNaN,2", "column x.*not 'NaN'"),
        ("x,y\n1,5,2,5", "line 2.*more cells than the header"),
        ('x,y\n"1,234",2', "'1,234', which is ambiguous"),
        ("x;y\n1.234;2,5", "'2,5', which is ambiguous"),
        ("x;y\n1.234,5;2", "not '1.234,5'"),
        pytest.param("x" * 200_000, "not a CSV file", id="one long line"),
    ],
)
def test_bad_tables(text, message):
    Path("table.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        datasets.read_columns(Path("table.csv"), ["x", "y"])
