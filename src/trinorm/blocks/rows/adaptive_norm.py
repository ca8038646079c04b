"""What lies between the halves of a conditioned layer: the gated residual sum of one, and the next one's norm."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.rows.operands import (
    CHANNELS_MULTIPLE,
    Operand,
    by_whole_rows,
    load_rows,
    load_vector,
    new_operand,
    pointers,
    store_operand,
)
from trinorm.blocks.rows.rows import Rows
from trinorm.blocks.triton.norm import standardize
from trinorm.blocks.triton.overlap import follow, overlapping
from trinorm.blocks.triton.tiles import store_channels
from trinorm.runtime.sizes import ceil_div, round_up


class Condition(NamedTuple):
    """A condition's projections for one half. They are `[row, channel]`. All halves' have the same strides."""

    scale: Tensor
    scale_bias: Tensor | None
    shift: Tensor
    opening: Tensor
    opening_bias: Tensor | None
    run: int  # this many consecutive rows of them serve
    repeats: int  # this many runs of the layer's rows in turn


class Update(NamedTuple):
    """`target = x + mask * sigmoid(opening) * shares.sum(0)`. The target may be `x`."""

    shares: Tensor  # [share, row, channel]
    condition: Condition
    mask: Tensor | None  # [row]
    target: Tensor


def adaptive_norm(
    rows: Rows, x: Tensor, conditions: Sequence[Condition], eps: float, after: Update | None, *, chains: bool = False
) -> list[Operand]:
    """`sigmoid(scale) * LayerNorm(x) + shift` by one or two conditions, for `x`, `[row, channel]`, `after` any update.

    If it `chains`, the second norm reads the first one's result.
    """
    results = [new_operand(rows, x.shape[-1]) for _ in conditions]
    dense, like, tiling = (
        rows.plan.dense,
        after.condition if after else conditions[0],
        by_whole_rows(rows, x.shape[-1])[1],
    )
    adding: tuple[Tensor | None, ...] = (None,) * 5
    if after:
        adding = (after.shares, like.opening, dense(like.opening_bias), dense(after.mask), after.target)
    adapting: list[Tensor | None] = []
    for each, result in zip(conditions, results, strict=True):
        adapting += [each.scale, dense(each.scale_bias), each.shift, *pointers(result)]
    # Where programs are plenty, each takes several repeats, for which it reads its rows of the conditions once.
    programs = ceil_div(rows.count // like.repeats, tiling["BLOCK"])
    is_plenty = programs >= 6 * rows.plan.facts.sm_count or not rows.plan.facts.is_gpu
    together = max(count for count in range(1, 9) if like.repeats % count == 0) if is_plenty else 1
    rows.plan.launch(
        adaptive_norm_kernel,
        (programs * (like.repeats // together),),
        *(x, *adding, *adapting, *[None] * (10 - len(adapting))),
        count=rows.count,
        run=like.run,
        repeats=like.repeats,
        together=together,
        eps=eps,
        opening_step=like.opening.stride(0),
        step=like.scale.stride(0),
        SHARES=len(after.shares) if after else 0,
        CHAINS=chains,
        WIDTH=x.shape[-1],
        DEPTH=round_up(x.shape[-1], CHANNELS_MULTIPLE),
        PRECISION=rows.precision,
        **tiling,
        **overlapping(rows.plan.facts),
    )
    return results


@triton.jit
def adapted(x, inside, eps, scale, shift, WIDTH: tl.constexpr):
    # With eps = 0, the padding would become NaN.
    return scale * standardize(x, tl.where(inside, eps, 1.0), WIDTH)[0] + shift


@triton.jit
def load_gate(Logits, Bias, row, inside, channel, step, WIDTH: tl.constexpr):
    return tl.sigmoid(load_rows(Logits, row, inside, channel, step, WIDTH) + load_vector(Bias, channel, WIDTH))


@triton.jit(do_not_specialize=["count", "run", "repeats", "together"])
def adaptive_norm_kernel(
    X, Shares, Opening, OpeningBias, Mask, Y, Scale, ScaleBias, Shift, Parts, Units,
    KeyScale, KeyScaleBias, KeyShift, KeyParts, KeyUnits, count, run, repeats, together, eps, opening_step, step,
    SHARES: tl.constexpr, CHAINS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
    SPAN: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    turns, channel = repeats // together, tl.arange(0, SPAN)
    shared = tl.program_id(0) // turns * BLOCK + tl.arange(0, BLOCK)
    row = (shared // run * repeats + tl.program_id(0) % turns * together).to(tl.int64) * run + shared % run
    shared, inside = shared.to(tl.int64), shared < count // repeats
    # The kernel ahead makes the update, if there is one. Only otherwise can it be the one that makes the conditions.
    if Shares is None:
        follow(OVERLAPS)
    else:
        opening = load_gate(Opening, OpeningBias, shared, inside, channel, opening_step, WIDTH)
    if Parts is not None:
        scale = load_gate(Scale, ScaleBias, shared, inside, channel, step, WIDTH)
        shift = load_rows(Shift, shared, inside, channel, step, WIDTH)
    if KeyParts is not None:
        key_scale = load_gate(KeyScale, KeyScaleBias, shared, inside, channel, step, WIDTH)
        key_shift = load_rows(KeyShift, shared, inside, channel, step, WIDTH)
    if Shares is not None:
        follow(OVERLAPS)

    for _ in range(together):
        x = load_rows(X, row, inside, channel, WIDTH, WIDTH)
        if Shares is not None:
            update = load_rows(Shares, row, inside, channel, WIDTH, WIDTH)
            for share in tl.static_range(1, SHARES):
                update += load_rows(Shares, share * count + row, inside, channel, WIDTH, WIDTH)
            if Mask is not None:
                update *= tl.load(Mask + row, inside, 0).to(tl.float32)[:, None]
            x += opening * update
            tl.debug_barrier()  # Y may be X, and no thread may overwrite what another has yet to read
            store_channels(Y + row[:, None] * WIDTH, 1, inside, channel, x, WIDTH)
        if Parts is not None:
            z = adapted(x, inside, eps, scale, shift, WIDTH)
            store_operand(Parts, Units, row, channel, z, DEPTH, PRECISION, inside)
        if KeyParts is not None:
            keys = adapted(z if CHAINS else x, inside, eps, key_scale, key_shift, WIDTH)
            store_operand(KeyParts, KeyUnits, row, channel, keys, DEPTH, PRECISION, inside)
        row += run
