"""Reading tables of numbers."""

import codecs
import csv
import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np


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
