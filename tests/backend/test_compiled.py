"""Compiling loops, with and without a place to keep them."""

import runpy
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
