"""Programs recorded on an H100 leave the same bits in the simulator."""

import json

import ml_dtypes
import numpy as np
import pytest
from sim.cases import DATA

from tmajit import sim

CASES = json.loads((DATA / "hopper.json").read_text())


def initial_array(spec):
    dtype = np.dtype(getattr(ml_dtypes, spec["dtype"], spec["dtype"]))
    if "words" in spec:
        return np.array(spec["words"], np.uint32).view(dtype).reshape(spec["shape"])
    values = np.arange(1, np.prod(spec["shape"]) + 1) * spec.get("counting", False)
    return values.astype(dtype).reshape(spec["shape"])


def argument(spec, arrays):
    if isinstance(spec, str):
        return arrays[spec]
    options = {key: value for key, value in spec.items() if key not in ("tiled", "im2col", "view")}
    if "im2col" in spec:
        return sim.im2col_map(arrays[spec["im2col"]], **options)
    return sim.tiled_map(arrays[spec["tiled"]][tuple(slice(stop) for stop in spec.get("view", ()))], **options)


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_matches_the_hardware(case):
    arrays = {name: initial_array(spec) for name, spec in case["arrays"].items()}
    args = [argument(spec, arrays) for spec in case["args"]]
    sim.run_ptx(case["ptx"], args, case["grid"], case["block"], case["shared_bytes"], strict=True)
    assert {name: arrays[name].ravel().view(np.uint32).tolist() for name in case["expect"]} == case["expect"]
