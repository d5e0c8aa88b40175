import random

from pass_harness import observe, only, optimized

DIVISION = """
%x: i64 = block_index() {"axis": 0, "hi": 536870911}
%divisor: i64 = arg() {"index": 0, "field": "value", "lo": LEAST, "hi": 1073741824}
%quotient: i64 = floordiv(%x, %divisor)
%remainder: i64 = mod(%x, %divisor)
asm(%quotient, %remainder) {"text": ""}
"""


def test_only_the_launcher_divides_and_the_result_is_exact():
    kernel = optimized(DIVISION.replace("LEAST", "1"), "divide")
    assert all(only(kernel, "block_index").result not in op.operands for op in kernel.find("floordiv", "mod"))
    rng = random.Random(0)
    for divisor in (1, 2, 3, 7, 2**29 - 1, 2**30, *(rng.randrange(1, 2**20) for _ in range(50))):
        multiple = (2**29 - 1) // divisor * divisor
        for x in (0, multiple, max(multiple - 1, 0), 2**29 - 1):
            assert observe(kernel, "asm", lambda op: divisor if op.name == "arg" else x) == [divmod(x, divisor)]


def test_a_divisor_that_may_be_zero_is_left_alone():
    kernel = optimized(DIVISION.replace("LEAST", "0"), "divide")
    assert [value.source.name for value in only(kernel, "asm").operands] == ["floordiv", "mod"]
