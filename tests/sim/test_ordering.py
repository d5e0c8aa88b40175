"""Each check has a program that passes it and a slightly different one that does not."""

import numpy as np
import pytest
from sim.snippets import LOAD, copy_in, copy_out, init, run, wait

from tmajit.ir.errors import DeadlockError, KernelFault, RaceError

SEEDS = range(4)
WRITE_MINE = "st.shared.u32 [%mine], %t;"
POINTER = ", .param .u64 source"
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"


def read_neighbour(distance):
    return f"xor.b32 %r0, %mine, {4 * distance}; ld.shared.u32 %r0, [%r0]; st.global.u32 [%slot], %r0;"


def needs(program, piece, error, message, instead="", args=(), **options):
    """`program` is clean on every seed, and is reported on every seed without `piece`. Returns its output."""
    assert piece in program
    for seed in SEEDS:
        out = run(program, *args, seed=seed, **options)
        with pytest.raises(error, match=message):
            run(program.replace(piece, instead), *args, seed=seed, **options)
    return out


@pytest.mark.parametrize(
    ("distance", "barrier", "message"),
    [
        (32, "bar.sync 0;", "put a barrier"),
        (32, "barrier.sync 3, 64;", "put a barrier"),
        (32, "bar.red.or.pred %p0, 0, %first;", "put a barrier"),
        (32, CLUSTER_SYNC, "put a barrier"),
        (1, "bar.warp.sync -1;", "lane . of warp"),
    ],
)
def test_barriers_order_shared_memory(distance, barrier, message):
    out = needs(WRITE_MINE + barrier + read_neighbour(distance), barrier, RaceError, message)
    assert out[:64].tolist() == [t ^ distance for t in range(64)]


def test_a_write_must_wait_for_every_reader():
    program = f"{WRITE_MINE} bar.sync 0; ld.shared.u32 %r0, [%s+4]; bar.sync 1; @%first st.shared.u32 [%s+4], 9;"
    needs(program, "bar.sync 1;", RaceError, "reads it", instead="bar.warp.sync -1;")


def test_bar_arrive_orders_one_way():
    program = "@%low st.shared.u32 [%mine], %t; @%low bar.arrive 1, 64; @%low ret; bar.sync 1, 64;" + read_neighbour(32)
    swapped = program.replace("@%low bar.arrive", "@!%low bar.arrive").replace("@%low ret; bar", "@%low bar")
    assert run(program)[32:64].tolist() == list(range(32))
    with pytest.raises(RaceError):
        run(swapped.replace(read_neighbour(32), "@%low ret;" + read_neighbour(32)))


def test_one_lanes_arrival_speaks_for_the_others_only_after_a_warp_barrier():
    program = f"""{init(1)} @!%low bra reader;
        {WRITE_MINE} bar.warp.sync -1; @%first mbarrier.arrive.shared::cta.b64 _, [%bar]; ret;
        reader: {wait()} {read_neighbour(32)}"""
    needs(program, "bar.warp.sync -1;", RaceError, "writes it")


def test_one_lanes_wait_speaks_for_the_others_only_after_a_warp_barrier():
    program = f"""{init(32)} @!%low bra reader;
        {WRITE_MINE} mbarrier.arrive.shared::cta.b64 _, [%bar]; ret;
        reader: setp.ne.u32 %p0, %t, 32; @%p0 bra rest; {wait()} rest: bar.warp.sync -1; {read_neighbour(32)}"""
    needs(program, "bar.warp.sync -1;", RaceError, "writes it")


def test_diverged_lanes_may_meet_at_different_warp_barriers():
    program = f"""{WRITE_MINE} and.b32 %r1, %t, 1; setp.eq.u32 %p0, %r1, 0; @%p0 bra even;
        bar.warp.sync -1; bra join; even: bar.warp.sync -1; join: {read_neighbour(1)}"""
    assert run(program)[:4].tolist() == [1, 0, 3, 2]


def test_neighbouring_bytes_do_not_conflict():
    program = "add.u32 %r0, %s, %t; st.shared.u8 [%r0], %t; bar.sync 0; ld.shared.v4.u32 {%r0, %r1, %r2, %r3}, [%s+32];"
    out = needs(program + "st.global.u32 [%slot], %r1;", "bar.sync 0;", RaceError, "race on bytes")
    assert out[0] == 0x27262524


def test_stores_of_one_value_are_not_a_race():
    assert needs("st.global.u32 [%out], 7;", "7", RaceError, r"element \[0\] of argument 0", instead="%warp")[0] == 7
    with pytest.raises(RaceError, match="one instruction stores different values"):
        run("st.global.u32 [%out], %t;", block=32)


def test_a_later_store_must_follow_both_stores_of_one_value():
    program = "st.shared.u32 [%s], 7; bar.sync 0; @%first st.shared.u32 [%s], 8;"
    needs(program, "bar.sync 0;", RaceError, "writes it", instead="bar.warp.sync -1;")


def test_unordered_brackets_allow_repeated_rows_within_an_iteration():
    program = "// tmajit.tile 0\n// tmajit.unordered begin\nst.global.u32 [%out], %t;\n// tmajit.unordered end\n"
    assert needs(program, "// tmajit.unordered begin", RaceError, "race on")[0] < 64
    needs(program, "tile 0", RaceError, "different iterations", instead="tile %warp")


@pytest.mark.parametrize(
    ("first", "second", "conflicts"),
    [
        ("ld.global.u32 %r0, [%slot];", "ld.global.u32 %r0, [%slot];", False),
        ("ld.global.u32 %r0, [%slot];", "st.global.u32 [%slot], 1;", True),
        ("ld.global.u32 %r0, [%slot];", "ld.global.u32 %r0, [%slot]; st.global.u32 [%slot], 1;", True),
        ("st.global.u32 [%slot], 1;", "st.global.u32 [%slot], 1;", True),
        ("st.global.u32 [%slot], 1;", "ld.global.u32 %r0, [%slot];", True),
        ("red.global.add.u32 [%slot], 1;", "red.global.add.u32 [%slot], 1;", False),
        ("red.global.add.u32 [%slot], 1;", "red.global.max.u32 [%slot], 1;", True),
        ("red.global.add.u32 [%slot], 1;", "ld.global.u32 %r0, [%slot];", True),
        ("atom.acq_rel.gpu.global.add.u32 %r0, [%slot], 1;", "atom.acq_rel.gpu.global.max.u32 %r0, [%slot], 1;", False),
    ],
)
def test_iterations_of_tiles_conflict_even_across_a_barrier(first, second, conflicts):
    program = f"// tmajit.tile 0\n{first} bar.sync 0;\n// tmajit.tile 1\n{second}"
    if conflicts:
        needs(program.replace("tile 1", "tile 00"), "tile 00", RaceError, "different iterations", instead="tile 1")
    else:
        assert run(program)[0] == ("add" in first) + ("add" in second)


# Each CTA writes its own words; the last to count itself in adds up everyone's.
LAST_ONE_SUMS = """{marker}
    mad.wide.u32 %d0, %cta, 256, %slot; st.global.u32 [%d0+512], %t; bar.sync 0;
    @%first {count}; @%first st.shared.u32 [%s], %r0; bar.sync 0;
    ld.shared.u32 %r0, [%s]; setp.ne.u32 %p0, %r0, 1; @%p0 ret;
    ld.global.u32 %r1, [%slot+512]; ld.global.u32 %r2, [%slot+768]; add.u32 %r1, %r1, %r2;
    st.global.u32 [%slot], %r1;"""


@pytest.mark.parametrize("marker", ["", "// tmajit.tile %cta"])
@pytest.mark.parametrize(
    ("count", "piece", "instead"),
    [
        ("atom.acq_rel.gpu.global.add.u32 %r0, [%out+256], 1", "acq_rel", "release"),
        ("atom.acq_rel.gpu.global.add.u32 %r0, [%out+256], 1", "acq_rel", "acquire"),
        ("atom.acq_rel.gpu.global.add.u32 %r0, [%out+256], 1", "gpu", "cta"),
        ("membar.gl; @%first atom.global.add.u32 %r0, [%out+256], 1; @%first fence.sc.gpu", "membar.gl", "membar.cta"),
        ("membar.gl; @%first atom.global.add.u32 %r0, [%out+256], 1; @%first fence.sc.gpu", "sc.gpu", "sc.cta"),
    ],
)
def test_atomics_order_ctas(marker, count, piece, instead):
    program = LAST_ONE_SUMS.format(marker=marker, count=count)
    assert needs(program, piece, RaceError, "atomics", instead, grid=2)[:64].tolist() == list(range(0, 128, 2))


@pytest.mark.parametrize("waiter", [0, 1])
def test_a_cta_may_spin_on_a_flag_that_another_sets(waiter):
    program = f"""setp.eq.u32 %p0, %cta, {waiter}; @%p0 bra spin;
        st.global.u32 [%out+4], 5; st.release.gpu.global.u32 [%out], 1; ret;
        spin: ld.acquire.gpu.global.u32 %r0, [%out]; setp.eq.u32 %p0, %r0, 0; @%p0 bra spin;
        ld.global.u32 %r0, [%out+4]; st.global.u32 [%out+8], %r0;"""
    assert needs(program, "ld.acquire", RaceError, "race on", "ld.relaxed", grid=2, block=1)[2] == 5


def test_lanes_of_one_warp_may_contend_for_a_lock():
    program = """spin: atom.acquire.gpu.global.cas.b32 %r0, [%out], 0, 1; setp.ne.u32 %p0, %r0, 0; @%p0 bra spin;
        ld.global.u32 %r1, [%out+4]; add.u32 %r1, %r1, 1; st.global.u32 [%out+4], %r1;
        atom.release.gpu.global.exch.b32 %r0, [%out], 0;"""
    assert needs(program, "atom.release", RaceError, "race on", "atom.relaxed", block=40)[1] == 40


def test_a_compare_and_swap_loop_may_start_with_an_ordinary_load():
    program = """ld.global.u32 %r0, [%out];
        retry: add.u32 %r1, %r0, 1; atom.global.cas.b32 %r2, [%out], %r0, %r1;
        setp.ne.u32 %p0, %r2, %r0; mov.b32 %r0, %r2; @%p0 bra retry;"""
    assert run(program, grid=3)[0] == 192


def test_a_tma_store_needs_a_proxy_fence_and_a_wait():
    program = f"{WRITE_MINE} fence.proxy.async.shared::cta; bar.sync 0; {copy_out(256)}"
    assert needs(program, "shared::cta; bar", RaceError, "proxy fence", "global; bar")[:64].tolist() == list(range(64))
    needs(program, "cp.async.bulk.wait_group.read 0;", RaceError, "can exit")


def test_only_the_issuing_lane_learns_from_a_bulk_wait():
    program = f"{WRITE_MINE} fence.proxy.async; bar.sync 0; {copy_out(128)} bar.warp.sync -1; {WRITE_MINE}"
    needs(program, "bar.warp.sync -1;", RaceError, "a TMA store", block=32)


def test_waiting_for_a_stores_reads_does_not_order_its_writes():
    program = f"{WRITE_MINE} fence.proxy.async; bar.sync 0; {copy_out(256)} bar.sync 0; ld.global.u32 %r0, [%slot];"
    needs(program.replace(".read", ""), "wait_group", RaceError, "a TMA store", "wait_group.read")


def test_refilling_after_ordinary_reads_needs_a_proxy_fence_only_when_strict():
    source = np.arange(64, dtype=np.uint32)
    program = f"""{copy_in("source", 256)} ld.shared.u32 %r0, [%mine]; fence.proxy.async; bar.sync 0;
        @%first mbarrier.arrive.expect_tx.shared::cta.b64 _, [%bar], 256;
        @%first cp.async.bulk.shared::cluster.global.{LOAD} [%s], [%d7], 256, [%bar]; {wait(1)}"""
    needs(program, "fence.proxy.async;", RaceError, "proxy fence", args=[source], parameters=POINTER)
    run(program.replace("fence.proxy.async;", ""), source, parameters=POINTER, strict=False)


def test_a_tma_load_of_what_threads_stored_needs_a_global_proxy_fence():
    program = f"st.global.u32 [%slot], %t; fence.proxy.async.global; {copy_in('out', 256)}"
    needs(program, "async.global;", RaceError, "proxy fence", "async.shared::cta;")


@pytest.mark.parametrize(
    "finish",
    [
        "cp.async.commit_group; cp.async.commit_group; cp.async.wait_group 1; bar.sync 0;",
        "cp.async.wait_all; bar.sync 0;",
        f"cp.async.mbarrier.arrive.noinc.shared.b64 [%bar]; {wait()}",
        f"cp.async.mbarrier.arrive.shared.b64 [%bar]; mbarrier.arrive.shared.b64 _, [%bar]; {wait()}",
    ],
)
def test_thread_copies_must_be_waited_for(finish):
    source = np.full(64, 0x04030201, np.uint32)
    program = f"""{init(64)} ld.param.u64 %d0, [source]; mad.wide.u32 %d0, %t, 4, %d0; rem.u32 %r1, %t, 5;
        cp.async.ca.shared.global [%mine], [%d0], 4, %r1; {finish} {read_neighbour(32)}"""
    out = needs(program, finish, RaceError, "asynchronous copy", "bar.sync 0;", [source], parameters=POINTER)
    assert out[32:37].tolist() == [0, 0x01, 0x0201, 0x030201, 0x04030201]


def test_reading_unwritten_shared_memory():
    needs(f"{WRITE_MINE} ld.shared.u32 %r0, [%mine];", WRITE_MINE, KernelFault, "read of unwritten memory: bytes")


def test_a_peer_must_have_started_and_not_yet_exited():
    program = f"""{CLUSTER_SYNC} xor.b32 %r1, %cta, 1; mapa.shared::cluster.u32 %r1, %mine, %r1;
        st.shared::cluster.u32 [%r1], %cta; barrier.cluster.arrive.release; barrier.cluster.wait.acquire;"""
    options = {"grid": 2, "cluster": 2}
    needs(program, CLUSTER_SYNC, (KernelFault, RaceError), "may not have started", **options)
    needs(program, "barrier.cluster.arrive.release; barrier.cluster.wait.acquire;", RaceError, "can exit", **options)
    reads = "ld.shared.u32 %r0, [%mine]; mad.wide.u32 %d0, %cta, 256, %slot; st.global.u32 [%d0], %r0;"
    assert needs(program + reads, ".release", RaceError, "race on", ".relaxed", **options)[[0, 64]].tolist() == [1, 0]


def test_copy_between_ctas():
    program = f"""@%first mbarrier.init.shared::cta.b64 [%bar], 1; st.shared.u32 [%mine], %cta; fence.proxy.async;
        {CLUSTER_SYNC} xor.b32 %r1, %cta, 1; mapa.shared::cluster.u32 %r2, %s, %r1;
        mapa.shared::cluster.u32 %r3, %bar, %r1;
        @%first mbarrier.arrive.expect_tx.shared::cta.b64 _, [%bar], 256;
        @%first cp.async.bulk.shared::cluster.shared::cta.{LOAD} [%r2+256], [%s], 256, [%r3]; {wait()}
        ld.shared.u32 %r0, [%mine+256]; mad.wide.u32 %d0, %cta, 256, %slot; st.global.u32 [%d0], %r0;
        barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;"""
    assert needs(program, wait(), RaceError, "copy between CTAs", grid=2, cluster=2)[[0, 64]].tolist() == [1, 0]


def test_mbarriers_are_initialised_before_use_and_idle_before_invalidation():
    program = f"""{init(64)} mbarrier.arrive.shared::cta.b64 _, [%bar]; {wait()} bar.sync 1;
        @%first mbarrier.inval.shared::cta.b64 [%bar];"""
    needs(program, "bar.sync 0;", (RaceError, KernelFault), "initialised")
    needs(program, "bar.sync 1;", (RaceError, KernelFault), "invalidated|not initialised")
    needs(program, "bar.sync 0;", KernelFault, "overwritten", "@%first st.shared.u8 [%bar+2], 0; bar.sync 0;")


def test_too_low_a_count_is_found_whatever_the_order():
    program = f"{init(2)} elect.sync _|%p0, -1; @%p0 mbarrier.arrive.shared::cta.b64 _, [%bar];"
    needs(program, "], 2;", RaceError, "either could be counted", "], 1;")


def test_a_failed_poll_lets_the_thread_go_on():
    program = f"""{init(64)} mbarrier.test_wait.parity.shared::cta.b64 %p0, [%bar], 0; selp.u32 %r0, 1, 2, %p0;
        mbarrier.arrive.shared::cta.b64 %d0, [%bar];
        poll: mbarrier.try_wait.shared::cta.b64 %p0, [%bar], %d0; @!%p0 bra poll; st.global.u32 [%slot], %r0;"""
    assert set(run(program)[:64]) == {2}


def test_warps_that_exit_leave_only_barriers_without_a_count():
    needs("@%low ret; bar.sync 0;", "sync 0", DeadlockError, "32 of its 64 threads are still due", "sync 0, 64")


def test_a_warp_collective_in_divergent_code():
    program = "@%first bra skip; shfl.sync.idx.b32 %r0, %t, 1, 31, 0xfffffffe; skip: bar.sync 0;"
    needs(program, "0xfffffffe", DeadlockError, "of the same warp", "-1", block=32)


def test_a_strong_store_may_be_the_first_access_to_shared_memory():
    body = "st.volatile.shared.u32 [%mine], %t; ld.volatile.shared.u32 %r0, [%mine]; st.global.u32 [%slot], %r0;"
    assert run(body)[:64].tolist() == list(range(64))


def test_a_shuffle_passes_on_what_a_lane_has_acquired_but_not_its_own_stores():
    shuffle = "shfl.sync.idx.b32 %r1, %t, 0, 31, -1; ld.shared.u32 %r0, [%s]; st.global.u32 [%slot], %r0;"
    acquired = f"""{init(1)} @%low bra reader; setp.eq.u32 %p0, %t, 32;
        @%p0 st.shared.u32 [%s], 5; @%p0 mbarrier.arrive.shared.b64 _, [%bar]; ret;
        reader: @!%first bra heard; {wait()} heard: {shuffle}"""
    assert (run(acquired, strict=False)[:32] == 5).all()
    with pytest.raises(RaceError):
        run(acquired)
    with pytest.raises(RaceError, match=r"bar\.warp\.sync"):
        run(f"@%first st.shared.u32 [%s], 5; {shuffle}", block=32, strict=False)


def test_a_wait_that_watches_the_time_is_still_a_deadlock():
    poll = "again: mov.u64 %d0, %globaltimer; mbarrier.try_wait.parity.shared.b64 %p0, [%bar], 0; @!%p0 bra again;"
    with pytest.raises(DeadlockError, match="1 of 1 arrivals are still due"):
        run(init(1) + poll)


def test_a_lane_that_lags_behind_its_warp_is_still_in_the_tile_before():
    program = """// tmajit.tile 0
        @%first st.global.u32 [%out], 1; @!%first bra next;
        wait: ld.acquire.gpu.global.u32 %r0, [%out+4]; setp.eq.u32 %p0, %r0, 0; @%p0 bra wait;
        st.global.u32 [%out], 2; ret;
        next:
        // tmajit.tile 1
        red.release.gpu.global.add.u32 [%out+4], 1;"""
    assert run(program, block=32)[0] == 2
