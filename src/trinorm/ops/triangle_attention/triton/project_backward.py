"""From the maps' gradients through the norm to x."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import load_map, to_operand
from trinorm.blocks.triton.norm import affine, standardize, through_norm
from trinorm.blocks.triton.tiles import load_channels, locate, store_channels
from trinorm.ops.triangle_attention.packing import Packed
from trinorm.ops.triangle_attention.triton.tiles import (
    SIZES,
    Config,
    Key,
    fitting,
    pair_number,
    pairs_at,
    tiled,
)
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Plan
from trinorm.tuning.tunable import Tunable


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    configs = [Config(64, 64, 4, 3), Config(64, 64, 8, 3), Config(128, 64, 8, 3), Config(64, 32, 8, 3)]
    return fitting(configs, key, facts, tiles=0, maps=1)


TUNABLE = Tunable("triangle_attention.project_backward", Key, candidates)


def project_backward(
    plan: Plan, x: Tensor, d_maps: Tensor, packed: Packed, first: int, addend: Tensor | None, dx: Tensor,
    wants_z: bool, wants_norm: bool,
) -> tuple[Tensor | None, Tensor | None]:  # fmt: skip
    """`d_maps` is for the packed rows from `first` on, and `addend` may be `dx`. Returns z and the norm's shares."""
    grid, settings = tiled(plan, TUNABLE, x, packed)
    z = plan.new(x.shape, packed.maps.dtype) if wants_z else None
    shares = plan.new((grid[0], 2, packed.maps.shape[1]), torch.float32) if wants_norm else None
    pointers = x, d_maps, addend, packed.norm, packed.maps[first:], dx, z, shares
    strides = {"addend_strides": (dx if addend is None else addend).stride(), "dx_strides": dx.stride()}
    plan.launch(attention_project_backward_kernel, grid, *pointers, **strides, UNITS=d_maps.shape[3], **settings)
    return z, shares


@triton.jit(do_not_specialize=SIZES)
def attention_project_backward_kernel(
    X, DMaps, Addend, Norm, Maps, DX, Z, Shares, rows, columns, x_strides, addend_strides, dx_strides, eps,
    C: tl.constexpr, PADDED_C: tl.constexpr, UNITS: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr, BLOCK_UNITS: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = Maps.dtype.element_ty
    place, channel = locate(tl.program_id(0), rows, columns, BLOCK_PAIRS), tl.arange(0, PADDED_C)
    inside, pair = place[2] < columns, pair_number(place, rows, columns)
    dz = tl.zeros([BLOCK_PAIRS, PADDED_C], tl.float32)
    for start in range(0, UNITS, BLOCK_UNITS):
        unit = start + tl.arange(0, BLOCK_UNITS)
        d_maps = tl.load(DMaps + pair * UNITS + unit[None, :], inside[:, None] & (unit < UNITS)[None, :], 0.0)
        dz = tl.dot(to_operand(d_maps, dtype, PRECISION), load_map(Maps, unit, PADDED_C), dz, input_precision=PRECISION)

    x = load_channels(pairs_at(X, x_strides, place), x_strides[3], inside, channel, C)
    x_hat, rstd = standardize(x, tl.where(inside, eps, 1.0), C)
    if Z is not None:
        store_channels(Z + pair * C, 1, inside, channel, affine(x_hat, Norm, channel, PADDED_C), C)
    if Shares is not None:
        Shares += tl.program_id(0).to(tl.int64) * 2 * PADDED_C + channel
        tl.store(Shares, tl.sum(dz * x_hat, 0))
        tl.store(Shares + PADDED_C, tl.sum(dz, 0))
    dx = through_norm(dz, x_hat, rstd, Norm, C)
    if Addend is not None:
        dx += load_channels(pairs_at(Addend, addend_strides, place), addend_strides[3], inside, channel, C)
        tl.debug_barrier()  # no thread may overwrite a value that another has yet to read
    store_channels(pairs_at(DX, dx_strides, place), dx_strides[3], inside, channel, dx, C)
