"""The quick run leaves out only what is marked, and CI cannot pass by skipping."""

import pytest

SWEEPS = """
import pytest

@pytest.fixture(params=["hopper", "blackwell", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    pass

@pytest.mark.sampled
@pytest.mark.parametrize("size", [1, 2, 3, pytest.param(4, marks=pytest.mark.thorough)])
def test_sampled(run, size):
    pass

@pytest.mark.sampled(2)
@pytest.mark.parametrize("size", [1, 2, 3])
def test_limited(run, size):
    pass

def test_quick(run):
    pass

@pytest.mark.thorough
def test_long():
    pass
"""


@pytest.fixture
def run_pytest(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makeini("[pytest]\nmarkers =\n gpu\n sampled\n thorough")
    return lambda *words: pytester.runpytest("-p", "selection", *words)


def test_the_quick_run_has_every_value_on_some_target(pytester, run_pytest):
    pytester.makepyfile(SWEEPS)
    lines = run_pytest("--collect-only", "-q", "-m", "not gpu").outlines
    assert [line.partition("::test_")[2] for line in lines if "::" in line] == [
        *("sampled[hopper-1]", "sampled[hopper-3]", "sampled[blackwell-2]"),
        *("limited[hopper-1]", "limited[blackwell-2]"),
        *("quick[hopper]", "quick[blackwell]"),
    ]


def test_the_thorough_run_has_every_case(pytester, run_pytest):
    pytester.makepyfile(SWEEPS)
    run_pytest("--thorough").assert_outcomes(passed=25, deselected=0)
    run_pytest("--thorough", "-m", "gpu").assert_outcomes(passed=8, deselected=17)


@pytest.mark.parametrize(
    ("source", "outcome"), [("{}", "errors"), ("def test_it(): {}", "failed")], ids=["module", "test"]
)
def test_a_missing_package_fails_only_if_required(pytester, run_pytest, source, outcome):
    pytester.makepyfile("import pytest\n" + source.format("pytest.importorskip('no_such_framework')"))
    run_pytest().assert_outcomes(skipped=1)
    run_pytest("--require-packages").assert_outcomes(**{outcome: 1})


def test_cupy_and_other_reasons_may_still_skip(pytester, run_pytest):
    pytester.makepyfile(
        "import pytest\ndef test_cupy(): pytest.importorskip('cupy.absent')\ndef test_gpu(): pytest.skip('needs a GPU')"
    )
    run_pytest("--require-packages").assert_outcomes(skipped=2)
