"""Philox 4x32-10 in numpy, apart from the one in `reference`."""

import numpy as np


def philox(seed, *counter):
    state = np.stack(np.broadcast_arrays(*counter, *[0] * (4 - len(counter))), -1).astype(np.uint32)
    key = np.array([seed % 2**64], "<u8").view("<u4")
    for _ in range(10):
        products = np.ascontiguousarray(state[..., ::2] * np.array([0xD2511F53, 0xCD9E8D57], "<u8"))
        state = products.view("<u4")[..., ::-1] ^ np.insert(state[..., 1::2] ^ key, [1, 2], 0, axis=-1)
        key = key + np.array([0x9E3779B9, 0xBB67AE85], np.uint32)
    return np.moveaxis(state, -1, 0)
