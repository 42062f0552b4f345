"""Finding, downloading and reading the demos' data."""

import gzip
import hashlib
import struct
import threading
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
    monkeypatch.setattr(datasets, "_cache", lambda: tmp_path / "cache")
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
    ],
    ids=["as published", "Windows", "semicolons", "tabs", "title and blank rows"],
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


@pytest.mark.parametrize(
    ("text", "message"), [("a,b\n1,2", "header line"), ("x,y\n1,2\n3,?", "line 3")]
)
def test_bad_tables(text, message):
    Path("table.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        datasets.read_columns(Path("table.csv"), ["x", "y"])
