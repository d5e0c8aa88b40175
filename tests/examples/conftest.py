import warnings

import pytest
from everywhere import run_everywhere  # noqa: F401

import tmajit as tj


@pytest.fixture(autouse=True)
def no_example_is_slow():
    with warnings.catch_warnings(action="error", category=tj.PerformanceWarning):
        yield
