"""The single track's pair bias on Hopper, at the rate at which the pairs can be read.

For fp32 arithmetic both operands are split into bf16 parts: three hold all of fp32's bits, and two more than TF32's.
"""

import torch
from torch import Tensor

from trinorm.blocks.hopper.launching import pair_blocks
from trinorm.blocks.hopper.layouts import SWIZZLED, indices, new_buffers, product_layout, rows_layout, widen
from trinorm.blocks.hopper.linear import as_operand, new_sum
from trinorm.blocks.hopper.loader import open_loader
from trinorm.blocks.hopper.norm import center, normalized_block
from trinorm.blocks.hopper.ring import keep_barriers, new_barriers
from trinorm.blocks.hopper.scheduler import locate, wait_for_earlier_kernels
from trinorm.blocks.hopper.staging import publish
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.gluon import gl, gluon, warpgroup_mma, warpgroup_mma_wait
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div, round_up


def pair_bias(plan: Plan, z: Tensor, norm: Tensor, weight: Tensor, eps: float, arithmetic: str) -> Tensor:
    """`[batch, head, row, column]`, padded to a multiple of 16 columns. There are up to 16 heads."""
    (batch, rows, columns, width), parts = z.shape, {"ieee": 3, "tf32": 2}.get(arithmetic, 1)
    bias = plan.new((batch, len(weight), rows, round_up(columns, 16)), operand_dtype(arithmetic))
    tiles, programs = batch * rows * ceil_div(columns, 64), 4 if parts == 1 and z.dtype != torch.float32 else 3
    plan.launch(
        pair_bias_hopper_kernel,
        (min(tiles, programs * plan.facts.sm_count),),
        *(pair_blocks(z), norm, weight, bias),
        tiles=tiles,
        eps=eps,
        HEADS=len(weight),
        BLOCKS=width // 64,
        PARTS=parts,
        num_warps=4,
        maxnreg=512 // programs // 8 * 8,
        launch_pdl=True,
    )
    return bias


@gluon.jit
def split(values, dtype: gl.constexpr, PARTS: gl.constexpr):
    parts = (values.to(dtype),)
    for part in gl.static_range(1, PARTS):
        values -= widen(parts[part - 1])
        parts = parts + (values.to(dtype),)
    return parts


@gluon.jit(do_not_specialize=["tiles"])
def pair_bias_hopper_kernel(
    Z, Norm, Weight, Bias, tiles, eps, HEADS: gl.constexpr, BLOCKS: gl.constexpr, PARTS: gl.constexpr
):
    dtype: gl.constexpr = Bias.dtype.element_ty if PARTS == 1 else gl.bfloat16
    weights = gl.allocate_shared_memory(dtype, [BLOCKS * PARTS, 16, 64], SWIZZLED)
    buffers, ready = new_buffers(Z, BLOCKS), new_barriers()
    zs = open_loader(Z, buffers, ready, 0, BLOCKS)
    rows, columns, stride = Z.shape[1], Z.shape[2], gl.num_programs(0)
    tiles_per_row, padded = gl.cdiv(columns, 64), gl.cdiv(columns, 16).to(gl.int64) * 16
    wait_for_earlier_kernels()
    zs.request(locate(gl.program_id(0), rows, tiles_per_row), True)
    row = gl.arange(0, 16, layout=gl.SliceLayout(1, rows_layout(4)))[:, None]
    Weight += row * (64 * BLOCKS) + gl.arange(0, 64, layout=gl.SliceLayout(0, rows_layout(4)))[None, :]
    for block in gl.static_range(BLOCKS):
        of_weights = split(gl.load(Weight + 64 * block, row < HEADS, 0.0), dtype, PARTS)
        for part in gl.static_range(PARTS):
            weights.index(block * PARTS + part).store(of_weights[part])
    publish()

    for tile in range(gl.program_id(0), tiles, stride):
        zs.wait()
        zs = zs.next()
        centered, rstd = center(zs.read(), eps)
        publish()
        zs.request(locate(tile + stride, rows, tiles_per_row), tile + stride < tiles)
        bias = new_sum(64, 16)
        for block in gl.static_range(BLOCKS):
            parts = split(normalized_block(centered, rstd, Norm, block), dtype, PARTS)
            # The tensor cores truncate their sums, so each block has its own, which starts with its smallest terms.
            total = new_sum(64, 16)
            for order in gl.static_range(PARTS - 1, -1, -1):
                for part in gl.static_range(order + 1):
                    operand = as_operand(parts[part], dtype, product_layout(64, 16))
                    other = weights.index(block * PARTS + order - part).permute((1, 0))
                    total = warpgroup_mma(operand, other, total, is_async=True)
            bias += warpgroup_mma_wait(0, deps=[total])
        place = locate(tile, rows, tiles_per_row)
        column, head = (place[2] + indices(bias, 0))[:, None], indices(bias, 1)[None, :]
        offset = ((place[0] * HEADS + head).to(gl.int64) * rows + place[1]) * padded + column
        gl.store(Bias + offset, gl.where(column < columns, bias, 0.0), (column < padded) & (head < HEADS))
    keep_barriers(ready)
