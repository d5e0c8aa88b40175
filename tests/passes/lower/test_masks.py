from pass_harness import only, optimized


def compared(length):
    text = f"""
    %bound: i64 = arg() {{"index": 0, "field": "value", "lo": 0, "hi": 100000}}
    %bounds: i64[{length}]<128@0*1> = broadcast(%bound)
    %index: i64[{length}]<128@0*1> = arange()
    %inside: bool[{length}]<128@0*1> = lt(%index, %bounds)
    """
    return only(optimized(text, "masks"), "lt").operands


def test_each_register_compares_a_constant_with_the_threads_own_bound():
    offsets, bound = compared(1024)
    constants = offsets.source.operands[0].made_by("assemble").operands
    assert [value.constant for value in constants] == list(range(0, 1024, 128))
    assert bound.made_by("sub").operands[0].made_by("broadcast")


def test_a_few_registers_are_not_worth_it():
    assert compared(256)[0].made_by("arange")
