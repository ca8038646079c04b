"""The compile test's searches for races find the ones that they were written for."""

import pytest
from support.barriers import exposed_barriers
from support.pipelines import overwritten_operands
from support.readers import overtaken_reads

PIPELINE = """
%a = ttg.local_alloc : () -> !ttg.memdesc<{buffers}x32x128xbf16, #shared, #smem, mutable>
%a0 = ttg.memdesc_index %a[%c0] : types
%t0 = ttg.async_copy_global_to_local %p0, %a0 : types
%t1 = ttg.async_copy_global_to_local %p1, %a0 : types
scf.for %turn = %c0 to %turns step %c1
  %left = ttg.memdesc_trans %a0 : types
  %sum = ttng.warp_group_dot %left, %right, %zero {{isAsync = true}} : types
  %done:3 = ttng.warp_group_dot_wait %sum, %left, %right {{pendings = {pending} : i32}} : types
  %t2 = ttg.async_copy_global_to_local %p2, %a0 : types
"""
BARRIERS = """
%full = ttg.local_alloc : () -> !ttg.memdesc<1xi64, #shared, #smem, mutable>
%empty = ttg.local_alloc : () -> !ttg.memdesc<4x1xi64, #shared, #smem, mutable>
%tile = ttg.local_alloc : () -> !ttg.memdesc<64x64xf32, #shared, #smem, mutable>
"""
NO_COUNTER = 7


@pytest.mark.parametrize(("buffers", "pending", "found"), [(2, 1, ["%a"]), (3, 1, []), (2, 0, [])])
def test_a_pipeline_with_a_buffer_too_few(buffers, pending, found):
    assert overwritten_operands(PIPELINE.format(buffers=buffers, pending=pending)) == found


@pytest.mark.parametrize(
    ("between", "awaited", "found"),
    [("NOP", 0, [("30", "0")]), ("NOP", 1 << 1, [("30", "0")]), ("NOP", 1 << 2, []), ("MEMBAR.ALL.CTA", 0, [])],
)
def test_a_release_before_a_load_has_finished(between, awaited, found):
    instructions = [
        ("LDSM.16.M88.4 R4, [R2]", 2, 0),
        (between, NO_COUNTER, awaited),
        ("BAR.SYNC.DEFER_BLOCKING 0x0, 0x80", NO_COUNTER, 0),
        ("@!P1 SYNCS.ARRIVE.TRANS64.A1T0 RZ, [UR7], RZ", NO_COUNTER, 0),
    ]
    code = "".join(
        f"/*{16 * index:04x}*/ {text} ; /* 0x0 */\n /* 0x{waits << 52 | counter << 46:016x} */\n"
        for index, (text, counter, waits) in enumerate(instructions)
    )
    assert overtaken_reads(code) == found


@pytest.mark.parametrize(
    ("ending", "found"),
    [
        ("", ["%empty", "%full"]),
        ("ttg.local_dealloc %full : type", ["%empty"]),
        ("ttg.local_dealloc %empty : type\n%x = ttg.local_alloc : type\nttg.local_dealloc %full : type", ["%empty"]),
        ("ttg.local_dealloc %empty : type\nttg.local_dealloc %full : type", []),
    ],
)
def test_a_barrier_whose_memory_may_be_given_away(ending, found):
    assert exposed_barriers(f"{BARRIERS}{ending}\ntt.return") == found
