"""What has been measured of a mirrored vector is kept only while that cannot have changed."""

from unittest.mock import Mock

import numpy as np

from hessianfree.backend import Mirror, NumpyBackend


def test_a_measure_follows_every_change():
    backend, total = NumpyBackend(np.float32), Mock(wraps=np.sum)
    mirror = Mirror(values := np.ones(3, np.float32))
    assert mirror.measured(total) == 3
    values[0] = 2
    assert mirror.measured(total) == 4
    with mirror.watching(False):
        mirror.device(backend)
        total.reset_mock()
        assert [mirror.measured(total), mirror.measured(total), total.call_count] == [4, 4, 1]
        mirror.add(backend, np.ones(3, np.float32))
        assert mirror.measured(total) == 7
        mirror.host()[0] = 0
        assert mirror.measured(total) == 4
        mirror.device(backend)
        assert mirror.measured(total) == 4
