"""Turns a mask of any dtype and strides into a bias for each key, and finds the keys that need none, or no work."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.tiles import named_strides
from trinorm.ops.attention.problem import PADDING, Keys
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div, round_up


def read_mask(plan: Plan, mask: Tensor | None, shape: Sequence[int], *, is_additive: bool = False) -> Keys:
    """`shape` is that of the mask: `[batch, row, key]`. An additive one is added to the logits."""
    batch, rows, keys = shape
    bias = plan.new((batch, rows, round_up(keys, PADDING)), torch.float32)
    spans = plan.new((batch, rows, 4), torch.int32)
    lines = 2 if plan.facts.is_gpu else 64  # the interpreter pays for each program
    plan.launch(
        mask_kernel,
        (ceil_div(batch * rows, lines),),
        mask,
        bias,
        spans,
        lines=batch * rows,
        rows=rows,
        keys=keys,
        padded_keys=bias.shape[2],
        **named_strides("mask", mask),
        IS_ADDITIVE=is_additive,
        LINES=lines,
        BLOCK=512,
    )
    return Keys(bias, spans, not is_additive)


@triton.jit(do_not_specialize=["lines", "rows", "keys", "mask_batch", "mask_row", "mask_column"])
def mask_kernel(
    Mask, KeyBias, Spans, lines, rows, keys, padded_keys, mask_batch, mask_row, mask_column,
    IS_ADDITIVE: tl.constexpr, LINES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    line = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)
    begin, stop = tl.full([LINES], padded_keys, tl.int32), tl.full([LINES], padded_keys, tl.int32)
    end, count = tl.zeros([LINES], tl.int32), tl.zeros([LINES], tl.int32)
    for start in range(0, padded_keys, BLOCK):
        key = start + tl.arange(0, BLOCK)[None, :]
        inside = (line < lines)[:, None] & (key < keys)
        bias = tl.zeros([LINES, BLOCK], tl.float32)
        if Mask is not None:
            offset = (line // rows * mask_batch + line % rows * mask_row)[:, None] + key.to(tl.int64) * mask_column
            mask = tl.load(Mask + offset, inside, 0)
            bias = mask.to(tl.float32) if IS_ADDITIVE else tl.where(mask != 0, 0.0, -float("inf"))
        bias = tl.where(inside, bias, -float("inf"))
        tl.store(KeyBias + line[:, None] * padded_keys + key, bias, (line < lines)[:, None] & (key < padded_keys))
        begin = tl.minimum(begin, tl.min(tl.where(bias == 0, key, padded_keys), 1))
        stop = tl.minimum(stop, tl.min(tl.where((bias != 0) & (key > begin[:, None]), key, padded_keys), 1))
        end = tl.maximum(end, tl.max(tl.where(bias == -float("inf"), 0, key + 1), 1))
        count += tl.sum((bias != -float("inf")).to(tl.int32), 1)
    tl.store(Spans + 4 * line, begin, line < lines)
    tl.store(Spans + 4 * line + 1, stop, line < lines)
    tl.store(Spans + 4 * line + 2, end, line < lines)
    tl.store(Spans + 4 * line + 3, count, line < lines)
