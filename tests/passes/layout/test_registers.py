import pytest
from pass_harness import optimized

import tmajit as tj


def checked(columns):
    tile = f"f32[128,{columns}]<128@0*1>"
    text = f"""
    %one: i64 = const() {{"value": 1}}
    %first: {tile} = undefined()
    %last: {tile} = for(%one, %one, %one, %first)
    block(%i: i64, %carried: {tile})
      yield(%carried)
    end
    grid(%one, %one, %one) {{"warps": 4}}
    """
    return optimized(text, "plan", "check_registers")


def test_a_loop_whose_tiles_fit_a_thread_gets_no_warning():
    assert "warnings" not in checked(192).attrs


def test_a_loop_that_carries_more_is_said_to_spill():
    (warning,) = checked(320).attrs["warnings"]
    assert "this loop spills: its tiles take 320 registers a thread, of 255" in warning


def test_a_tile_larger_than_all_registers_is_refused():
    with pytest.raises(tj.CompileError, match="needs 131072 registers, and 65536 are available"):
        checked(1024)
