import pytest
from pass_harness import only, optimized


def packed(operation, dtype="bf16", other="cast(%x)"):
    text = f"""
    %x: {dtype}[256] = undefined()
    %wide: f32[256] = cast(%x)
    %other: f32[256] = {other}
    %exact: f32[256] = {operation}(%wide, %other)
    %rounded: {dtype}[256] = cast(%exact)
    asm(%rounded) {{"text": ""}}
    """
    return only(optimized(text, "pack_halves"), "asm").operands[0].source


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize("operation", ["add", "sub", "mul"])
def test_one_operation_between_casts_is_done_on_the_halves(operation, dtype):
    op = packed(operation, dtype)
    assert (op.name, op["op"]) == ("halves", operation) and all(x.made_by("undefined") for x in op.operands)


@pytest.mark.parametrize(("number", "name"), [(0.5, "halves"), (0.1, "cast")])
def test_a_constant_must_be_exact_in_the_narrow_type(number, name):
    assert packed("mul", other=f'const() {{"value": {number}}}').name == name


def test_a_division_or_a_float32_operand_stays_wide():
    assert packed("div").name == packed("add", other="undefined()").name == "cast"


@pytest.mark.parametrize(("dtype", "name"), [("u8", "small_to_halves"), ("i8", "small_to_halves"), ("i16", "cast")])
def test_small_integers_become_halves_by_their_bits(dtype, name):
    kernel = optimized(
        f'%x: {dtype}[256] = undefined()\n%y: f16[256] = cast(%x)\nasm(%y) {{"text": ""}}', "pack_halves"
    )
    assert only(kernel, "asm").operands[0].source.name == name
