import importlib
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")


@pytest.fixture
def checked_error(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("cases").checked_error


@pytest.mark.parametrize("terms_cancel", [True, False])
def test_one_wrong_element_is_found_where_the_norm_hides_it(checked_error, terms_cancel):
    expected = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    expected[7, : 256 if terms_cancel else 1] *= 1e-4
    result = expected.bfloat16()
    assert checked_error("rounded", result, expected, terms_cancel=terms_cancel) < 3e-3
    result[7, 0] += 1e-4
    with pytest.raises(SystemExit, match="wrong in 1 of 65536 elements"):
        checked_error("spoiled", result, expected, terms_cancel=terms_cancel)


def test_a_slight_error_in_every_element_is_found(checked_error):
    with pytest.raises(SystemExit, match=r"wrong in 0 of 64 elements, and by 0\.01 of the norm"):
        checked_error("scaled", torch.full((64,), 1.01), torch.ones(64))
