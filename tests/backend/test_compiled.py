"""Compiling loops, with and without a place to keep them."""

import runpy
import types
from pathlib import Path

import numpy as np
import pytest
from numba.core.caching import _CacheLocator

SOURCE = """
from hessianfree.backend.compiled import compiled, helper

@helper
def inverse(x):
    return 1 / x

@compiled
def invert(x):
    for i in range(len(x)):
        x[i] = inverse(x[i])
"""


@pytest.mark.parametrize("writable", [True, False])
def test_a_loop_runs_and_is_kept_if_it_can_be(writable, monkeypatch):
    def refuse(self):
        raise PermissionError

    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    if not writable:
        monkeypatch.setattr(_CacheLocator, "ensure_cache_path", refuse)
    Path("loops.py").write_text(SOURCE)
    x = np.array([2, 0, np.nan])
    runpy.run_path("loops.py")["invert"](x)
    np.testing.assert_array_equal(x, [0.5, np.inf, np.nan])
    assert any(Path().rglob("*.nbc")) == writable


def test_a_kept_loop_follows_a_helper_in_another_file(monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    head = "from hessianfree.backend.compiled import compiled, helper\n"
    Path("loops.py").write_text(f"{head}@compiled\ndef loop():\n    return parts.number()\n")
    for number in 1, 2:
        Path("parts.py").write_text(f"{head}@helper\ndef number():\n    return {number}\n")
        parts = types.ModuleType("parts")
        parts.number = runpy.run_path("parts.py")["number"]
        assert runpy.run_path("loops.py", {"parts": parts}, "__main__")["loop"]() == number
