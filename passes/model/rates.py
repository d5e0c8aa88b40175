"""The model's constants, in bytes and in cycles of 1.755 GHz.

They are fitted to timings of products and convolutions on an H100, but those of a meeting on an H200.
`tools/fit_model.py` takes such timings, and refits.
"""

from typing import NamedTuple


class Rates(NamedTuple):
    launch: float = 2700
    tensor_cores: float = 0.884  # their time over the nominal one, at the boost clock
    memory: float = 1780  # bytes a cycle, for the whole card
    overlap: float = 0.22  # the share of the shorter of the memory's and the SMs' time that the longer does not hide
    few_sms: float = 0.09  # how much slower the memory gets as the SMs that ask for it dwindle
    l2: float = 46.7  # bytes a cycle that one SM can ask for while all others do
    delivered: float = 316  # the same, for what reaches it, however few asked
    crowd: float = 46.6  # about this many blocks must want a line at once for their requests to merge in pairs
    missing: float = 0.313  # what it adds that several ask for a line while it is on its way from memory
    half_load: float = 0.58  # the share of the L2's time that is left where each block has a TPC to itself
    multicast: float = 0.956  # the time of such a request, which merges with no other
    multicast_in_fours: float = 0.418
    off_sectors: float = 0.3  # what it adds that rows start inside a sector
    crowding: float = 0.169  # as `overlap`, between the L2 and the SM's busiest unit
    thin_wave: float = 0.192  # the share of the time of its idle SMs that a last wave gets back, in clock and L2
    narrow_row: float = 1.67  # for each row of a box that is narrower than a line
    im2col: float = 79.8  # bytes a cycle into one SM, in that mode
    first_stage: float = 68.5  # and as a ring starts to fill
    latency: float = 1430  # of a load under full traffic
    shallow: float = 0.167  # what a ring of two stages adds; deeper ones add less
    swapped: float = 0.0235  # what it adds to compute the transpose
    third: float = 0.0593  # and to have three warpgroups
    slabs: float = 0.0306  # or two instructions' rows in each
    trip: float = 3.19
    tile: float = 160  # draining and refilling the tensor cores
    cluster: float = 221
    cluster_trip: float = 1.02
    fours: float = 0.0223  # what it adds that four blocks wait for each other
    stored: float = 27.2  # bytes a cycle
    exposed_store: float = 0.0968  # the share of that time, when another tile follows
    narrow: float = 0.455  # what it adds that a result leaves in narrow pieces
    transposed: float = 0.341  # or that it is transposed on its way
    epilogue: float = 0.765  # the share of an epilogue's instructions that are left once products and sums are fused
    draining: float = 1.37  # how much longer a store takes while all SMs store
    backlog: float = 0.416  # as `overlap`, between that and the next tile's loops
    beside_one_dot: float = 0.483  # the share of a loop's arithmetic that its only dot does not hide
    joining: float = 1440  # the second launch of a split
    parts: float = 1800  # bytes a cycle, for the whole card, at which parts are written and read again
    piece: float = 250  # what a stream adds to each tile
    cutting: float = 1440  # its second launch
    left: float = 27.2  # bytes a cycle at which it writes a part
    branch: float = 4  # what it adds to a trip that the launcher sets the height
    meeting: float = 1100  # what it takes for parts to meet in a cluster, beside their bytes
    between_sms: float = 12  # bytes a cycle that one block reads from the others
    band_store: float = 0.35  # the share of a store's usual time that a joined band takes

    # Such timings cannot tell the rest, so they are set by hand.
    shared: float = 128  # bytes a cycle, to the tensor cores
    turn: float = 8  # what ping-pong adds to a trip
    arriving: float = 256  # bytes a cycle into one SM, multicast included
    joined: float = 48  # bytes a cycle that one block reads
    by_threads: float = 16  # bytes a cycle into or out of one SM, without TMA
    shifts: float = 1.5  # what reading a skewed operand costs shared memory, over an aligned one
    lone_shifts: float = 3  # and how much longer a warpgroup takes over it alone
    lanes: float = 100  # elements a cycle, for each instruction
    exposed_arithmetic: float = 0.3  # the share that a loop's several dots do not hide
    next_dot: float = 250  # what each further dot of a loop adds to a trip
    chain: float = 900  # the least that a trip takes with arithmetic between its dots, however small they are
    cluster_dot: float = 0.06  # the share by which that grows in a cluster
    sms_in_fours: float = 0.91  # clusters of four leave over some SMs of each group
    sms_in_eights: float = 0.85  # and those of eight more
    round_trip: float = 600  # of a load that a block waits for


RATES = Rates()
FITTED = Rates._fields[: Rates._fields.index("shared")]
