"""The data sets of the demos.

A file is looked for under ``$HESSIANFREE_DATA``, then in the user's cache, and is otherwise
downloaded into that cache and checked against a hash.
"""

import codecs
import csv
import gzip
import hashlib
import http.client
import io
import math
import os
import struct
import urllib.request
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs

from hessianfree.support.files import atomic_write

MNIST_MIRRORS = (
    "https://ossci-datasets.s3.amazonaws.com/mnist",
    "https://storage.googleapis.com/cvdf-datasets/mnist",
)
# Of the unpacked bytes, because mirrors recompress.
MNIST_SHA256 = {
    "train-images-idx3": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "t10k-images-idx3": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
}
TANKS_URL = (
    "https://data.4tu.nl/file/d4810b78-6cdd-48fe-8950-9bd601e5f47f/"
    "3b697e42-01a4-4979-a370-813a456c36f5"
)
TANKS_SHA256 = "ef2388ed822f3aef4aa80d6b0f2b466dd80b361786b3eafc7a2957c31ea323a7"
_BAD_GZIP = (OSError, EOFError, zlib.error)


class Images(NamedTuple):
    """Square grey images, one per row with pixels from 0 to 1, and their classes."""

    pixels: np.ndarray
    labels: np.ndarray


def digits() -> tuple[Images, Images]:
    """scikit-learn's bundled 8×8 digits: 1,500 to train on and 297 to test."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    pixels = (pixels / 16).astype(np.float32)
    train, test = np.split(np.random.default_rng(0).permutation(len(pixels)), [1500])
    return Images(pixels[train], labels[train]), Images(pixels[test], labels[test])


def mnist() -> tuple[Images, Images]:
    """MNIST (LeCun, Cortes and Burges; CC BY-SA 3.0): 60,000 to train on and 10,000 to test."""

    def read(part: str) -> np.ndarray:
        name = f"{part}-ubyte.gz"
        urls = [f"{mirror}/{name}" for mirror in MNIST_MIRRORS]
        return read_idx(fetch(f"mnist/{name}", urls, MNIST_SHA256[part], hashed=gzip.decompress))

    def part(prefix: str) -> Images:
        images = read(f"{prefix}-images-idx3")
        pixels = images.reshape(len(images), -1) / np.float32(255)
        return Images(pixels, read(f"{prefix}-labels-idx1"))

    return part("train"), part("t10k")


def cascaded_tanks() -> tuple[np.ndarray, np.ndarray]:
    """A training and a test record, each of 1,024 rows (pump voltage, water level).

    By Schoukens, Mattsson, Wigren and Noël; doi:10.4121/12960104.v1; CC BY-SA 4.0.
    """
    path = fetch("cascaded_tanks.csv", [TANKS_URL], TANKS_SHA256, extract=_tanks_from_zip)
    table = read_columns(path, ["uEst", "yEst", "uVal", "yVal"])
    return table[:, :2], table[:, 2:]


def _tanks_from_zip(download: bytes) -> bytes:
    try:
        with zipfile.ZipFile(io.BytesIO(download)) as archive:
            (name,) = (
                name for name in archive.namelist() if Path(name).name == "dataBenchmark.csv"
            )
            return archive.read(name)
    except zipfile.BadZipFile as error:
        raise ValueError(error) from None


def read_columns(path: Path, names: Sequence[str]) -> np.ndarray:
    """Read named columns of numbers from a CSV file, as spreadsheets save them."""
    data = path.read_bytes()
    encoding = "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    lines = data.decode(encoding, "replace").splitlines()
    wanted = [name.lower() for name in names]
    for separator in ",;\t|":
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        headers = ([cell.strip().lower() for cell in row] for row in reader)
        if header := next((row for row in headers if set(wanted) <= set(row)), None):
            break
    else:
        raise ValueError(f"{path} must have a header line with the columns {', '.join(names)}")
    table = []
    for row in reader:
        if not "".join(row).strip():
            continue
        try:
            # Beside another separator, a comma can only be the decimal mark.
            table.append([float(row[header.index(name)].replace(",", ".")) for name in wanted])
        except (ValueError, IndexError):
            raise ValueError(
                f"line {reader.line_num} of {path} must have a number in each of {', '.join(names)}"
            ) from None
    return np.array(table).reshape(-1, len(names))


def read_idx(path: Path) -> np.ndarray:
    """Read an IDX file of bytes, gzipped or not."""
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except _BAD_GZIP as error:
        raise ValueError(f"{path} is a damaged gzip file: {error}") from None
    if len(data) < 4 or data[:3] != b"\0\0\x08" or not 0 < data[3] <= min(4, len(data) // 4 - 1):
        raise ValueError(f"{path} is not an IDX file of unsigned bytes")
    shape, start = struct.unpack_from(f">{data[3]}I", data, 4), 4 + 4 * data[3]
    if len(data) - start != math.prod(shape):
        raise ValueError(f"{path} should hold {shape} values, but has {len(data) - start}")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def find(name: str) -> Path | None:
    """The path of a data file that is on this machine already."""
    paths = [Path(os.environ.get("HESSIANFREE_DATA") or _cache(), name), _cache() / name]
    return next((path for path in paths if path.is_file()), None)


def fetch(
    name: str,
    urls: Sequence[str],
    sha256: str,
    extract: Callable[[bytes], bytes] = bytes,
    hashed: Callable[[bytes], bytes] = bytes,
) -> Path:
    """The path of a data file, which is downloaded if it has to be.

    `extract` turns a download into the file, and `hashed` turns the file into what `sha256` is of.
    """
    if found := find(name):
        return found
    failures = []
    for url in urls:
        try:
            with urllib.request.urlopen(url, timeout=30) as response:
                content = extract(response.read())
            if hashlib.sha256(hashed(content)).hexdigest() != sha256:
                raise ValueError("the download has the wrong hash")
        except (*_BAD_GZIP, ValueError, http.client.HTTPException) as error:
            failures.append(f"\n  {url}: {error}")
            continue
        path = _cache() / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(content)
        return path
    raise FileNotFoundError(
        f"could not download {name}. Put it under the folder that HESSIANFREE_DATA names, or at "
        f"{_cache() / name}{''.join(failures)}"
    )


def _cache() -> Path:
    return platformdirs.user_cache_path("hessianfree")
