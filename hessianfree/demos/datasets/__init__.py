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
import re
import struct
import unicodedata
import urllib.request
import zipfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs

from hessianfree.support import extras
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
_MOST_BYTES = 2**28  # five times MNIST's largest file


class Images(NamedTuple):
    """Square grey images, one per row with pixels from 0 to 1, and their classes."""

    pixels: np.ndarray
    labels: np.ndarray


def digits() -> tuple[Images, Images]:
    """scikit-learn's bundled 8×8 digits: 1,500 to train on and 297 to test."""
    bundled = extras.require("sklearn.datasets", "this data set")
    pixels, labels = bundled.load_digits(return_X_y=True)
    pixels = (pixels / 16).astype(np.float32)
    train, test = np.split(np.random.default_rng(0).permutation(len(pixels)), [1500])
    return Images(pixels[train], labels[train]), Images(pixels[test], labels[test])


def mnist() -> tuple[Images, Images]:
    """MNIST (LeCun, Cortes and Burges; CC BY-SA 3.0): 60,000 to train on and 10,000 to test."""

    def read(part: str) -> np.ndarray:
        name = f"{part}-ubyte.gz"
        urls = [f"{mirror}/{name}" for mirror in MNIST_MIRRORS]
        return read_idx(fetch(f"mnist/{name}", urls, MNIST_SHA256[part], hashed=_unpacked))

    def part(prefix: str) -> Images:
        images, labels = read(f"{prefix}-images-idx3"), read(f"{prefix}-labels-idx1")
        if images.ndim != 3 or labels.shape != images.shape[:1]:
            raise ValueError(
                f"the files mnist/{prefix}-* must hold images and a label for each, not arrays of "
                f"shape {images.shape} and {labels.shape}"
            )
        return Images(images.reshape(len(images), -1) / np.float32(255), labels)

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
    """Read named columns of finite numbers from a CSV file, as spreadsheets save them.

    The separator may be a comma, semicolon, tab, bar or space, and the decimal mark a point or a
    comma. Lines above the header, blank rows and other columns are skipped.

    Returns
    -------
    ndarray of shape (rows, len(names))

    Raises
    ------
    ValueError
        With the line and column of anything that is not clearly a number.
    """
    data = path.read_bytes()
    encoding = "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    try:
        separator, cells = _cells(path, data.decode(encoding, "replace").splitlines(), names)
    except csv.Error as error:
        raise ValueError(f"{path} is not a CSV file: {error}") from None
    if not cells:
        raise ValueError(f"{path} has no rows below its header")
    values = [_number(place, text) for place, text in cells]
    _require_one_decimal_mark(cells, separator)
    return np.reshape(values, (-1, len(names)))


def _cells(path: Path, lines: list[str], names: Sequence[str]) -> tuple[str, list[tuple[str, str]]]:
    """The separator; and row by row, the place and the text of each wanted cell."""
    wanted = [name.lower() for name in names]
    for separator in ",;\t| ":
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        headers = ([cell.strip().lower() for cell in row] for row in reader)
        if header := next((row for row in headers if set(wanted) <= set(row)), None):
            break
    else:
        raise ValueError(f"{path} must have a header line with the columns {', '.join(names)}")
    if repeated := [name for name in names if header.count(name.lower()) > 1]:
        raise ValueError(f"{path} has more than one column {repeated[0]}")
    cells = []
    for row in reader:
        line = f"line {reader.line_num} of {path}"
        if "".join(row[len(header) :]).strip():
            raise ValueError(
                f"{line} has more cells than the header; decimal commas need another separator"
            )
        if "".join(row).strip():
            texts = dict(zip(header, row, strict=False))
            cells += [(f"{line}, column {n},", texts.get(n.lower(), "").strip()) for n in names]
    return separator, cells


def _number(place: str, text: str) -> float:
    plain = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").replace(",", ".")
    with suppress(ValueError):
        if math.isfinite(value := float(plain)):
            return value
    raise ValueError(f"{place} must be a finite number, not {text[:40]!r}")


def _require_one_decimal_mark(cells: list[tuple[str, str]], separator: str) -> None:
    """Refuse a comma or a point that may group thousands."""
    commas = [(place, text) for place, text in cells if "," in text]
    may_group = all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text) for _, text in commas)
    # Spreadsheets separate by semicolons just where the comma is the decimal mark.
    if commas and (any("." in text for _, text in cells) or (may_group and separator != ";")):
        place, text = commas[0]
        raise ValueError(
            f"{place} is {text!r}, which is ambiguous in this file: save it with decimal points, "
            "and without separators of thousands"
        )


def read_idx(path: Path) -> np.ndarray:
    """Read an IDX file of up to 256 MiB of unsigned bytes, gzipped or not.

    Raises
    ------
    ValueError
        If it is anything else. No more is unpacked than the header announces.
    """
    with open(path, "rb") as file:
        is_packed = file.peek(2).startswith(b"\x1f\x8b")
        try:
            return _parse_idx(path, gzip.GzipFile(fileobj=file) if is_packed else file)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{path} is a damaged gzip file: {error}") from None


def _parse_idx(path: Path, file: io.BufferedIOBase) -> np.ndarray:
    magic = file.read(4)
    if len(magic) < 4 or magic[:3] != b"\0\0\x08" or not 0 < magic[3] <= 4:
        raise ValueError(f"{path} is not an IDX file of unsigned bytes")
    if len(sizes := file.read(4 * magic[3])) < 4 * magic[3]:
        raise ValueError(f"{path} ends within its header")
    shape = struct.unpack(f">{magic[3]}I", sizes)
    if not 0 < (count := math.prod(shape)) <= _MOST_BYTES:
        raise ValueError(f"{path} claims the shape {shape}; 1 to {_MOST_BYTES:,} values are read")
    data = _read_up_to(file, count + 1)  # the attempt at one more has gzip test its checksum
    if len(data) != count:
        found = len(data) if len(data) < count else "more"
        raise ValueError(f"{path} should hold {shape} values, but has {found}")
    return np.frombuffer(data, np.uint8).reshape(shape)


def _read_up_to(file: io.BufferedIOBase, count: int) -> bytearray:
    """In pieces, because ``read(count)`` allocates it all, however little there is."""
    data = bytearray()
    while piece := file.read(min(count - len(data), 2**20)):
        data += piece
    return data


def _unpacked(download: bytes) -> bytes:
    return bytes(_read_up_to(gzip.GzipFile(fileobj=io.BytesIO(download)), _MOST_BYTES))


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
