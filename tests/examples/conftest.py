import warnings

import pytest

import tmajit as tj


@pytest.fixture(autouse=True)
def no_example_is_slow():
    with warnings.catch_warnings(action="error", category=tj.PerformanceWarning):
        yield
