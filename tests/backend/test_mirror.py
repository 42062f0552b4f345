"""What has been measured of a mirrored vector is kept only until that changes."""

from unittest.mock import Mock

import numpy as np
import pytest

from hessianfree.backend import Mirror, NumpyBackend


@pytest.mark.parametrize("watched", [True, False])
def test_a_measure_follows_every_change(watched):
    backend, total = NumpyBackend(np.float32), Mock(wraps=np.sum)
    mirror = Mirror(np.ones(3, np.float32), watched)
    assert [mirror.measured(backend, total) for _ in range(2)] == [3, 3]
    assert total.call_count == 1
    mirror.add(backend, np.ones(3, np.float32))
    assert mirror.measured(backend, total) == 6
    mirror.host()[0] = 0
    assert mirror.measured(backend, total) == 4
