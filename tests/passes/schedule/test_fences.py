from pass_harness import around_matmul, find, optimized, role, sequence

BUFFER = "shared<bf16[64,64] minor=1 width=64 pitch=8192 swizzle=128>"
DECLARATIONS = f"""
%one: i64 = const() {{"value": 1}}
%tile: bf16[64,64] = undefined()
%acc: f32[64,64] = undefined()
%first: {BUFFER} = shared() {{"name": "first", "temporary": true, "offset": 0}}
%same_bytes: {BUFFER} = shared() {{"name": "same_bytes", "temporary": true, "offset": 0}}
%apart: {BUFFER} = shared() {{"name": "apart", "temporary": true, "offset": 8192}}
"""
WRITE, READ = "shared_store(%first, %tile)\n", "%read: bf16[64,64] = shared_load(%first)\n"
_SHOWN = "shared_store", "shared_load", "wgmma", "sync", "fence_proxy", "wait", "release"


def fenced(body):
    return sequence(optimized(DECLARATIONS + body, "plan", "fences"), *_SHOWN)


def test_a_barrier_parts_a_write_from_a_read():
    assert fenced(WRITE + READ) == ["shared_store", "sync", "shared_load"]


def test_an_existing_barrier_is_enough():
    assert fenced(WRITE + 'sync() {"scope": "role"}\n' + READ) == ["shared_store", "sync", "shared_load"]


def test_the_tensor_cores_also_need_a_proxy_fence():
    body = WRITE + "%product: f32[64,64] = wgmma(%first, %first, %acc)"
    assert fenced(body) == ["shared_store", "fence_proxy", "sync", "wgmma"]


def test_a_write_waits_for_a_read_only_of_the_same_bytes():
    assert fenced(READ + "shared_store(%same_bytes, %tile)") == ["shared_load", "sync", "shared_store"]
    assert fenced(READ + "shared_store(%apart, %tile)") == ["shared_load", "shared_store"]


def test_a_write_waits_for_the_read_of_the_trip_before():
    body = f"for(%one, %one, %one)\nblock(%i: i64)\n{WRITE}{READ}yield()\nend"
    assert fenced(body) == ["sync", "shared_store", "sync", "shared_load"]


def test_the_users_own_buffers_are_left_alone():
    body = f'%own: {BUFFER} = shared() {{"name": "own", "offset": 16384}}\n' + (WRITE + READ).replace("first", "own")
    assert fenced('grid(%one, %one, %one) {"warps": 4}\n' + body) == ["shared_store", "shared_load"]


def test_tcgen05_fences_stand_after_a_wait_for_tensor_memory_and_before_its_release():
    before, after = around_matmul("fences", target="sm_100a")
    assert not before.find("tcgen05_fence")
    ops = find(role(after, "compute"), "wait", "tcgen05_fence", "release")
    assert [op.get("when", op.name) for op in ops] == ["wait", "after", "before", "release"]
