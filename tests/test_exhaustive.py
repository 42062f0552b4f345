"""The lists of what `make test` leaves out name tests that exist."""

from pathlib import Path

import pytest

from tests.exhaustive import SOME_CASES, WHOLE

LISTED = [*WHOLE, *(f"{file}::{name}(" for file, names in SOME_CASES.items() for name in names)]


@pytest.mark.parametrize("test", LISTED, ids=lambda test: test.split("::")[1].strip("("))
def test_a_listed_test_exists(test):
    file, name = test.split("::")
    assert f"def {name}" in (Path(__file__).parent / file).read_text(encoding="utf-8")
