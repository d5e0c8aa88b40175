"""The model's constants, in bytes and in cycles of 1.755 GHz.

They are fitted to timings of products and convolutions on an H100. `tools/fit_model.py` takes such timings, and refits.
"""

from typing import NamedTuple


class Rates(NamedTuple):
    launch: float = 2680
    tensor_cores: float = 0.882  # their time over the nominal one, at the boost clock
    memory: float = 1770  # bytes a cycle, for the whole card
    overlap: float = 0.203  # the share of the shorter of the memory's and the SMs' time that the longer does not hide
    l2: float = 51.2  # bytes a cycle that one SM can ask for while all others do
    delivered: float = 228  # the same, for what reaches it, however few asked
    crowd: float = 36.7  # about this many blocks must want a line at once for their requests to merge in pairs
    neighbours: float = 0.104  # how far consecutive clusters merge theirs as the two SMs of a TPC do
    missing: float = 0.442  # what it adds that several ask for a line while it is on its way from memory
    half_load: float = 0.543  # the share of the L2's time that is left where each block has a TPC to itself
    multicast: float = 0.929  # the time of such a request, which merges with no other
    multicast_in_fours: float = 0.267
    straddling: float = 0.0171  # what it adds that a row lies across two cache lines
    off_sectors: float = 0.273  # and that it also starts inside a sector
    panel: float = 0.0265  # the share of a line's empty part that a short row costs
    crowding: float = 0.171  # as `overlap`, between the L2 and the SM's busiest unit
    thin_wave: float = 0.209  # the share of the time of its idle SMs that a last wave gets back, in clock and L2
    power: float = 0.00357  # under a lasting load the card is power-bound, so any traffic slows the clock
    rereading: float = 0.00574  # as does reading shared memory, by this share of its time
    im2col: float = 89  # bytes a cycle into one SM, in that mode
    first_stage: float = 62.7  # and as a ring starts to fill
    latency: float = 1380  # of a load under full traffic
    shallow: float = 0.145  # what a ring of two stages adds; deeper ones add less
    swapped: float = 0.0281  # what it adds to compute the transpose
    third: float = 0.0571  # and to have three warpgroups
    slabs: float = 0.0286  # or two instructions' rows in each
    trip: float = 2.42
    tile: float = 169  # draining and refilling the tensor cores
    cluster: float = 182
    cluster_trip: float = 9.4
    fours: float = 0.0111  # what it adds that four blocks wait for each other
    stored: float = 26.8  # bytes a cycle
    narrow: float = 0.393  # what it adds that a result leaves in narrow pieces
    transposed: float = 0.339  # or that it is transposed on its way
    epilogue: float = 0.695  # the share of its instructions that are left once products and sums are fused
    exposed_store: float = 0.0735  # the share, when another tile follows
    draining: float = 1.47  # the time of a store while all SMs store, over that
    backlog: float = 0.384  # as `overlap`, between that and the next tile's loops
    beside_one_dot: float = 0.407  # the share of a loop's arithmetic that its only dot does not hide
    joining: float = 1460  # the second launch of a split
    parts: float = 1710  # bytes a cycle, for the whole card, at which parts are written and read again

    # Such timings cannot tell the rest, so they are set by hand.
    shared: float = 128  # bytes a cycle, to the tensor cores
    turn: float = 8  # what ping-pong adds to a trip
    arriving: float = 256  # bytes a cycle into one SM, multicast included
    joined: float = 48  # bytes a cycle that one block reads
    by_threads: float = 16  # bytes a cycle into or out of one SM, without TMA
    shifts: float = 1.5  # what reading a skewed operand costs shared memory, over an aligned one
    lone_shifts: float = 3
    lanes: float = 100  # elements a cycle, for each instruction
    exposed_arithmetic: float = 0.3  # the share that a loop's several dots do not hide
    next_dot: float = 250  # what each further dot of a loop adds to a trip
    cluster_dot: float = 0.06  # the share by which that grows in a cluster
    sms_in_fours: float = 0.91  # clusters of four leave over some SMs of each group
    round_trip: float = 600  # of a load that a block waits for


RATES = Rates()
FITTED = Rates._fields[: Rates._fields.index("shared")]
