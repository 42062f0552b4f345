"""The data sets of the demos."""

import csv
import io
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hessianfree.demos.datasets.downloads import fetch, find
from hessianfree.demos.datasets.idx_files import read_idx, unpacked
from hessianfree.support import extras

__all__ = ["Images", "cascaded_tanks", "digits", "fetch", "find", "mnist", "read_idx", "silverbox"]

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
# Its package hands over samples, not bytes. The sums of u and y by cos(step), and of squares.
SILVERBOX_SUMS = [[3.3612, -2.8411], [67.9894, 373.4197]]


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
        name = f"mnist/{part}-ubyte"
        urls = [f"{mirror}/{part}-ubyte.gz" for mirror in MNIST_MIRRORS]
        return read_idx(find(f"{name}.gz") or fetch(name, urls, MNIST_SHA256[part], unpacked))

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
    path = fetch("cascaded_tanks.csv", [TANKS_URL], TANKS_SHA256, _tanks_from_zip)
    try:
        rows = csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines(), restval="")
        cells = [[row[name] for name in ("uEst", "yEst", "uVal", "yVal")] for row in rows]
        table = np.asarray_chkfinite(cells, float)
        return table[:, :2], table[:, 2:]
    except (csv.Error, LookupError, ValueError) as error:
        raise ValueError(
            f"{path} must be as published, with commas between its columns of finite numbers "
            f"uEst, yEst, uVal and yVal ({error!r}). Delete it to have it downloaded"
        ) from None


def silverbox() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The official training record, and the multisine and the arrow to test on: rows (u, y).

    An electronic Duffing oscillator, in volts, by Wigren and Schoukens (ECC 2013).
    """
    if path := find("silverbox.npz"):
        with np.load(path) as file:
            columns = [file.get(name, ()) for name in "uy"]
    else:
        package = extras.require("nonlinear_benchmarks", "downloading the Silverbox")
        whole = package.Silverbox(train_test_split=False)
        columns = [whole.u, whole.y]
    if any(np.shape(column) != (2**17,) for column in columns):
        raise ValueError(f"{path or 'the download'} must hold the 131,072 samples of u and of y")
    record = np.column_stack(columns).astype(float)
    sums = np.cos(np.arange(len(record))) @ record, np.square(record).sum(axis=0)
    if not path and not np.allclose(sums, SILVERBOX_SUMS, rtol=0, atol=1e-3):
        raise ValueError(
            "the download is not the published Silverbox record: renew it with "
            "nonlinear_benchmarks.Silverbox(force_download=True)"
        )
    return record[40_650:105_712], record[105_712:127_400], record[100:40_575]


def _tanks_from_zip(download: bytes) -> bytes:
    with zipfile.ZipFile(io.BytesIO(download)) as archive:
        (name,) = (name for name in archive.namelist() if Path(name).name == "dataBenchmark.csv")
        return archive.read(name)
