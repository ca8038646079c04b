"""The forward pass for rows that fit in registers, and the choice between it and the streamed one.

A program holds ROWS rows as CHUNKS tiles of BLOCK columns. CHUNKS need not be a power of two, so a width of 5120
wastes no lanes, and the tiles are added lane by lane before the one reduction across threads.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from trinorm.ops.norm.invariance import fixed_key, fixed_settings
from trinorm.ops.norm.key import WIDEST_RESIDENT, Key, key_of
from trinorm.ops.norm.layouts import kernel_layout
from trinorm.ops.norm.options import Options
from trinorm.ops.norm.triton.configs import (
    MOST_THREADS,
    REGISTERS,
    VECTOR,
    Config,
    ForwardPointers,
    can_shift,
    common_settings,
    group_count,
    is_in_words,
    launch,
    narrowed,
    streaming,
    threads_of_row,
    transposing,
    transposing_candidates,
    warps_of,
)
from trinorm.ops.norm.triton.streamed_forward import normalize_streamed
from trinorm.ops.norm.triton.tiles import (
    add_chunk,
    aligned,
    block_rows,
    chunk_columns,
    first_index,
    head_of,
    load_gate,
    load_sum,
    offsets,
    per_element,
    prefetch,
    refine,
    row_sum,
    scale_and_shift,
    store_statistics,
    store_tile,
    widen,
)
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import next_power_of_two
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    if key.channel_first != "neither":
        others = transposing_candidates(key, facts)
        others += [_prefetching(config, key, facts) for config in others]
    elif key.width <= WIDEST_RESIDENT:
        others = [_resident_forward(key, facts, held) for held in (8, 16, 24, 48)]
    else:
        others = [_streamed_forward(key, facts)] + [
            streaming(facts, block, threads, programs_per_sm=MOST_THREADS // threads)
            for block, threads in ((2048, 128), (4096, 256), (8192, 512), (16384, 512), (16384, 1024))
        ]
    return list(dict.fromkeys([_usual(key, facts), *others]))


def _usual(key: Key, facts: DeviceFacts) -> Config:
    # Channel-first rows are read well in runs of 64, and written well in runs of 128.
    if key.channel_first == "input":
        return transposing(key, facts, 8192)
    if key.channel_first == "output":
        return _prefetching(transposing(key, facts, 16384), key, facts)
    if key.width <= WIDEST_RESIDENT:
        # LayerNorm's two reductions across 16 warps cost up to six points on rows that 8 warps can hold.
        held = 32 if key.center and 256 * 24 < key.width <= 256 * 32 else 24
        return _resident_forward(key, facts, 16 if key.size == "small" else held)
    if key.width * key.itemsize <= 2 * REGISTERS and key.size == "large" and facts.capability and not key.residual:
        return Config(1, MOST_THREADS * VECTOR, warps_of(MOST_THREADS, facts), reread=True, prefetch=True)
    return _streamed_forward(key, facts)


def _prefetching(config: Config, key: Key, facts: DeviceFacts) -> Config:
    """With more than 64 KiB asked for on each multiprocessor, the rows leave L2 again before their turn."""
    ahead = 65536 // (config.rows * config.block * key.itemsize)
    suits = ahead and key.size == "large" and facts.capability and not config.streamed
    return replace(config, programs_per_sm=ahead, prefetch=True) if suits else config


def _streamed_forward(key: Key, facts: DeviceFacts) -> Config:
    if key.size == "small":
        return streaming(facts, 4096, 256, programs_per_sm=4)
    # One row a multiprocessor is few enough that the second pass finds it in L2.
    return streaming(facts, 16384 if key.residual or key.itemsize == 4 else 32768, MOST_THREADS)


def _resident_forward(key: Key, facts: DeviceFacts, held: int) -> Config:
    # Two programs of 512 threads fit a multiprocessor, and one loads while the other computes.
    row_threads = threads_of_row(key.width, held, 512 if key.width <= 512 * 32 else MOST_THREADS)
    block, threads = min(row_threads * VECTOR, next_power_of_two(key.width)), max(row_threads, 128)
    rows = threads // row_threads * (next_power_of_two(held // VECTOR) if key.width <= 256 else 1)
    return Config(rows, block, warps_of(threads, facts))


TUNABLE = Tunable("norm.forward", Key, candidates)
GATED = Tunable("norm.gated_forward", Key, candidates)


def normalize(plan: Plan, pointers: ForwardPointers, options: Options, is_invariant: bool) -> None:
    x, residual, gate, _, _, y, total, _ = pointers
    key = key_of(x, y, gate if options.gating else residual, options, is_backward=False)
    layouts = {
        name: kernel_layout(x if tensor is None else tensor, options.input_axis, options.dims)
        for name, tensor in (("x_layout", x), ("r_layout", residual), ("s_layout", total), ("g_layout", gate))
        if name != "g_layout" or options.gating
    }
    layouts["y_layout"] = kernel_layout(y, options.output_axis, options.dims)
    if is_invariant:
        key = fixed_key(key, x, options)
    config = _usual(key, plan.facts) if is_invariant else configure(plan, GATED if options.gating else TUNABLE, key)
    # A shift changes the order of a row's sums with its place in the batch.
    shifted = not is_invariant and can_shift((x, residual, gate, y, total), config, options)
    packs = x.itemsize == 2 and total is None and gate is None
    if config.reread and key.width > WIDEST_RESIDENT and not (packs and is_in_words((x,), layouts)):
        config = _streamed_forward(key, plan.facts)
    config = _fitted(config, key, layouts["x_layout"].width, shifted, plan.facts)
    settings = common_settings(layouts, config, options, group_count(x, options), shifted)
    settings |= fixed_settings(key, settings) if is_invariant else {}
    settings |= {"eps": options.eps, "REFINE": (options.sum_dtype or x.dtype) == torch.float32}
    settings |= {"PACKED": config.reread and packs, "ahead": plan.facts.sm_count * config.programs_per_sm}
    # Row-major, so that a row's sums stay within a warp.
    settings["x_like"] = (1, config.block) if settings["X_CHANNEL_FIRST"] else None
    settings["IS_NVIDIA"] = plan.facts.capability > 0
    settings["PREFETCH"] = next_power_of_two(settings["width"]) if config.prefetch and plan.facts.capability else 0
    if config.streamed:
        normalize_streamed(plan, pointers, config, settings)
    else:
        launch(plan, norm_forward, (settings["row_blocks"],), pointers, settings)


def _fitted(config: Config, key: Key, width: int, shifted: bool, facts: DeviceFacts) -> Config:
    """For the real width, which the key holds rounded up."""
    if shifted and key.width <= 1024 and not key.residual:
        # Two rows a thread share the work on the weight, and keep enough bytes in flight.
        return Config(4, 32 * VECTOR, warps_of(64, facts))
    if shifted:
        # The ends of a row cost each thread the same, however much else it holds.
        return _resident_forward(key, facts, 48)
    if 32 < width <= 96 and width != 64 and key.channel_first == "neither" and facts.is_gpu and not config.streamed:
        # Shorter runs split too many sectors, and longer ones leave too many lanes idle.
        return Config(32, 32, warps_of(128, facts))
    return narrowed(config, key, width, facts)


@triton.jit
def anew(x, IS_NVIDIA: tl.constexpr):
    """In fp32. A zero that the assembler cannot see keeps it from holding on to an earlier such copy."""
    if IS_NVIDIA:
        x = tl.inline_asm_elementwise("xor.b32 $0, $1, $2;", "=r,r,r,r", [x, tl.program_id(1)], x.dtype, True, 2)
    return widen(x)


@triton.jit
def norm_forward(
    X, R, G, W, B, Y, S, STATS,
    x_layout, x_like, r_layout, g_layout, y_layout, s_layout, row_count, groups, width, eps, weight_offset, ahead,
    CENTER: tl.constexpr, GATE: tl.constexpr, SILU: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, CHUNKS: tl.constexpr, SHIFTED: tl.constexpr,
    FULL: tl.constexpr, PACKED: tl.constexpr, PREFETCH: tl.constexpr, X_CHANNEL_FIRST: tl.constexpr,
    IS_NVIDIA: tl.constexpr, REFINE: tl.constexpr, SPREAD: tl.constexpr, ALIGN: tl.constexpr, LARGE: tl.constexpr,
):  # fmt: skip
    """A PACKED row stays in its 16 bits. To widen it only twice, its deviations are from the first chunk's mean.

    PREFETCH is how many columns a program asks L2 for, of the rows of the program that is so far `ahead`.
    """
    width = BLOCK * CHUNKS if FULL else aligned(width, ALIGN)
    rows = block_rows(tl.program_id(0), ROWS, SHIFTED, LARGE)
    in_rows = tl.full((1, 1), 1, tl.int1) if PACKED and ROWS == 1 else rows < row_count
    if SHIFTED:
        if W is not None:
            W += head_of(width)
        if B is not None:
            B += head_of(width)

    EVICT: tl.constexpr = "evict_first" if PACKED else None
    KEEP: tl.constexpr = "evict_last" if PACKED else None
    xs, gates, total, squares = (), (), 0.0, 0.0
    for chunk in tl.static_range(CHUNKS + SHIFTED):
        cols, in_width = chunk_columns(chunk, width, BLOCK, CHUNKS, SHIFTED, LARGE)
        x = load_sum(X, R, S, x_layout, r_layout, rows, cols, in_rows & in_width, ALIGN, EVICT, x_like)
        gate, _ = load_gate(G, g_layout, rows, cols, in_rows & in_width, SILU, ALIGN)
        if GATE == "first":
            x *= gate
        total = x if chunk == 0 else total if PACKED else add_chunk(total, x)
        if PACKED:
            x = tl.load(X + offsets(x_layout, rows, cols, ALIGN), in_rows & in_width, 0.0, eviction_policy=EVICT)
        xs, gates = xs + (x,), gates + (gate,)

    if S is not None:
        # In place, S is R: no thread may write it while another has yet to read it.
        tl.debug_barrier()
        for chunk in tl.static_range(CHUNKS + SHIFTED):
            cols, in_width = chunk_columns(chunk, width, BLOCK, CHUNKS, SHIFTED, LARGE)
            store_tile(S, s_layout, rows, cols, in_rows & in_width, xs[chunk], ALIGN)

    mean = tl.zeros((ROWS, 1), tl.float32)
    if CENTER:
        mean = per_element(row_sum(total), tl.minimum(width, BLOCK) if PACKED else width)
    for chunk in tl.static_range(CHUNKS + SHIFTED):
        deviation = widen(xs[chunk])
        if CENTER:
            cols, in_width = chunk_columns(chunk, width, BLOCK, CHUNKS, SHIFTED, LARGE)
            deviation = tl.where(in_width, deviation - mean, 0.0)
        total = add_chunk(total, deviation) if chunk else deviation
        squares = add_chunk(squares, deviation * deviation) if chunk else deviation * deviation

    if PREFETCH > 0:
        first = first_index(tl.program_id(0) + ahead, ROWS, LARGE)
        prefetch(X, x_layout, first, row_count, width, ROWS, PREFETCH, X_CHANNEL_FIRST)
    drift = tl.zeros((ROWS, 1), tl.float32)
    if CENTER and (REFINE or PACKED):
        drift, square = refine(total, squares, width)
    else:
        square = row_sum(squares)
    rstd = tl.rsqrt(square * (1 / width) + eps)

    for chunk in tl.static_range(CHUNKS + SHIFTED):
        cols, in_width = chunk_columns(chunk, width, BLOCK, CHUNKS, SHIFTED, LARGE)
        x_hat = (anew(xs[chunk], IS_NVIDIA) - (mean + drift) if PACKED else xs[chunk] - mean - drift) * rstd
        y = scale_and_shift(x_hat, W, B, rows, groups, cols, width, in_width, weight_offset, SPREAD, KEEP)
        if GATE == "last":
            y *= gates[chunk]
        store_tile(Y, y_layout, rows, cols, in_rows & in_width, y, ALIGN, EVICT)
    if STATS is not None:
        store_statistics(STATS, rows, row_count, in_rows, mean + drift, rstd, CENTER)
