"""The steps of the forward and backward passes."""

import torch
from torch import Tensor

from trinorm.blocks.product import multiply, weight_gradient
from trinorm.blocks.triton.sums import add_shares
from trinorm.ops.transition.packing import Packed, by_weight, new_shares, pack_weights
from trinorm.ops.transition.reference import Options
from trinorm.ops.transition.rows import Rows, as_rows
from trinorm.ops.transition.triton.down import project_down
from trinorm.ops.transition.triton.fused import fused_forward
from trinorm.ops.transition.triton.hidden import activate, activate_backward
from trinorm.ops.transition.triton.norm import norm_backward, normalize
from trinorm.runtime.plan.record import Plan, Tensors

# Of a row of operands. With more, the fused kernel's tiles get so small that it takes twice the time of separate ones.
_FUSED_BYTES = 512


def forward(plan: Plan, given: Tensors, results: Tensors, options: Options) -> None:
    rows = as_rows(plan, given, results["y"])
    plan.write_back(results["y"], rows.y)
    is_half = options.arithmetic in ("bfloat16", "float16")
    packed = pack_weights(plan, given, options, transpose_down=plan.backend == "hopper" and is_half)
    if plan.backend == "hopper":
        from trinorm.ops.transition.hopper.forward import hopper_forward

        hopper_forward(plan, rows, packed, options)
    elif packed.key(options).width * packed.maps.itemsize <= _FUSED_BYTES:
        fused_forward(plan, rows, packed, options)
    else:
        _wide_forward(plan, rows, packed, options)


def backward(plan: Plan, given: Tensors, gradients: Tensors, options: Options) -> None:
    x, dx = given["x"], gradients["x"]
    rows = as_rows(plan, given, given["grad_y"], plan.new(x.shape, x.dtype) if dx is None else dx)
    packed = pack_weights(plan, given, options, transpose_down=True)
    trains = any(gradient is not None for name, gradient in gradients.items() if name != "x")
    steps = _hopper_backward if plan.backend == "hopper" else _portable_backward
    for shares in steps(plan, rows, packed, options, trains):
        add_shares(plan, [(share, gradients[name]) for name, share in by_weight(shares).items()])


def _wide_forward(plan: Plan, rows: Rows, packed: Packed, options: Options) -> None:
    _, units, width = packed.maps.shape
    length, blocks = rows.blocks((width + units) * packed.maps.itemsize)
    z, hidden = (plan.new((length, columns), packed.maps.dtype) for columns in (width, units))
    for block in blocks:
        normalize(plan, block, packed, options, z)
        activate(plan, z, packed, options, hidden)
        project_down(plan, hidden, block, packed, options)


def _hopper_backward(plan: Plan, rows: Rows, packed: Packed, options: Options, trains: bool) -> list[Tensors]:
    """Each of the two kernels makes the hidden layer again, so that it never reaches memory."""
    from trinorm.ops.transition.hopper.input_gradient import input_gradient
    from trinorm.ops.transition.hopper.weight_gradients import weight_gradients

    z, upstream, vectors = input_gradient(plan, rows, packed, options, trains)
    return [vectors, weight_gradients(plan, z, upstream, packed, options)] if trains else []


def _portable_backward(plan: Plan, rows: Rows, packed: Packed, options: Options, trains: bool) -> list[Tensors]:
    """The hidden layer and its gradients pass through memory, a block of rows at a time."""
    maps = packed.maps.flatten(0, 1)
    widths = (maps.shape[1], maps.shape[1], *packed.down.shape, len(maps))
    length, blocks = rows.blocks(sum(widths) * maps.itemsize)
    z, dz, upstream, hidden, d_maps = (plan.new((length, width), maps.dtype) for width in widths)
    totals = new_shares(plan, packed, len(blocks), *Packed._fields)
    for index, block in enumerate(blocks):
        normalize(plan, block, packed, options, z, upstream)
        activate_backward(plan, z, upstream, packed, options, hidden if trains else None, d_maps)
        multiply(plan, d_maps[None], maps[None], dz[None], options.arithmetic)
        norm_shares = norm_backward(plan, dz, block, packed, options, trains)
        if trains:
            weight_gradient(plan, d_maps, z, totals["maps"][index].flatten(0, 1), options.arithmetic)
            weight_gradient(plan, upstream, hidden, totals["down"][index], options.arithmetic)
            for field, terms in (("norm", norm_shares), ("map_biases", d_maps), ("down_bias", upstream)):
                if field in totals:
                    plan.call(_sum_rows, terms.flatten(1), totals[field][index].flatten())
    return [totals] if trains else []


def _sum_rows(terms: Tensor, total: Tensor) -> None:
    torch.sum(terms, 0, dtype=torch.float32, out=total)
