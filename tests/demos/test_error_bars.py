"""The demo of error bars."""

import hessianfree as hf
from tests.demos.test_demos import is_picture


def test_the_bands_hold_new_measurements():
    assert 0.9 < hf.demos.error_bars() < 0.99 and is_picture("error_bars.png")
