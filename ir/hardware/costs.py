"""Roughly how long things take on one SM, in cycles. These only rank the compiler's choices against each other."""

SCHEDULERS = 4  # each issues one instruction of one warp per cycle
SPECIAL_FUNCTION_CYCLES = 8  # for which a warp's ex2, rcp or tanh occupies its scheduler's unit
SHUFFLE_CYCLES = 4
SHARED_BYTES_PER_CYCLE = 128
L2_BYTES_PER_CYCLE = 43  # that one SM can ask for while all others do

MMA_LATENCY = 100  # from the end of a dot's work to the use of its result
BARRIER_LATENCY = 60
SHARED_LATENCY = 30
GLOBAL_LATENCY = 700

# Instructions and special functions per element, of the ops that take more than one instruction.
_MATH = {
    "div": (7, 1),
    "sqrt": (7, 1),
    "floordiv": (12, 1),
    "mod": (12, 1),
    "exp2": (1, 1),
    "exp": (2, 1),
    "scaled_exp2": (2, 1),
    "sigmoid": (4, 2),
    "rsqrt": (7, 1),
    "tanh": (16, 2),
    "erf": (23, 1),
    "philox": (18, 0),  # 36 for the first word of a block, and few for the others
    **dict.fromkeys(("log", "log2", "log1p"), (28, 0)),
    **dict.fromkeys(("sin", "cos"), (77, 0)),
    **dict.fromkeys(("fast_exp2", "fast_log2", "fast_rcp", "fast_rsqrt", "fast_tanh"), (1, 1)),
    **dict.fromkeys(("assume", "bitcast", "bit_field"), (0, 0)),
}


def instructions(name: str) -> tuple[int, int]:
    return _MATH.get(name, (1, 0))
