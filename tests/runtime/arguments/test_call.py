"""Binding, classifying and refusing arguments."""

import pickle
import sys
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from runtime import programs

import tmajit as tj
from tmajit.cli.demo_kernels import matmul as importable_kernel
from tmajit.ir.core import Kernel
from tmajit.ir.program import Param
from tmajit.passes.lower import host
from tmajit.runtime.arguments.constants import constant_key
from tmajit.runtime.arguments.specialization import classify, normalised, overlaps_itself
from tmajit.runtime.arrays import Array, layout_of
from tmajit.runtime.arrays.frameworks import read_array


@st.composite
def arrays(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    strides = draw(st.lists(st.integers(-9, 17), min_size=len(shape), max_size=len(shape)))
    dtype = draw(st.sampled_from([tj.int8, tj.bfloat16, tj.float64]))
    return Array(4096 + draw(st.integers(0, 16)) * dtype.itemsize, layout_of(tuple(shape), tuple(strides), dtype))


def addresses(array):
    offsets = (sum(map(int.__mul__, index, array.strides)) for index in np.ndindex(array.shape))
    return [array.address + offset * array.dtype.itemsize for offset in offsets]


@settings(derandomize=True, deadline=None)
@given(arrays())
def test_a_normalised_array_has_the_same_elements_and_satisfies_its_class(given_array):
    array = normalised(given_array)
    assert addresses(array) == addresses(given_array)
    (found,) = classify([array])
    pitches = [stride * array.dtype.itemsize for axis, stride in enumerate(array.strides) if axis != found.unit_axis]
    assert found.unit_axis is None or array.strides[found.unit_axis] == 1
    assert found.aligned == all(number % 16 == 0 for number in (array.address, *pitches))
    assert found.forward == all(pitch > 0 for pitch in pitches)
    assert not found.empty or (found.aligned and found.forward)


@settings(derandomize=True, deadline=None)
@given(arrays(), arrays())
def test_overlap_is_never_missed(first, second):
    assert overlaps_itself(first) == (len(set(addresses(first))) < first.size)
    one, other = classify([normalised(first), normalised(second)])
    assert one.group == other.group or not set(addresses(first)) & set(addresses(second))


def class_of(array):
    return classify([normalised(read_array(array))])[0]


def test_a_long_axis_is_preferred_as_the_unit_axis():
    assert class_of(np.zeros((8, 1))).unit_axis == 0
    assert class_of(np.zeros((8, 4))[:, :1]).unit_axis == 1
    assert class_of(np.zeros((8, 4))[:, ::2]).unit_axis is None


def test_overlap_groups_are_transitive():
    x = np.zeros(100)
    assert [each.group for each in classify([read_array(v) for v in (x[:10], x[20:30], x[50:], x[5:25])])] == [
        0,
        0,
        2,
        0,
    ]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((2**15, 2**15 - 1), "small"), ((2**15, 2**15), "medium"), ((2**30,), "huge"), ((0, 2**30), "huge")],
)
def test_size_classes(shape, expected):
    assert classify([normalised(tj.TensorSpec(shape, tj.int8).placed(0))])[0].size_class == expected


def test_constants_are_keyed_by_type_and_bits():
    @dataclass(frozen=True)
    class Setting:
        value: object

    plain = [1, 1.0, True, 0.0, -0.0, np.float32(1), "1", None]
    values = [*plain, *((each,) for each in plain), *map(Setting, plain), *(frozenset([each]) for each in plain)]
    assert len(set(map(constant_key, values))) == len(values)
    assert constant_key(float("nan")) == constant_key(float("nan"))


def test_arguments_bind_by_position_name_and_default():
    affine, x, y = tj.kernel(programs.affine), np.arange(8, dtype=np.float32), np.zeros(8, np.float32)
    affine(x, y)
    np.testing.assert_array_equal(y, x)
    affine(y=y, negate=np.True_, x=x, shift=np.int16(16), scale=np.float16(0.5))
    np.testing.assert_array_equal(y, -(x * 0.5 + 16))


X = np.zeros(8, np.float32)


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((), {}, "missing the argument 'y'"),
        ((X, X), {}, "too many positional"),
        ((X,), {"BLOK": 4}, "unexpected keyword argument 'BLOK'"),
        ((X,), {"x": X}, "multiple values"),
        (([1.0],), {}, "'y': expected an array.*got list"),
        ((np.zeros(8, np.complex64),), {}, "'y': the dtype complex64 is not supported"),
        ((np.zeros(8, ">f4"),), {}, "'y': the dtype >f4"),
        ((np.ma.zeros(8),), {}, "masked"),
        ((np.zeros(8, "f4,u1")["f0"],), {}, "not whole float32 elements"),
        ((np.zeros(33, np.uint8)[1:].view(np.float32),), {}, "not a multiple of the 4 bytes"),
        ((2**63,), {}, "does not fit an int64"),
        ((tj.TensorSpec(8, "f32"),), {}, "holds no data"),
        ((X,), {"BLOCK": [4]}, "'BLOCK' must be hashable"),
        ((X,), {"BLOCK": X}, "'BLOCK' is an array"),
        ((X,), {"schedule": {"stages": 2}}, "schedule is a tj.Schedule"),
        ((X,), {"target": "sm_70"}, "no target 'sm_70'"),
        ((np.broadcast_to(X, (8,)),), {}, "writes 'y', which is read-only"),
        ((np.lib.stride_tricks.as_strided(X, (8,), (0,)),), {}, "writes 'y', whose elements overlap"),
    ],
)
def test_bad_calls_are_refused_before_anything_is_written(args, options, message):
    with pytest.raises(tj.ArgumentError, match=message):
        tj.kernel(programs.add_one)(np.ones(8, np.float32), *args, **options)
    assert not X.any()


def test_a_failed_requirement_names_the_arguments():
    a, b, c = programs.matmul_operands()
    with pytest.raises(tj.ArgumentError, match=r"(?s)inner sizes must agree.*a=f16\[72,80\], b=f16\[72,64\]"):
        tj.kernel(programs.matmul)(a, b[:72], c)
    assert np.isnan(c).all()


def test_signatures_that_cannot_be_kernels():
    for fn in (lambda *args: None, lambda x, **constants: None, lambda x, *, schedule=1: None, print):
        with pytest.raises(tj.CompileError):
            tj.kernel(fn)
    with pytest.raises(tj.ArgumentError, match="missing the constant 'N'"):
        tj.kernel(lambda x, *, N: None)(X)


def test_a_kernel_pickles_by_name():
    assert pickle.loads(pickle.dumps(importable_kernel)) is importable_kernel


@pytest.mark.parametrize(
    ("kinds", "fits"), [(["i64"] * 4095 + ["i32"], True), (["i32"] + ["map"] * 255 + ["i64"] * 8, False)]
)
def test_the_limit_on_parameters_counts_their_padding(kinds, fits):
    with nullcontext() if fits else pytest.raises(tj.CompileError, match="32768 bytes"):
        host._check_parameter_space(Kernel("k"), [Param(0, kind) for kind in kinds])


def test_too_many_arguments_are_refused_by_the_compiler(monkeypatch, cold_cache):
    monkeypatch.setattr(host, "_PARAMETER_SPACE", 256)
    with pytest.raises(tj.CompileError, match=r"programs\.py:\d+: the kernel uses too many arguments"):
        tj.kernel(programs.matmul)(*programs.matmul_operands())


def test_annotations_may_name_what_only_a_type_checker_imports():
    unknown = "Tensor" if sys.version_info >= (3, 14) else "'Tensor'"  # quotes are needed before then
    namespace = {"tj": tj}
    exec(f"@tj.kernel\ndef fill(x: {unknown}, value: int | None = 3):\n    x[0] = value", namespace)
    fill, x = namespace["fill"], np.zeros(1, np.int32)
    tj.autotune(fill)(x)
    assert x[0] == 3 and "Tensor" in repr(fill)
    assert [fill._parameters.annotated_types(name) for name in ("x", "value")] == [{object}, {int, type(None)}]
