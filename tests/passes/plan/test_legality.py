import pytest
from pass_harness import counts, optimized

import tmajit as tj

FENCE = 'tcgen05_fence() {"when": "before"}'


def test_an_op_passes_only_on_a_target_that_has_it():
    assert counts(optimized(FENCE, "check_target", target="sm_100a")) == {"tcgen05_fence": 1}
    with pytest.raises(tj.CompileError, match=r"sm_90a has no tensor memory(.|\n)*sm_100a, sm_103a"):
        optimized(FENCE, "check_target", target="sm_90a")
