"""Arrays that offer only DLPack."""

import numpy as np
import pytest
from runtime import programs
from runtime.programs import OnlyDLPack

import tmajit as tj


@pytest.mark.parametrize("versioned", [True, False])
def test_dlpack_host_arrays_are_used_in_place(versioned):
    x, y = np.arange(24, dtype=np.int16).reshape(4, 6), np.zeros((6, 8), np.int16)
    tj.kernel(programs.copy)(OnlyDLPack(x.T, versioned), OnlyDLPack(y[:, ::2], versioned))
    np.testing.assert_array_equal(y[:, ::2], x.T)
    assert not y[:, 1::2].any()


def test_dlpack_read_only_flag_is_honoured():
    frozen = np.frombuffer(bytes(32), np.float32)
    with pytest.raises(tj.ArgumentError, match=r"read-?only"):  # numpy 2.0 itself refuses to export it
        tj.kernel(programs.add_one)(np.zeros(8, np.float32), OnlyDLPack(frozen))
