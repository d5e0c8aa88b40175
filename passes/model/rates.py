"""The model's constants, in bytes and in cycles of 1.755 GHz.

`tools/fit_model.py` fitted them to timings of products on an H200. `memory` is that fit scaled to an H100's bandwidth.
`shared`, `exposed_store` and `power` are set so that the benchmarks get the tiles that were quickest on an H100.
"""

from typing import NamedTuple


class Rates(NamedTuple):
    launch: float = 2870
    memory: float = 1770  # bytes a cycle, for the whole card
    overlap: float = 0.322  # the share of the shorter of the memory's and the SMs' time that the longer does not hide
    l2: float = 44.8  # bytes a cycle that one SM can ask for while all others do
    merged: float = 0.648  # the share of requests that remains where neighbouring blocks ask for the same at once
    zeros: float = 41.1  # bytes a cycle past a tensor's end, which cost the L2 this on top
    crowding: float = 0.161  # as `overlap`, between the L2 and the SM's busiest unit
    thin_wave: float = 0.322  # the share of the time of its idle SMs that a last wave gets back, in clock and L2
    arriving: float = 131  # bytes a cycle into one SM, multicast included
    first_stage: float = 77.5  # the same, as a ring starts to fill
    latency: float = 1160  # of a load under full traffic
    shared: float = 128  # bytes a cycle, to the tensor cores
    shallow: float = 0.168  # what a ring of two stages adds; deeper ones add less
    swapped: float = 0.0412  # what it adds to compute the transpose
    third: float = 0.0166  # and to have three warpgroups
    trip: float = 3
    tile: float = 25.9  # draining and refilling the tensor cores
    cluster: float = 273
    cluster_trip: float = 24.6
    stored: float = 25.1  # bytes a cycle
    exposed_store: float = 0.1  # the share, when another tile follows
    turn: float = 5.09  # what ping-pong adds to a trip
    joining: float = 1240  # the second launch of a split
    parts: float = 1410  # bytes a cycle, for the whole card, at which parts are written and read again
    joined: float = 25.1  # bytes a cycle that one block reads

    # Short timings of products cannot tell the rest, so they are set by hand.
    tensor_cores: float = 0.89  # their time over the nominal one, at the boost clock
    power: float = 0.08  # under a lasting load the card is power-bound, so any traffic slows the clock
    straddling: float = 0.45  # what it adds that a row lies across two cache lines; a fit misses how steep that is
    by_threads: float = 16  # bytes a cycle into or out of one SM, without TMA
    lanes: float = 100  # elements a cycle, for each instruction
    exposed_arithmetic: float = 0.3  # the share that a loop's dots do not hide
    next_dot: float = 250  # what each further dot of a loop adds to a trip
    sms_in_fours: float = 0.91  # clusters of four leave over some SMs of each group
    round_trip: float = 600  # of a load that a block waits for


RATES = Rates()
FITTED = Rates._fields[: Rates._fields.index("tensor_cores")]
