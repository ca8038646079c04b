"""The weights of the average, from their logits, and the way back. All are planes, `[H, 1, N, N]` with padding."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.rows.rows import Rows
from trinorm.blocks.triton.linear import to_operand

_LOWEST = tl.constexpr(-3.4028234663852886e38)
_COLUMNS = 256  # of a tile


def softmax(
    rows: Rows, logits: Tensor, mask: Tensor | None, penalty: float | None, result: Tensor, upstream: Tensor | None
) -> None:
    """The mask is `[1, N, N]`. Given the weights' `upstream` gradient, the result is the logits'."""
    assert rows.pair_sizes is not None
    length, padded = rows.pair_sizes.columns, logits.shape[-1]
    block_rows = 4 if rows.plan.facts.is_gpu else 16
    rows.plan.launch(
        average_weights_kernel,
        (len(logits) * padded // block_rows,),
        *(logits, mask, upstream, result),
        length=length,
        padded=padded,
        mask_row=0 if mask is None else mask.stride(1),
        mask_column=0 if mask is None else mask.stride(2),
        penalty=penalty,
        PRECISION=rows.precision,
        BLOCK_ROWS=block_rows,
        BLOCK=_COLUMNS,
    )


@triton.jit
def masked_logits(Logits, Mask, mask_strides, penalty, row, column, length):
    """And which of them have a gradient."""
    inside = (row < length) & (column < length)
    logits, is_live = tl.load(Logits + column, inside, 0.0), inside
    if Mask is not None:
        mask = tl.load(Mask + row * mask_strides[0] + column * mask_strides[1], inside, 1)
        if penalty is None:
            is_live &= mask != 0
            logits = tl.where(is_live, logits, _LOWEST)
        else:
            logits += (mask.to(tl.float32) - 1) * penalty
    return tl.where(column < length, logits, -float("inf")), is_live


@triton.jit(do_not_specialize=["length", "mask_row"])
def average_weights_kernel(
    Logits, Mask, Upstream, Result, length, padded, mask_row, mask_column, penalty,
    PRECISION: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    line = (tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    row, at, mask_strides = line % padded, line * padded, (mask_row, mask_column)
    top = tl.full([BLOCK_ROWS, 1], _LOWEST, tl.float32)
    total, weighted = tl.zeros_like(top), tl.zeros_like(top)
    for start in range(0, padded, BLOCK):
        column = (start + tl.arange(0, BLOCK)).to(tl.int64)[None, :]
        logits, _ = masked_logits(Logits + at, Mask, mask_strides, penalty, row, column, length)
        higher = tl.maximum(top, tl.max(logits, 1)[:, None])
        weights, shrink, top = tl.exp(logits - higher), tl.exp(top - higher), higher
        total = total * shrink + tl.sum(weights, 1)[:, None]
        if Upstream is not None:
            upstream = tl.load(Upstream + at + column, column < padded, 0.0)
            weighted = weighted * shrink + tl.sum(weights * upstream, 1)[:, None]
    for start in range(0, padded, BLOCK):
        column = (start + tl.arange(0, BLOCK)).to(tl.int64)[None, :]
        logits, is_live = masked_logits(Logits + at, Mask, mask_strides, penalty, row, column, length)
        result = tl.exp(logits - top) / total
        if Upstream is None:
            result = tl.where(row < length, result, 0.0)
        else:
            upstream = tl.load(Upstream + at + column, column < padded, 0.0)
            result = tl.where(is_live, result * (upstream - weighted / total), 0.0)
        tl.store(Result + at + column, to_operand(result, Result.dtype.element_ty, PRECISION), column < padded)
