"""A forward pass for fp32 whose products are of scaled fp16 values: one part has TF32's bits, and two have fp32's.

A tile of keys has one scale for k and one for v. So this is for those that are maps of normalized rows, of like size.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.halves import add_keys_in_parts, count_parts, parts_of, product_of_parts, scale_of
from trinorm.blocks.triton.overlap import follow, overlapping
from trinorm.blocks.triton.softmax import new_softmax, to_logits
from trinorm.ops.attention.problem import Problem
from trinorm.ops.attention.triton.mean import averaged
from trinorm.ops.attention.triton.tiles import (
    SIZES,
    Config,
    at_least_one,
    channels_of,
    common_span,
    filling,
    gated,
    layout_settings,
    line_number,
    load_bias,
    load_tile,
    locate_line,
    masked,
    plane_of,
    row_number,
    settings,
    store_tile,
)
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable

# The keys that share a scale.
TILE = tl.constexpr(64)


@dataclass(frozen=True)
class Key:
    parts: int
    head_size: int  # padded


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    long, short = Config(128, 64, 8, 3), Config(64, 64, 4, 3)
    configs = [*((long, short) if key.parts == 2 else (short, long)), Config(64, 64, 4, 2), Config(64, 32, 4, 2)]

    def fits(config: Config) -> bool:
        step, held = config.keys * (key.parts * key.head_size + config.queries), config.queries * key.head_size
        return 4 * ((config.stages + facts.has_tensor_memory) * step + held) <= facts.shared_memory

    return list(filter(fits, configs)) or [Config(32, 16, 2, 1)]


TUNABLE = Tunable("attention.halves", Key, candidates)


def in_halves(plan: Plan, problem: Problem) -> tuple[Tensor, Tensor]:
    """k and v as `[2, batch, row, head, part, key, channel]`. Their units are `[line, tile, 2]`, by `locate_line`."""
    (batch, rows, heads, keys, head_size), parts = problem.k.shape, count_parts(problem.arithmetic, plan.facts)
    lines, tiles = batch * rows * heads, ceil_div(keys, TILE.value)
    halves = plan.new((2, batch, rows, heads, parts, tiles * TILE.value, head_size), torch.float16)
    units = plan.new((lines, tiles, 2), torch.float32)
    plan.launch(
        halve_kernel,
        (lines * tiles,),
        *(problem.k, problem.v, problem.keys.bias, *halves, units),
        rows=rows,
        heads=heads,
        keys=keys,
        padded_keys=problem.keys.bias.shape[2],
        D=head_size,
        PADDED_D=problem.padded_head_size,
        PARTS=parts,
        **layout_settings(k=problem.k, v=problem.v),
        **overlapping(plan.facts),
    )
    return halves, units


def attend_in_halves(plan: Plan, problem: Problem, out: Tensor, gate: Tensor | None) -> None:
    """The result is multiplied by the sigmoid of a `gate`, which has q's strides."""
    halves, units = in_halves(plan, problem)
    config = filling(plan, problem, configure(plan, TUNABLE, Key(halves.shape[4], problem.padded_head_size)))
    shared = settings(plan, problem, config, out=out) | {"PARTS": halves.shape[4]}
    del shared["k_strides"], shared["PRECISION"]
    plan.launch(
        halves_kernel,
        (len(units) * ceil_div(out.shape[3], config.queries),),
        *(problem.q, problem.v, *halves, units, problem.bias, problem.keys.bias, problem.keys.spans, out, gate),
        **shared,
        **overlapping(plan.facts),
    )


@triton.jit(do_not_specialize=["rows", "heads", "keys"])
def halve_kernel(
    K, V, KeyBias, KParts, VParts, Units, rows, heads, keys, padded_keys, k_strides, v_strides,
    D: tl.constexpr, PADDED_D: tl.constexpr, ALIGNMENT: tl.constexpr, PARTS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    follow(OVERLAPS)
    tiles, tile = tl.cdiv(keys, TILE), tl.program_id(0).to(tl.int64)
    line, start = locate_line(tl.program_id(0) // tiles, rows, heads), tl.program_id(0) % tiles * TILE
    key, channel = tl.arange(0, TILE)[:, None], tl.arange(0, PADDED_D)[None, :]
    is_kept = tl.load(KeyBias + row_number(line, rows) * padded_keys + start + key) != -float("inf")
    both = (
        load_tile(channels_of(K, k_strides, line, TILE, PADDED_D, ALIGNMENT), start, keys, D),
        load_tile(channels_of(V, v_strides, line, TILE, PADDED_D, ALIGNMENT), start, keys, D),
    )
    first = (line_number(line, rows, heads) * PARTS * tiles * TILE + start + key) * D + channel
    for side in tl.static_range(2):
        # Padding may hold anything, and must not set the scale.
        values = tl.where(is_kept, both[side], 0.0)
        factor, unit = scale_of(values, None)
        tl.store(Units + 2 * tile + side, unit)
        parts = parts_of(values * factor, PARTS)
        for part in tl.static_range(PARTS):
            tl.store((KParts, VParts)[side] + first + part * tiles * TILE * D, parts[part], channel < D)


@triton.jit(do_not_specialize=SIZES)
def halves_kernel(
    Q, V, KParts, VParts, Units, Bias, KeyBias, Spans, Out, Gate, rows, heads, queries, keys, padded_keys, scale,
    q_strides, v_strides, out_strides, bias_strides, bias_width,
    D: tl.constexpr, PADDED_D: tl.constexpr, ALIGNMENT: tl.constexpr, PARTS: tl.constexpr, OVERLAPS: tl.constexpr,
    BIAS_ALIGNMENT: tl.constexpr, BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr,
):  # fmt: skip
    follow(OVERLAPS)
    tiles = tl.cdiv(queries, BLOCK_QUERIES)
    index, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * BLOCK_QUERIES
    line, tile = locate_line(index, rows, heads), index.to(tl.int64) * tl.cdiv(keys, TILE)
    plain, end = common_span(Spans, (line,), rows)
    bias_plane = plane_of(Bias, bias_strides, line, queries, bias_width, BIAS_ALIGNMENT)
    KeyBias += row_number(line, rows) * padded_keys
    channel, pitch = tl.arange(0, PADDED_D)[None, :], tl.cdiv(keys, TILE) * TILE * D
    own = line_number(line, rows, heads) * PARTS * pitch + (tl.arange(0, BLOCK_KEYS)[:, None] * D + channel)

    q = load_tile(channels_of(Q, q_strides, line, BLOCK_QUERIES, PADDED_D, ALIGNMENT), first, queries, D)
    factor, q_units = scale_of(q, 1)
    held, q_units = parts_of(q * factor[:, None], PARTS), q_units * scale
    softmax = new_softmax(q)
    for start in range(0, at_least_one(end), BLOCK_KEYS):
        k, v, TileUnits = (), (), Units + 2 * (tile + start // TILE)
        for part in tl.static_range(PARTS):
            k = k + (tl.load(KParts + own + (start * D + part * pitch), channel < D, 0.0).T,)
            v = v + (tl.load(VParts + own + (start * D + part * pitch), channel < D, 0.0),)
        bias = load_bias(bias_plane, first, start, BLOCK_QUERIES, BLOCK_KEYS)
        logits = to_logits(product_of_parts(held, k), bias, (q_units * tl.load(TileUnits))[:, None])
        softmax = add_keys_in_parts(softmax, masked(logits, KeyBias, start, plain), v, tl.load(TileUnits + 1))

    values = channels_of(V, v_strides, line, BLOCK_KEYS, PADDED_D, ALIGNMENT)
    out = averaged(softmax[0], softmax[1], values, KeyBias, Spans, line, rows, keys, D)
    out = gated(out, Gate, q_strides, line, first, queries, D, ALIGNMENT)
    store_tile(channels_of(Out, out_strides, line, BLOCK_QUERIES, PADDED_D, ALIGNMENT), first, queries, out, D)
