"""The model's constants, in bytes and in cycles of 1.755 GHz.

They are fitted to timings of products and convolutions on an H100.
`tools/fit_model.py` takes such timings, and refits.
"""

from typing import NamedTuple


class Rates(NamedTuple):
    launch: float = 2400
    tensor_cores: float = 0.925  # their time over the nominal one, at the boost clock
    memory: float = 1930  # bytes a cycle, for the whole card
    overlap: float = 0.189  # the share of the shorter of the memory's and the SMs' time that the longer does not hide
    few_sms: float = 0.2  # how much slower the memory gets as the SMs that ask for it dwindle
    l2: float = 41.9  # bytes a cycle that one SM can ask for while all others do
    delivered: float = 334  # the same, for what reaches it, however few asked
    crowd: float = 35.9  # about this many blocks must want a line at once for their requests to merge in pairs
    missing: float = 0.363  # what it adds that several ask for a line while it is on its way from memory
    half_load: float = 0.568  # the share of the L2's time that is left where each block has a TPC to itself
    multicast: float = 0.974  # the time of such a request, which merges with no other
    multicast_in_fours: float = 0.378
    off_sectors: float = 0.306  # what it adds that rows start inside a sector
    crowding: float = 0.142  # as `overlap`, between the L2 and the SM's busiest unit
    thin_wave: float = 0.0902  # the share of the time of its idle SMs that a last wave gets back, in clock and L2
    narrow_row: float = 1.79  # for each row of a box that is narrower than a line
    im2col: float = 77.3  # bytes a cycle into one SM, in that mode
    first_stage: float = 67.2  # and as a ring starts to fill
    latency: float = 1650  # of a load under full traffic
    shallow: float = 0.114  # what a ring of two stages adds; deeper ones add less
    swapped: float = 0.0143  # what it adds to compute the transpose
    third: float = 0.0842  # and to have three warpgroups
    slabs: float = 0.0384  # or two instructions' rows in each
    trip: float = 3.19
    tile: float = 253  # draining and refilling the tensor cores
    cluster: float = 241
    cluster_trip: float = 0.976
    fours: float = 0.028  # what it adds that four blocks wait for each other
    stored: float = 18.7  # bytes a cycle
    exposed_store: float = 0.12  # the share of that time, when another tile follows
    narrow: float = 0.378  # what it adds that a result leaves in narrow pieces
    transposed: float = 0.234  # or that it is transposed on its way
    epilogue: float = 0.664  # the share of an epilogue's instructions that are left once products and sums are fused
    draining: float = 0.89  # how much longer a store takes while all SMs store
    backlog: float = 0.448  # as `overlap`, between that and the next tile's loops
    beside_one_dot: float = 0.658  # the share of a loop's arithmetic that its only dot does not hide
    joining: float = 1300  # the second launch of a split
    parts: float = 1610  # bytes a cycle, for the whole card, at which parts are written and read again
    piece: float = 408  # what a stream adds to each tile
    cutting: float = 1330  # its second launch
    left: float = 29.1  # bytes a cycle at which it writes a part
    branch: float = 250  # what it adds to a tile that the launcher sets its height
    meeting: float = 1630  # what it takes for parts to meet in a cluster, beside their bytes
    between_sms: float = 14.2  # bytes a cycle that one block reads from the others
    band_store: float = 0.476  # the share of a store's usual time that a joined band takes

    # Such timings cannot tell the rest, so they are set by hand.
    shared: float = 128  # bytes a cycle, to the tensor cores
    turn: float = 8  # what ping-pong adds to a trip
    arriving: float = 256  # bytes a cycle into one SM, multicast included
    joined: float = 48  # bytes a cycle that one block reads
    by_threads: float = 16  # bytes a cycle into or out of one SM, without TMA
    shifts: float = 1.5  # what reading a skewed operand costs shared memory, over an aligned one
    lone_shifts: float = 3  # and how much longer a warpgroup takes over it alone
    skewed_trip: float = 150  # what a trip with such an operand adds, so that deeper steps are quicker
    lanes: float = 100  # elements a cycle, for each instruction
    exposed_arithmetic: float = 0.3  # the share that a loop's several dots do not hide
    next_dot: float = 250  # what each further dot of a loop adds to a trip
    chain: float = 900  # the least that a trip takes with arithmetic between its dots, however small they are
    cluster_dot: float = 0.06  # the share by which that grows in a cluster
    sms_in_fours: float = 0.915  # clusters of four or eight leave over some SMs of each group, and use 120 of 132
    round_trip: float = 600  # of a load that a block waits for


RATES = Rates()
FITTED = Rates._fields[: Rates._fields.index("shared")]
