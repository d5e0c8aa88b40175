from pass_harness import counts, only, optimized, sequence

ARGUMENT = '%x: i64 = arg() {"index": 0, "field": "value", "lo": 0, "hi": 100, "multiple": 8}'


def test_equal_values_merge_and_unused_ones_go():
    kernel = optimized(
        f"""{ARGUMENT}
        %first: i64 = mul(%x, %x)
        %second: i64 = mul(%x, %x)
        %unused: i64 = neg(%x)
        %sum: i64 = add(%first, %second)
        asm(%sum) {{"text": ""}}
        """,
        "simplify",
    )
    assert counts(kernel) == {"arg": 1, "mul": 1, "add": 1, "asm": 1}


def test_what_is_known_of_an_integer_decides_a_remainder_and_a_comparison():
    kernel = optimized(
        f"""{ARGUMENT}
        %four: i64 = const() {{"value": 4}}
        %limit: i64 = const() {{"value": 101}}
        %rest: i64 = mod(%x, %four)
        %below: bool = lt(%x, %limit)
        %unknown: bool = lt(%x, %four)
        asm(%rest, %below, %unknown) {{"text": ""}}
        """,
        "simplify",
    )
    assert [value.constant for value in only(kernel, "asm").operands] == [0, True, None]


def test_scalars_leave_a_loop_and_large_tiles_stay():
    kernel = optimized(
        f"""{ARGUMENT}
        %one: i64 = const() {{"value": 1}}
        for(%one, %x, %one)
        block(%i: i64)
          %square: i64 = mul(%x, %x)
          %tile: i64[64,64] = broadcast(%square)
          asm(%tile) {{"text": ""}}
          yield()
        end
        """,
        "simplify",
    )
    assert sequence(kernel, "mul", "for", "broadcast") == ["mul", "for", "broadcast"]
