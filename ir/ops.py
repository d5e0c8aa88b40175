"""Every op, with its operands, attributes and effects.

A signature reads `(operands) {attributes} -> results`; `*x` is one operand per axis and `?` marks what may be absent.
Sizes, strides, bounds and coordinates of tensors are int64, count elements and come in array order.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class OpInfo:
    signature: str
    reads: str = ""  # "global", "shared" or "tmem"
    writes: str = ""
    proxy: str = "generic"  # or "async"
    pinned: bool = False  # synchronises, allocates or has state: never merged, moved or dropped
    elementwise: bool = False

    @property
    def pure(self) -> bool:
        return not (self.reads or self.writes or self.pinned)

    @property
    def removable(self) -> bool:
        """Whether it can go when nothing uses its results."""
        return not (self.writes or self.pinned)


def _elementwise(names: str, signature: str) -> dict[str, OpInfo]:
    return {name: OpInfo(signature, elementwise=True) for name in names.split()}


def _pinned(signature: str) -> OpInfo:
    return OpInfo(signature, pinned=True)


# Operands have the result's shape, and one dtype. Floats narrower than 32 bits are only moved (`select`, `cast`,
# `bitcast`): arithmetic on them is written in float32. Integers wrap. `floordiv` and `mod` round down and give 0 for
# a zero divisor; a shift by the width or more (or by a negative count) shifts everything out; `min` and `max` pass
# NaN on; `ne` alone is true of NaN. Bools take `and`, `or`, `xor`, `not`, `eq` and `ne`.
ARITHMETIC = {
    **_elementwise("add sub mul min max", "(x, y) -> number"),
    **_elementwise("floordiv mod shl shr", "(x, y) -> integer"),
    **_elementwise("and or xor", "(x, y) -> integer or bool"),
    **_elementwise("not", "(x) -> integer or bool"),
    **_elementwise("neg abs", "(x) -> number"),
    **_elementwise("eq ne lt le", "(x, y) -> bool"),
    **_elementwise("div", "(x, y) -> float, correctly rounded"),
    **_elementwise("fma", "(x, y, z) -> float, x * y + z rounded once"),
    **_elementwise("floor ceil rint sqrt", "(x) -> float, correctly rounded"),
    **_elementwise("fast_exp2 fast_log2 fast_rcp fast_rsqrt fast_tanh", "(x) -> float32, PTX's .approx, flushing"),
    **_elementwise("select", "(condition, x, y) -> like x"),
    **_elementwise("cast", "(x) -> any dtype, by the language's rules; to bool is x != 0"),
    **_elementwise("bitcast", "(x) -> a dtype of the same width"),
    **_elementwise("assume", "(x) {lo, hi, multiple} -> x, an integer of which this much is known"),
}

# The `expand_math` pass rewrites these into arithmetic.
MATH = _elementwise("exp exp2 log log2 log1p rsqrt sin cos tanh erf sigmoid", "(x) -> float32 or float64")
REMAINDER = _elementwise("fmod", "(x, y) -> float32 or float64: the exact remainder, with the sign of x")

TILES = {
    "const": OpInfo("() {value} -> a scalar, or a tile full of the value, which the dtype can hold"),
    "arange": OpInfo("() -> a 1-D integer tile counting from 0"),
    "broadcast": OpInfo("(x) -> a tile; x is a scalar, or has the same rank and extents equal or 1"),
    "reshape": OpInfo("(x) -> a tile or scalar with the same elements in row-major order"),
    "transpose": OpInfo("(x) {axes} -> a tile whose axis i is axis axes[i] of x"),
    "slice": OpInfo("(x) {start, step} -> a tile of the same rank; steps may be negative"),
    "concat": OpInfo("(*parts) {axis} -> a tile"),
    "pad": OpInfo("(x) -> a larger tile of the same rank, with zeros after x"),
    "reduce": OpInfo("(x) {op, axis} -> x with that axis of extent 1; op is add, min or max, on 32 or 64 bits"),
    "scan": OpInfo("(x) {axis} -> the running sums along that axis, on 32 or 64 bits"),
    "bincount": OpInfo("(x) -> a 1-D int32 tile: how many elements of the int32 tile x equal each position"),
    "dot": OpInfo("(a, b, acc) {precision?} -> acc + a @ b"),
}

# A view is a tensor with bounds 0 <= lo <= hi <= size on each axis. Coordinates count from the tensor's start, and an
# element is accessed only if lo <= coordinate < hi on every axis. `axes` names the tensor's axis for each axis of the
# tile; the tile is one element thick along the others, so a scalar has axes (). `fill` is a number.
MEMORY = {
    "arg": OpInfo("() {index, field, axis?, lo?, hi?, multiple?} -> a scalar: an argument's value, size or stride"),
    "pointer": OpInfo("() {index, name, align, group} -> pointer; arguments that may overlap share a group"),
    "num_sms": OpInfo("() -> int64"),
    "tensor": OpInfo("(pointer, offset, *sizes, *strides) -> tensor"),
    "im2col": OpInfo(
        "(tensor, *output sizes, pixels) {window, stride, padding, dilation} -> tensor [taps, pixels, channels]; "
        "one entry per spatial axis, padding as (before, after); the padding reads as `fill`"
    ),
    "view": OpInfo("(tensor, *lo, *hi) -> view"),
    "load": OpInfo("(view, *at) {axes, fill, evict?, l2_promotion?} -> tile or scalar", reads="global"),
    "store": OpInfo("(view, tile, *at) {axes, reduce?, evict?}", writes="global"),
    "gather": OpInfo("as load, 2-D, but at[axes[0]] is a 1-D tile with each row's coordinate", reads="global"),
    "scatter": OpInfo("as store, with rows as in gather", writes="global"),
    "take": OpInfo("(view, *at) {fill} -> tile; each coordinate is a scalar or has the tile's shape", reads="global"),
    "put": OpInfo("(view, tile, *at) {reduce?}, with coordinates as in take", writes="global"),
    "atomic": OpInfo(
        "(view, value, *at) {op, relaxed?} -> old values (0 outside the view), with coordinates as in take; "
        "op is a reduce op or exchange; unless relaxed it acquires and releases at GPU scope",
        reads="global",
        writes="global",
    ),
    "require": _pinned("(condition) {message}: the launcher refuses a call for which it is false"),
}

CONTROL = {
    "tiles": OpInfo("(*extents) {steps} block(*origins)"),
    "for": OpInfo("(start, stop, step, *initial) block(index, *carried) yields carried -> carried; step > 0"),
    "while": OpInfo("(condition, *initial) block(*carried) yields (condition, *carried) -> carried"),
    "if": OpInfo("(condition) block() block(), both yielding the results -> results"),
    "yield": OpInfo("(*values)"),
}

# Roles take consecutive warps in the order in which they appear, at the top level of the kernel. Code outside roles
# runs in every warp. Indices, slots, ranks, byte counts and TMA coordinates may have any integer type.
STRUCTURE = {
    "grid": _pinned("(x, y, z) {cluster, warps}: the launch shape; cluster is the number of blocks along x"),
    "role": OpInfo("() {name, warps, registers?, teams?} block(); each team has that many warps, and runs it alone"),
    "elected": OpInfo("() block(), run by one fixed thread of the role, or with {per_warp} of each warp"),
    "block_index": OpInfo("() {axis} -> int64"),
    "block_count": OpInfo("() {axis} -> int64"),
    "cluster_rank": OpInfo("() {size?, stride?} -> int64; with size, the digit rank // stride % size"),
    "warp_index": OpInfo("() -> int64, counted within the role"),
    "thread_index": OpInfo("() -> int64, counted within the role"),
    "resident_blocks": OpInfo("() -> int64: how many blocks of this kernel the GPU holds at once, in whole clusters"),
    "sync": _pinned("() {scope, relaxed?}: a barrier over the warp, role, block or cluster"),
    "turn_index": OpInfo("() -> int64: the number of this warpgroup within its role, over all teams"),
    "take_turn": _pinned("() {warpgroups}: waits until the warpgroup before this one passes the turn"),
    "pass_turn": _pinned("() {warpgroups}"),
    "fence_proxy": _pinned("() {space?}: orders ordinary and asynchronous accesses to shared, global or all memory"),
    "asm": _pinned("(*scalars) {text} -> scalars: inline PTX; $0, $1, ... are the results, then the operands"),
    "marker": _pinned("(number?) {text}: a comment for the simulator"),
    "variable": _pinned("(initial) -> variable: a mutable scalar of each thread, or a tile with a layout"),
    "get": _pinned("(variable) -> its value"),
    "set": _pinned("(variable, value)"),
}

# `shared`, `barrier` and `channel` are declarations: they stand at the top level, before the roles.
STORAGE = {
    "shared": _pinned("(channel?) {name, slots?} -> shared: the first slot; with a channel, one slot per stage"),
    "barrier": _pinned("() {name, count, slots?} -> barrier: the first slot, initialised before any role starts"),
    "slot": OpInfo("(shared or barrier, index) -> the same type"),
    "advance": OpInfo("(shared, bytes) -> shared of any type: part of a buffer, or another reading of it"),
    "shared_load": OpInfo("(shared) {start?, step?} -> tile, a static slice of the buffer", reads="shared"),
    "shared_store": OpInfo("(shared, tile) {start?}", writes="shared"),
    "shared_count": OpInfo("(shared, tile): adds 1 at each element that is a position in the buffer", writes="shared"),
    "barrier_arrive": _pinned("(barrier, rank?): one arrival per executing thread, in the block of that rank"),
    "barrier_expect": _pinned("(barrier, bytes, rank?) {arrive}: per executing thread"),
    "barrier_wait": _pinned("(barrier, parity) {cluster?}"),
}

# `by` says who signals: one elected "thread"; one thread of each "warp" after a warp barrier; one thread of each
# "warpgroup" (after a wgmma wait); all "threads"; all threads when their cp.async "copies" land; or a tcgen05
# "commit". Barrier counts follow from it and from the roles that signal.
CHANNELS = {
    "channel": _pinned(
        "() {name, stages, cluster?, peers?} -> channel; a release reaches every block of the cluster, or those whose "
        "ranks differ from ours in the bits of one of `peers`"
    ),
    "acquire": _pinned("(channel) -> int32: waits for the next free slot"),
    "channel_barrier": OpInfo("(channel, slot) -> barrier: the one that copies into this slot signal"),
    "publish": _pinned("(channel, slot, bytes?) {by}: the slot is full once that many TMA bytes have landed"),
    "wait": _pinned("(channel) {skip?} -> int32: waits for the next full slot, or only steps past it"),
    "release": _pinned("(channel, slot) {by}"),
}

# Each executing thread issues a copy. `mode` is "tile", "im2col" (coordinates (n, *spatial, c), then one filter
# offset per spatial axis), or "gather4" and "scatter4" (four rows, then the column).
COPIES = {
    "tensor_map": OpInfo(
        "(tensor) {box, swizzle, l2_promotion, element_strides?, fill_nan?, lower?, upper?} -> map; the last stride "
        "is 1; with lower and upper it is an im2col map, and box is (pixels, channels)"
    ),
    "tma_load": OpInfo(
        "(map, shared, barrier, mask, *coordinates) {mode, multicast?, cta_group?, evict?}; mask counts with multicast",
        reads="global",
        writes="shared",
        proxy="async",
    ),
    "tma_store": OpInfo(
        "(map, shared, *coordinates) {mode, reduce?, evict?}", reads="shared", writes="global", proxy="async"
    ),
    "tma_gather": OpInfo(
        "(map, shared, rows, column, barrier) {evict?}: gather4 of a whole tile, by the threads that hold the rows",
        reads="global",
        writes="shared",
        proxy="async",
    ),
    "tma_scatter": OpInfo(
        "(map, shared, rows, column) {reduce?, evict?}: likewise", reads="shared", writes="global", proxy="async"
    ),
    "tma_prefetch": _pinned("(map, *coordinates) {mode}"),
    "map_prefetch": _pinned("(map?): with no operand, every map of the kernel"),
    "copies_arrive": _pinned("(barrier) {counted}: arrives when this thread's cp.async copies have landed"),
    "bulk_commit": _pinned("()"),
    "bulk_wait": _pinned("() {pending, read}"),
    "thread_copy": OpInfo(
        "(view, shared, *at) {axes, fill, vector}: the role's threads fill a buffer as load or gather would; "
        "with vector, by cp.async",
        reads="global",
        writes="shared",
    ),
}

# Operands are (M, K) and (K, N); a shared operand's layout says which axis is contiguous.
TENSOR_CORES = {
    "wgmma": OpInfo(
        "(a, b, acc, accumulate?) {refresh?} -> acc + a @ b, in flight: one committed group; a is shared, or a tile "
        "that `refresh` copies first; each warpgroup of the role takes 64 rows in turn; acc counts as zero if "
        "accumulate is false",
        reads="shared",
        proxy="async",
        pinned=True,
    ),
    "wgmma_wait": _pinned("(*tiles in flight) {pending} -> the same tiles, usable"),
    "fma_dot": OpInfo("(a, b, acc) -> acc + a @ b, from shared memory, without tensor cores", reads="shared"),
}

# An address in tensor memory is an int32: lane << 16 | column. A tile of M x N there is M / 128 slabs side by side,
# each with row m in lane m and N columns; 16-bit elements are packed in pairs. The kernel's `cta_group` attribute
# holds for every tcgen05 instruction.
TENSOR_MEMORY = {
    "tmem": _pinned("(channel?) {name, columns} -> int32: a declaration; with a channel, that many columns per stage"),
    "tmem_load": OpInfo(
        "(address, written) {width, start?} -> tile: part of a tile `width` wide, or zeros if it was never written",
        reads="tmem",
    ),
    "tmem_store": OpInfo("(address, tile): waits for it", writes="tmem"),
    "tcgen05_mma": OpInfo(
        "(address, a, b, accumulate) {rows, a_dtype?}: per executing thread; a is shared, or an address in tensor "
        "memory; rows that are no multiple of 128 lie there in tiles of 64",
        reads="shared",
        writes="tmem",
        proxy="async",
    ),
    "tcgen05_ld": OpInfo(
        "(address) {shape, second_half?, threads} -> scalars: one instruction; narrow elements are packed", reads="tmem"
    ),
    "tcgen05_st": OpInfo("(address, *scalars) {shape, second_half?, threads}: likewise", writes="tmem"),
    "tcgen05_wait": _pinned("() {what}: for this warp's ld or st"),
    "tmem_release": _pinned("(): by one warp; frees the allocation early, and then `tmem_free` does nothing"),
    "tcgen05_commit": _pinned("(barrier, mask?): per executing thread"),
    "tcgen05_fence": _pinned("() {when}: before or after a thread sync"),
    "tmem_allocate": _pinned("() {columns}: by one warp"),
    "tmem_base": _pinned("() -> int32: the allocation's address"),
    "tmem_free": _pinned("(address) {columns}: by one warp"),
    "assemble": OpInfo("(*scalars) -> a tile whose type has a layout: each thread's registers, in the layout's order"),
    "disassemble": OpInfo("(tile) {digits} -> each thread's registers in that layout, as scalars"),
}

LOWERED = {
    "undefined": OpInfo("() -> a tile whose registers hold anything"),
    "remote": OpInfo("(barrier, rank) -> barrier: the same one in another block"),
    "partial_reduce": OpInfo("(x) {op, axis} -> x reduced within each warp: one element per warp along that axis"),
    "barrier_init": _pinned("(barrier) {count}"),
    "param": OpInfo("() {index} -> a value that the launcher passes"),
}

OPS = ARITHMETIC | MATH | TILES | MEMORY | CONTROL | STRUCTURE | STORAGE | CHANNELS | COPIES | TENSOR_CORES
OPS |= REMAINDER | TENSOR_MEMORY | LOWERED

COMPARISONS = ("eq", "ne", "lt", "le")
REDUCE_OPS = ("add", "min", "max", "inc", "dec", "and", "or", "xor")
EVICTIONS = ("first", "normal", "last")
L2_PROMOTIONS = (0, 64, 128, 256)
