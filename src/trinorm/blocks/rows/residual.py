"""What lies between the halves of a layer: the gated residual sum of one, and the adaptive norm of the next."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.rows.norms import load_vector, standardize
from trinorm.blocks.rows.operands import Operand, by_rows, load_rows, new_operand, own_rows, store_operand
from trinorm.blocks.triton.tiles import store_channels
from trinorm.runtime.plan.record import Plan


class Conditioning(NamedTuple):
    """The six projections of the condition, and which of their rows a row of `x` has."""

    projections: Tensor  # [row, 6, channel]: each half's scale and shift, and then each half's opening
    run: int  # this many consecutive rows serve
    repeats: int  # this many runs of `x` in turn


class Update(NamedTuple):
    shares: Tensor  # [share, row, channel], to be added up
    opening_bias: Tensor | None
    mask: Tensor | None  # [row]
    target: Tensor  # for `x` plus the update


def add_and_adapt(
    plan: Plan,
    x: Tensor,
    conditioning: Conditioning,
    half: int,
    update: Update | None,
    scale_bias: Tensor | None,
    eps: float,
    arithmetic: str,
) -> Operand:
    """Add the update of the half before this one, and give this half's input. After the last, that has no rows."""
    rows, width = x.shape[:-1].numel(), x.shape[-1]
    operand = new_operand(plan, 1, rows, width, arithmetic) if half < 2 else (None, None)
    grid, settings = by_rows(plan, rows, width, arithmetic)
    plan.launch(
        residual_kernel,
        grid,
        *(x, conditioning.projections, *map(plan.dense, (*(update or [None] * 4), scale_bias)), *operand),
        shares=len(update.shares) if update else 0,
        run=conditioning.run,
        repeats=conditioning.repeats,
        eps=eps,
        HALF=half,
        **settings,
    )
    return operand


@triton.jit(do_not_specialize=["rows", "shares", "run", "repeats"])
def residual_kernel(
    X, Projections, Shares, OpeningBias, Mask, Y, ScaleBias, Parts, Units, rows, shares, run, repeats, eps,
    HALF: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr, HEIGHT: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    row, inside, channel = own_rows(rows, HEIGHT, BLOCK)
    own = 6 * (row // run // repeats * run + row % run)
    x = load_rows(X, row, inside, channel, WIDTH, WIDTH)
    if Shares is not None:
        opening = load_rows(Projections, own + 3 + HALF, inside, channel, WIDTH, WIDTH)
        update = load_rows(Shares, row, inside, channel, WIDTH, WIDTH)
        for share in range(1, shares):
            update += load_rows(Shares, share * rows + row, inside, channel, WIDTH, WIDTH)
        if Mask is not None:
            update *= tl.load(Mask + row, inside, 0).to(tl.float32)[:, None]
        x += tl.sigmoid(opening + load_vector(OpeningBias, channel, WIDTH)) * update
        store_channels(Y + row[:, None] * WIDTH, 1, inside, channel, x, WIDTH)
    if Parts is not None:
        scale = load_rows(Projections, own + 2 * HALF, inside, channel, WIDTH, WIDTH)
        shift = load_rows(Projections, own + 2 * HALF + 1, inside, channel, WIDTH, WIDTH)
        adapted = (
            tl.sigmoid(scale + load_vector(ScaleBias, channel, WIDTH)) * standardize(x, channel, eps, WIDTH) + shift
        )
        store_operand(Parts, Units, row, inside, channel, adapted, DEPTH, PRECISION)
