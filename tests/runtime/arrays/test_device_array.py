"""`tj.to_device` and the views of what it returns."""

import numpy as np
import pytest

import tmajit as tj
from tmajit.ir import dtypes


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_arrays_of_every_dtype_make_the_round_trip(any_gpu, dtype):
    host = np.arange(12).reshape(3, 4).astype(dtype.dtype)
    for view in (host, host.T[::-1], host[:0], host[1, 2, ...]):
        back = tj.to_device(view).to_host()
        assert back.dtype == view.dtype and back.shape == view.shape and back.tobytes() == view.tobytes()


def test_views_follow_numpy(any_gpu):
    host = np.arange(120, dtype=np.int16).reshape(4, 5, 6)
    array = tj.to_device(host)
    keys = [1, (-1, 2, 3), np.s_[::-2, 1:4], np.s_[..., 2], np.s_[None, :, None, 9:], np.s_[1:, ..., ::5], np.s_[3:1]]
    for key in keys:
        np.testing.assert_array_equal(array[key].T.to_host(), host[key].T, strict=True)
    np.testing.assert_array_equal(np.asarray(array.transpose(1, -1, 0)), host.transpose(1, 2, 0))
    np.testing.assert_array_equal(array[1:].reshape(-1, 9).to_host(), host[1:].reshape(-1, 9))
    for bad in (lambda: array[4], lambda: array[0, 0, 0, 0], lambda: array[[0]], lambda: array.T.reshape(-1)):
        with pytest.raises((IndexError, tj.ArgumentError)):
            bad()
