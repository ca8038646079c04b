"""What lies between the halves of a conditioned layer: the gated residual sum of one, and the next one's norm."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.rows.operands import (
    Operand,
    by_whole_rows,
    depth_of,
    load_rows,
    load_vector,
    new_operand,
    own_rows,
    pointers,
    store_operand,
)
from trinorm.blocks.rows.rows import Rows
from trinorm.blocks.triton.norm import standardize
from trinorm.blocks.triton.tiles import store_channels


class Condition(NamedTuple):
    """A condition's projections for one half. They are `[row, channel]`, with the same strides in every half."""

    scale: Tensor
    scale_bias: Tensor | None
    shift: Tensor
    opening: Tensor
    opening_bias: Tensor | None
    run: int  # this many consecutive rows of them serve
    repeats: int  # this many runs of the layer's rows in turn


class Update(NamedTuple):
    """`target = x + mask * sigmoid(opening) * shares.sum(0)`."""

    shares: Tensor  # [share, row, channel]
    condition: Condition
    mask: Tensor | None  # [row]
    target: Tensor


def adaptive_norm(rows: Rows, x: Tensor, condition: Condition, eps: float, after: Update | None = None) -> Operand:
    """`sigmoid(scale) * LayerNorm(x) + shift`, for `x`, `[row, channel]`, `after` any update."""
    result = new_operand(rows, x.shape[-1])
    _launch(rows, x, after, condition, eps, result)
    return result


def add_update(rows: Rows, x: Tensor, update: Update) -> None:
    _launch(rows, x, update, update.condition, 0.0, None)


def _launch(rows: Rows, x: Tensor, update: Update | None, half: Condition, eps: float, result: Operand | None) -> None:
    dense, (programs, tiling) = rows.plan.dense, by_whole_rows(rows, x.shape[-1])
    adding: tuple[Tensor | None, ...] = (None,) * 5
    if update:
        shares, before, mask, target = update
        adding = (shares, before.opening, dense(before.opening_bias), dense(mask), target)
    adapting = (None,) * 5 if result is None else (half.scale, dense(half.scale_bias), half.shift, *pointers(result))
    rows.plan.launch(
        adaptive_norm_kernel,
        (programs,),
        *(x, *adding, *adapting),
        count=rows.count,
        shares=len(update.shares) if update else 0,
        run=half.run,
        repeats=half.repeats,
        eps=eps,
        STEP=half.scale.stride(0),
        X_STEP=x.stride(0),
        WIDTH=x.shape[-1],
        DEPTH=None if result is None else depth_of(result),
        PRECISION=rows.precision,
        **tiling,
    )


@triton.jit(do_not_specialize=["count", "shares", "run", "repeats"])
def adaptive_norm_kernel(
    X, Shares, Opening, OpeningBias, Mask, Y, Scale, ScaleBias, Shift, Parts, Units, count, shares, run, repeats, eps,
    STEP: tl.constexpr, X_STEP: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
    SPAN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, inside = own_rows(count, BLOCK)
    channel, shared = tl.arange(0, SPAN), row // run // repeats * run + row % run
    x = load_rows(X, row, inside, channel, X_STEP, WIDTH)
    if Shares is not None:
        opening = load_rows(Opening, shared, inside, channel, STEP, WIDTH)
        update = load_rows(Shares, row, inside, channel, WIDTH, WIDTH)
        for share in range(1, shares):
            update += load_rows(Shares, share * count + row, inside, channel, WIDTH, WIDTH)
        if Mask is not None:
            update *= tl.load(Mask + row, inside, 0).to(tl.float32)[:, None]
        x += tl.sigmoid(opening + load_vector(OpeningBias, channel, WIDTH)) * update
        store_channels(Y + row[:, None] * WIDTH, 1, inside, channel, x, WIDTH)
    if Parts is not None:
        scale = load_rows(Scale, shared, inside, channel, STEP, WIDTH) + load_vector(ScaleBias, channel, WIDTH)
        shift = load_rows(Shift, shared, inside, channel, STEP, WIDTH)
        # With eps = 0, the padding would become NaN.
        x_hat, _ = standardize(x, tl.where(inside, eps, 1.0), WIDTH)
        store_operand(Parts, Units, row, channel, tl.sigmoid(scale) * x_hat + shift, DEPTH, PRECISION)
