"""The model's constants, in cycles of an SM and bytes. `tools/fit_model.py` fits them to timings on an H100."""

from typing import NamedTuple


class Rates(NamedTuple):
    launch: float = 3500
    memory: float = 1700  # bytes a cycle, for the whole card
    narrow_rows: float = 0.05  # what streaming rows of one cache line adds to the memory's time
    overlap: float = 0.15  # the share of the shorter of the memory's and the SMs' time that the longer does not hide
    l2: float = 43  # bytes a cycle that one SM can ask for while all others do
    merged: float = 0.5  # the share of requests that remains where neighbouring blocks ask for the same at once
    straddling: float = 0.75  # what it adds that a row lies across two cache lines
    least_row: float = 110  # bytes that a shorter row costs
    arriving: float = 52  # bytes a cycle into one SM, multicast included
    by_threads: float = 16  # the same, without TMA
    latency: float = 1200  # of a load under full traffic
    tensor_cores: float = 1  # their time, over the nominal one
    shared: float = 128  # bytes a cycle, to the tensor cores
    power: float = 0.04  # the card is power-bound, so traffic that is not the bottleneck still slows the clock
    shallow: float = 0.1  # what a ring of two stages adds; deeper ones add less
    swapped: float = 0.04  # what it adds to compute the transpose
    alone: float = 0.02  # and to have one warpgroup only
    lanes: float = 100  # elements a cycle, for each instruction
    exposed_arithmetic: float = 0.3  # the share that a loop's dots do not hide
    next_dot: float = 250  # what each further dot of a loop adds to a trip
    trip: float = 20
    tile: float = 300  # draining and refilling the tensor cores
    cluster: float = 150
    cluster_trip: float = 5
    sms_in_fours: float = 0.91  # clusters of four leave over some SMs of each group
    stored: float = 28  # bytes a cycle
    exposed_store: float = 0.3  # the share, when another tile follows
    turn: float = 10  # what ping-pong adds to a trip
    joining: float = 3000  # the second launch of a split
    parts: float = 2500  # bytes a cycle, for the whole card, at which parts are written and read again
    joined: float = 40  # bytes a cycle that one block reads
    round_trip: float = 600  # of a load that a block waits for


RATES = Rates()
