"""Long records in windows."""

import numpy as np
import pytest

from hessianfree.objective.windows import cut_windows, inputs_in, targets_in


@pytest.mark.parametrize(("size", "washout"), [(10, 0), (10, 3), (10, 9), (1, 0)])
def test_each_step_is_scored_once_and_after_a_washout(size, washout):
    lengths = [1, 9, 10, 11, 17, 40]
    records = [100 * index + np.arange(length)[:, None] for index, length in enumerate(lengths)]
    windows = cut_windows(lengths, size, washout)
    inputs, targets = inputs_in(windows, records), targets_in(windows, records)

    scored = np.concatenate(targets)
    np.testing.assert_array_equal(scored[~np.isnan(scored)], np.concatenate(records).ravel())
    for window, x, y in zip(windows, inputs, targets, strict=True):
        assert len(x) == len(y) == min(size, lengths[window.record])
        assert x[-1] == y[-1]
        assert np.isnan(y).sum() >= washout or window.start == 0


def test_a_washout_must_be_shorter_than_its_window():
    with pytest.raises(ValueError, match="leaves nothing"):
        cut_windows([20], 5, 5)
