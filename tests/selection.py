"""A pytest plugin: which tests the quick run takes, and which may be skipped."""

import re
from collections import Counter, defaultdict
from itertools import combinations

import pytest

_MISSING_PACKAGE = re.compile(r"could not import '(?!cupy)")  # CuPy is of no use without a GPU


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the long sweeps, and every sampled case")
    parser.addoption("--require-packages", action="store_true", help="fail a test that skips for a missing package")


def _values(case):
    return [(name, id(value)) for name, value in case.callspec.params.items()]


def _traits(case):
    """Its values, and its pairs of values, which keep two parameters from going in step."""
    return [*_values(case), *combinations(_values(case), 2)]


def _sample(cases, count=None):
    """Takes the case that is least like those taken, `count` times or else until every value has been used."""
    chosen, uses = [], Counter()
    while len(chosen) != count:
        fresh = [case for case in cases if not all(uses[value] for value in _values(case))]
        if not fresh and count:
            fresh = [case for case in cases if case not in chosen]
        if not fresh:
            break
        chosen.append(min(fresh, key=lambda case: sum(uses[trait] for trait in _traits(case))))
        uses.update(_traits(chosen[-1]))
    return chosen


@pytest.hookimpl(tryfirst=True)  # so that -k and -m choose among the same sample
def pytest_collection_modifyitems(config, items):
    if config.getoption("thorough"):
        return
    left_out, sampled = set(), defaultdict(list)
    for item in items:
        if item.get_closest_marker("thorough"):
            left_out.add(item)
        elif item.get_closest_marker("sampled") and hasattr(item, "callspec"):
            sampled[item.parent, item.originalname, bool(item.get_closest_marker("gpu"))].append(item)
    for cases in sampled.values():
        left_out |= set(cases) - set(_sample(cases, *cases[0].get_closest_marker("sampled").args))
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]


def _required(report, config):
    if report.skipped and config.getoption("require_packages") and _MISSING_PACKAGE.search(report.longreprtext):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]}, and --require-packages forbids a skip"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _required((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _required((yield), item.config)
