"""Where the portable kernels find their tiles. A *line* is the batch, row and head of one attention."""

import math
from dataclasses import dataclass, replace
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import dot_precision
from trinorm.ops.attention.problem import MANY_ROWS, Key, Problem, has_aligned_rows
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div

# No kernel is specialized on these, so that a new length compiles nothing.
SIZES = ["rows", "heads", "queries", "keys", "bias_width"]


@dataclass(frozen=True)
class Config:
    queries: int
    keys: int
    warps: int
    stages: int


def fitting(
    configs: list[Config], key: Key, facts: DeviceFacts, *, query_tiles: int, key_tiles: int, rows: int = 1
) -> list[Config]:
    """Those that fit in shared memory, where each step loads this many tiles for each row and one of the bias."""
    width = key.head_size * operand_dtype(key.arithmetic).itemsize * rows

    def shared_memory(config: Config) -> int:
        bias = config.queries * config.keys * (4 if key.wide_bias else 2)
        step = (query_tiles * config.queries + key_tiles * config.keys) * width
        held = ((2 - query_tiles) * config.queries + (2 - key_tiles) * config.keys) * width
        # Three TF32 products keep a second part of each operand.
        return config.stages * (step + bias) + held + bias + (step + held) * (key.arithmetic == "ieee")

    small = [Config(32, 32, 4, 2), Config(16, 32, 2, 1), Config(16, 16, 2, 1)]
    large = [config for config in configs if not key.few_queries or config.queries <= 32]
    usable = [config for config in large if shared_memory(config) <= facts.shared_memory]
    return usable or [config for config in small if shared_memory(config) <= facts.shared_memory][:1]


def filling(plan: Plan, problem: Problem, config: Config) -> Config:
    """With half the queries in a program of eight warps, if such programs would leave much of the card idle."""
    programs = problem.q.shape[:3].numel() * ceil_div(problem.q.shape[3], config.queries)
    is_idle = config.warps == 8 and programs < plan.facts.sm_count * 3 // 4
    return replace(config, queries=config.queries // 2, warps=4) if is_idle else config


def most_rows(key: Key) -> int:
    """Those that one program takes together. L2 cannot deliver an fp32 bias as fast as one narrow head uses it."""
    return 2 if key.wide_bias and key.is_narrow and not key.few_queries else 1


def over_lines(plan: Plan, problem: Problem, config: Config, tiles: int) -> tuple[tuple[int], dict[str, int]]:
    """The grid of a kernel that has this many programs for each of `locate_lines`' groups, and its settings."""
    batch, rows, heads = problem.q.shape[:3]
    together = most_rows(problem.key) if rows >= MANY_ROWS else 1
    # Left alone, the assembler would take all the registers. With these, a multiprocessor holds three programs.
    is_capped = together > 1 and plan.facts.capability > 0 and config.queries * config.keys <= 1024 * config.warps
    cap = {"maxnreg": 168} if is_capped and config.warps == 4 else {}
    return (batch * ceil_div(rows, together) * heads * tiles,), {"ROWS": together, **cap}


def unspecialized(tensor: Tensor) -> tuple[int, ...]:
    """The strides, for `stride_of`. Triton would compile anew for each pattern of multiples of 16 in a tuple."""
    *leading, last = tensor.stride()
    return (*[2 * step + 3 if size > 1 else 3 for size, step in zip(tensor.shape, leading, strict=False)], last)


def layout_settings(**tensors: Tensor) -> dict[str, Any]:
    """NAME_strides for each, and what divides all those between positions."""
    leading = [step for t in tensors.values() for size, step in zip(t.shape[:4], t.stride(), strict=False) if size > 1]
    return {**{f"{name}_strides": unspecialized(t) for name, t in tensors.items()}, "ALIGNMENT": math.gcd(8, *leading)}


def settings(plan: Plan, problem: Problem, config: Config, **more: Tensor) -> dict[str, Any]:
    """What all kernels that compute logits take."""
    (_, rows, heads, queries, head_size), bias = problem.q.shape, problem.bias
    return {
        **dict(zip(SIZES, (rows, heads, queries, problem.k.shape[3], bias.shape[3]), strict=True)),
        **layout_settings(q=problem.q, k=problem.k, v=problem.v, **more),
        "bias_strides": unspecialized(bias),
        "BIAS_ALIGNMENT": 16 if has_aligned_rows(bias) else 1,
        "padded_keys": problem.keys.bias.shape[2],
        "scale": problem.scale,
        "D": head_size,
        "PADDED_D": problem.padded_head_size,
        "PRECISION": dot_precision(problem.arithmetic, plan.facts),
        "BLOCK_QUERIES": config.queries,
        "BLOCK_KEYS": config.keys,
        "num_warps": config.warps,
        "num_stages": config.stages,
    }


@triton.jit
def stride_of(strides, AXIS: tl.constexpr, ALIGNMENT: tl.constexpr):
    return (tl.cast(strides[AXIS], tl.int64) - 3) // (2 * ALIGNMENT) * ALIGNMENT


@triton.jit
def locate_line(index, rows, heads):
    """Rows come first, so that the programs which run together share a head's bias."""
    return (index // rows // heads).to(tl.int64), (index % rows).to(tl.int64), (index // rows % heads).to(tl.int64)


@triton.jit
def locate_lines(index, rows, heads, ROWS: tl.constexpr):
    """Those of a program that reads each tile of the bias once for several rows. The last row fills up a group."""
    batch, group, head = locate_line(index, tl.cdiv(rows, ROWS), heads)
    lines = ()
    for row in tl.static_range(ROWS):
        lines = lines + ((batch, tl.minimum(group * ROWS + row, rows - 1), head),)
    return lines


@triton.jit
def row_number(line, rows):
    return line[0] * rows + line[1]


@triton.jit
def span_of(Spans, line, rows):
    """The four numbers of `Keys.spans`."""
    Spans += 4 * row_number(line, rows)
    return tl.load(Spans), tl.load(Spans + 1), tl.load(Spans + 2), tl.load(Spans + 3)


@triton.jit
def common_span(Spans, lines, rows):
    """A run of keys that none of these lines masks, and the end of the keys that any keeps."""
    begin, stop, end, _ = span_of(Spans, lines[0], rows)
    for row in tl.static_range(1, len(lines)):
        other = span_of(Spans, lines[row], rows)
        begin, stop, end = tl.maximum(begin, other[0]), tl.minimum(stop, other[1]), tl.maximum(end, other[2])
    return (begin, stop), end


@triton.jit
def masked(logits, KeyBias, start, plain):
    if (start < plain[0]) | (start + logits.shape[1] > plain[1]):
        logits += tl.load(KeyBias + start + tl.arange(0, logits.shape[1]))[None, :]
    return logits


@triton.jit
def at_least_one(end):
    """For the end of a loop. If it might not run, Hopper's assembler would wait for each product in it singly."""
    return tl.maximum(end, 1)


@triton.jit
def line_number(line, rows, heads):
    return row_number(line, rows) * heads + line[2]


@triton.jit
def channels_of(Tensor, strides, line, BLOCK: tl.constexpr, PADDED_D: tl.constexpr, ALIGNMENT: tl.constexpr):
    """Pointers to the line's first tile, and the step from one position to the next."""
    start = line[0] * stride_of(strides, 0, ALIGNMENT) + line[1] * stride_of(strides, 1, ALIGNMENT)
    start, step = start + line[2] * stride_of(strides, 2, ALIGNMENT), stride_of(strides, 3, ALIGNMENT)
    channel = tl.arange(0, PADDED_D).to(tl.int64)
    return Tensor + start + (tl.arange(0, BLOCK)[:, None] * step + channel[None, :] * strides[4]), step


@triton.jit
def is_inside(tile, start, length, D: tl.constexpr):
    return (tl.arange(0, tile.shape[0]) < length - start)[:, None] & (tl.arange(0, tile.shape[1]) < D)[None, :]


@triton.jit
def load_tile(tiles, start, length, D: tl.constexpr):
    return tl.load(tiles[0] + start * tiles[1], is_inside(tiles[0], start, length, D), 0.0)


@triton.jit
def store_tile(tiles, start, length, values, D: tl.constexpr):
    tl.store(tiles[0] + start * tiles[1], values, is_inside(tiles[0], start, length, D))


@triton.jit
def gated(out, Gate, strides, line, start, length, D: tl.constexpr, ALIGNMENT: tl.constexpr):
    if Gate is not None:
        gates = load_tile(channels_of(Gate, strides, line, out.shape[0], out.shape[1], ALIGNMENT), start, length, D)
        out *= tl.sigmoid(gates.to(tl.float32))
    return out


@triton.jit
def plane_of(Bias, strides, line, height, width, ALIGNMENT: tl.constexpr):
    """The line's matrix of the bias, for `load_bias`."""
    Bias += line[0] * stride_of(strides, 0, ALIGNMENT) + line[2] * stride_of(strides, 1, ALIGNMENT)
    return Bias, stride_of(strides, 2, ALIGNMENT), tl.cast(strides[3], tl.int64), height, width // ALIGNMENT * ALIGNMENT


@triton.jit
def load_bias(plane, top, left, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    Bias, row_step, column_step, height, width = plane
    # Rows past the end repeat the last one. No result depends on them, and their masks would cost a tenth of the time.
    down, across = tl.minimum(top + tl.arange(0, HEIGHT), height - 1)[:, None], tl.arange(0, WIDTH)[None, :]
    return tl.load(Bias + (down * row_step + across * column_step) + left * column_step, across < width - left, 0.0)


@triton.jit
def load_vectors(Vectors, number, padded_queries, start, BLOCK: tl.constexpr):
    """The two vectors of `Upstream`."""
    Vectors += number * 2 * padded_queries + start + tl.arange(0, BLOCK)
    return tl.load(Vectors), tl.load(Vectors + padded_queries)
