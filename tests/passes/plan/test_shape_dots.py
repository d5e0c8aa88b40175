from pass_harness import notes, only, optimized


def shaped(m, n, k, dtype="bf16", target="sm_90a"):
    text = f"""
    %p: pointer<{dtype} rank=0> = pointer() {{"index": 0, "name": "x", "align": 16, "group": 0}}
    %zero: i64 = const() {{"value": 0}}
    %one: i64 = const() {{"value": 1}}
    %size: i64 = const() {{"value": 4096}}
    %x: tensor<{dtype} rank=2> = tensor(%p, %zero, %size, %size, %size, %one)
    %all: view<{dtype} rank=2> = view(%x, %zero, %zero, %size, %size)
    %a: {dtype}[{m},{k}] = load(%all, %zero, %zero) {{"axes": [0, 1], "fill": 0}}
    %b: {dtype}[{k},{n}] = load(%all, %zero, %zero) {{"axes": [0, 1], "fill": 0}}
    %acc: f32[{m},{n}] = const() {{"value": 0.0}}
    %product: f32[{m},{n}] = dot(%a, %b, %acc)
    asm(%product) {{"text": ""}}
    """
    kernel = optimized(text, "plan", "shape_dots", target=target)
    assert only(kernel, "asm").operands[0].shape == (m, n)
    return kernel, only(kernel, "dot")


def test_a_dot_that_suits_the_instruction_keeps_its_shape():
    kernel, dot = shaped(128, 128, 64)
    assert dot["tensor_cores"] and dot.result.shape == (128, 128) and not kernel.find("transpose", "pad", "slice")


def test_few_rows_are_computed_as_the_transpose():
    kernel, dot = shaped(16, 128, 64)
    assert [x.shape for x in dot.operands] == [(128, 64), (64, 16), (128, 16)]
    assert only(kernel, "asm").operands[0].made_by("transpose") and "as its transpose" in notes(kernel)


def test_a_wide_accumulator_is_spread_over_two_warpgroups():
    kernel, dot = shaped(64, 512, 64)
    assert dot["split"][0] == 2 and "2 warpgroups side by side" in notes(kernel)


def test_odd_extents_are_padded():
    kernel, dot = shaped(60, 20, 24)
    assert [x.shape for x in dot.operands] == [(64, 32), (32, 24), (64, 24)]
    assert all(x.made_by("pad") for x in dot.operands[:2]) and "padded to 64x24x32" in notes(kernel)


def test_tensor_memory_takes_64_rows_as_they_are():
    assert shaped(64, 64, 64, target="sm_100a")[1].result.shape == (64, 64)


def test_float32_stays_off_the_tensor_cores_and_says_why():
    kernel, dot = shaped(64, 64, 64, "f32")
    assert not dot.get("tensor_cores") and 'precision="tf32"' in notes(kernel)
