"""Where a kernel's source comes from, and what a trace depends on."""

import linecache
import runpy
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from language.support import ints, refused, run_traced, traced

import tmajit as tj
from tmajit.language.core.argument_classes import Field

BRANCHING = """\
import tmajit as tj
def kernel(x):
    for i in tj.tiles(x.shape[0], 1):
        if x[i] > 2:
            x[i] = 0
            x[i] += 7
"""


def defined(source, filename="<string>"):
    namespace = {"tj": tj}
    exec(compile(source, filename, "exec"), namespace)
    return namespace["kernel"]


def result_of(kernel):
    x = ints(4)
    run_traced(kernel, x)
    return x.tolist()


def test_a_notebook_cell(monkeypatch):
    name = "<ipython-input-3-5c2e1f>"
    monkeypatch.setitem(linecache.cache, name, (len(BRANCHING), None, BRANCHING.splitlines(True), name))
    assert result_of(defined(BRANCHING.replace("import tmajit as tj", ""), name)) == [1, 2, 7, 7]


def test_a_factory_and_its_closures():
    def make(limit):
        def kernel(x):
            for i in range(x.shape[0]):
                x[i] = limit if x[i] > limit else x[i]

        return kernel

    assert [result_of(make(limit)) for limit in (2, 3)] == [[1, 2, 2, 2], [1, 2, 3, 3]]


def test_lambdas_on_one_line():
    low, high = tj.function(lambda v: v if v < 2 else 2), tj.function(lambda v: v if v > 3 else 3)

    def kernel(x):
        x[0], x[3] = high(x[0]), low(x[3])

    assert result_of(kernel) == [3, 2, 3, 2]


def test_a_method_as_helper():
    class Clamp:
        limit = 2

        @tj.function
        def __call__(self, value):
            return self.limit if value > self.limit else value

    clamp = Clamp()

    def kernel(x):
        x[3] = clamp(x[3])

    assert result_of(kernel) == [1, 2, 3, 2]


def test_without_source_tiles_still_works(execute):
    source = """
def kernel(x):
    for i in tj.tiles(x.shape[0], 2):
        tile = tj.load(x, i, 2)
        for k in range(2):
            tile = tile * 2 + min(i, k)
        tj.store(x, i, tile)
"""
    x = ints(4)
    execute(defined(source), x)
    assert x.tolist() == [4, 8, 13, 17]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if x[i] > 2: x[i] = 0", "define it in a file"),
        ("for k in range(i): x[i] = k", "define it in a file"),
        ("count += 1; x[i] = count", "`count` changes"),
        ("items.append(i)", "changes length"),
        ("break", "cannot leave tj.tiles"),
    ],
)
def test_without_source_other_control_flow_says_what_to_do(body, message):
    source = f"def kernel(x):\n    count, items = 0, []\n    for i in tj.tiles(4, 1):\n        {body}\n"
    refused(defined(source), ints(4), match=message)


@pytest.mark.parametrize(
    ("old", "new"),
    [("> 2", "> 1"), ("> 2", "< 2"), ("            x[i] += 7", "        x[i] += 7"), ("def ", "\ndef "), (":\n", "\n")],
)
def test_an_edited_file_is_never_traced_in_place_of_the_function(tmp_path, old, new):
    path = tmp_path / "kernels.py"
    path.write_text(BRANCHING)
    kernel = runpy.run_path(str(path))["kernel"]
    path.write_text(BRANCHING.replace(old, new))
    refused(kernel, ints(4), match="has changed since it was imported")


def test_an_edit_after_the_decorator_ran_does_no_harm(tmp_path):
    path = tmp_path / "kernels.py"
    path.write_text(BRANCHING.replace("def ", "@tj.function\ndef "))
    helper = runpy.run_path(str(path))["kernel"]
    path.write_text(BRANCHING.replace("7", "100"))
    assert result_of(lambda x: helper(x)) == [1, 2, 7, 7]


def test_a_reloaded_file_is_read_again(tmp_path):
    path = tmp_path / "kernels.py"
    path.write_text(BRANCHING)
    assert result_of(defined(BRANCHING, str(path))) == [1, 2, 7, 7]
    path.write_text(BRANCHING.replace("7", "100"))
    assert result_of(defined(path.read_text(), str(path))) == [1, 2, 100, 100]


ANNOTATED = """\
from typing import TYPE_CHECKING
import tmajit as tj
if TYPE_CHECKING:
    from elsewhere import Array, Number
class Layer:
    @tj.function
    def clamp(self, value: Number) -> Number:
        def limit(bound: Number) -> Number:
            return bound
        result: Number = limit(2) if value > 2 else value
        return result
def kernel(x: Array) -> None:
    for i in tj.tiles(x.shape[0], 1):
        x[i] = Layer().clamp(x[i])
"""


@pytest.mark.parametrize("header", ["from __future__ import annotations\n", ""])
def test_annotations_are_never_evaluated(tmp_path, header):
    if not header and sys.version_info < (3, 14):
        pytest.skip("Python itself evaluates them")
    (tmp_path / "kernels.py").write_text(header + ANNOTATED)
    helper = tj.function(runpy.run_path(str(tmp_path / "kernels.py"))["kernel"])
    assert result_of(lambda x: helper(x)) == [1, 2, 2, 2]


def test_a_file_named_like_a_standard_module_is_the_users(tmp_path):
    (tmp_path / "random.py").write_text(BRANCHING.replace("> 2", "> LIMIT"))
    kernel = runpy.run_path(str(tmp_path / "random.py"), run_name="random")["kernel"]
    refused(kernel, ints(4), match="NameError", line="> LIMIT")


SCALE = 3
UNRELATED = 0


def scaled(value):
    return value * SCALE


def test_guards_see_a_global_that_a_helper_read(monkeypatch):
    def kernel(x):
        x[0] = scaled(x[0])

    guards = traced(kernel, ints(4)).guards
    monkeypatch.setitem(globals(), "UNRELATED", 1)
    assert guards()
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert not guards()
    monkeypatch.delitem(globals(), "SCALE")
    assert not guards()


class Settings:
    __slots__ = ("_gain",)
    offset = 1

    @property
    def gain(self):
        return self._gain


CHANGES = {
    "attribute": lambda state: setattr(state.nested, "value", 2),
    "module": lambda state: setattr(state.module, "value", 2),
    "property": lambda state: setattr(state.settings, "_gain", 2),
    "class": lambda state: setattr(type(state.settings), "offset", 2),
    "key": lambda state: state.table.update(value=True),
    "item": lambda state: state.table["items"].append(2),
    "array": lambda state: state.array.fill(2),
    "new attribute": lambda state: setattr(state, "optional", 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_guards_see_what_a_constant_leads_to(change):
    def kernel(x, *, state):
        inner = state.nested
        x[0] = inner.value + state.module.value + state.settings.gain + state.settings.offset
        x[1] = state.table["value"] + sum(state.table["items"]) + state.array[0] + getattr(state, "optional", 0)

    state = type("State", (), {})()
    state.nested, state.module = SimpleNamespace(value=1), ModuleType("configuration")
    state.settings = type("Derived", (Settings,), {})()
    state.module.value = state.settings._gain = 1
    state.table, state.array = {"value": 1, "items": [1]}, np.ones(2)
    guards = traced(kernel, ints(4), state=state).guards
    assert guards()
    CHANGES[change](state)
    assert not guards()


def test_guards_see_a_cell():
    limit = 1

    def kernel(x):
        x[0] = limit

    guards = traced(kernel, ints(4)).guards
    assert guards()
    limit = 2
    assert not guards()


def test_one_trace_does_not_invalidate_another():
    seen = []

    def kernel(x):
        seen.append(x.dtype)

    first = traced(kernel, ints(4))
    traced(kernel, ints(4, dtype=np.int8))
    assert first.guards()


def test_static_records_the_numbers_that_it_read():
    def kernel(x, y, n):
        width = tj.next_power_of_2(tj.static(x.shape[1] // 2 + n))
        tj.store(y, 0, tj.zeros(width))

    trace = traced(kernel, ints(3, 10), ints(16), 2)
    assert dict(trace.statics) == {Field(0, "size", 1): 10, Field(2, "value"): 2}
    assert trace.kernel.find("store")[0].operands[1].shape == (8,)
    assert trace.written == (1,)


def test_every_op_has_the_users_line():
    def kernel(x):
        for i in range(x.shape[0]):
            x[i] = scaled(x[i])

    kernel_ir = traced(kernel, ints(4)).kernel
    assert {op.loc.file for op in kernel_ir.walk()} == {__file__}
    assert [op.loc.source() for op in kernel_ir.find("for", "mul")] == [
        "for i in range(x.shape[0]):",
        "return value * SCALE",
    ]
