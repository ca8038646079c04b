"""Matrix products: cuBLAS's, unless ours is faster or cuBLAS would not keep to the call's arithmetic."""

import math

import torch
from torch import Tensor

from trinorm.blocks.triton import product as portable
from trinorm.blocks.triton.sums import add_shares
from trinorm.runtime.arithmetic import cublas_keeps_to, tf32_is_allowed
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import next_power_of_two

# A share's rows, and the entries of a program's tile.
_LEAST_ROWS, _MOST_ROWS, _TILE = 256, 2048, 128 * 64
_HAS_OUT_DTYPE = torch.__version__ >= "2.8"


def multiply(plan: Plan, left: Tensor, right: Tensor, out: Tensor, arithmetic: str, scale: float = 1.0) -> None:
    """`out = scale * left @ right`, for three-dimensional tensors. Either factor may be a transposed view."""
    if plan.backend == "hopper" and out.dtype.itemsize == 2:
        from trinorm.blocks.hopper import product as hopper

        if hopper.suits(left, right, out):
            return hopper.multiply(plan, left, right, out, arithmetic, scale)
    if not (cublas_keeps_to(arithmetic) or _is_process_tf32(plan, arithmetic)):
        return portable.multiply(plan, left, right, out, arithmetic, scale)
    return plan.call(lambda left, right, out: out.baddbmm_(left, right, beta=0, alpha=scale), left, right, out)


def weight_gradient(plan: Plan, gradient: Tensor, inputs: Tensor, total: Tensor, arithmetic: str) -> None:
    """`total = gradient.T @ inputs`, a sum over many rows, in fp32 and in a fixed order."""
    if _is_process_tf32(plan, arithmetic):
        return plan.call(lambda left, right, out: torch.mm(left, right, out=out), gradient.T, inputs, total)
    if cublas_keeps_to(arithmetic) and plan.facts.capability and _HAS_OUT_DTYPE:
        return plan.call(
            lambda left, right, out: torch.mm(left, right, out_dtype=out.dtype, out=out), gradient.T, inputs, total
        )
    # The result has too few tiles to fill a card, so the rows are split into equal shares.
    to_fill_the_card = min(plan.facts.sm_count * _TILE // total.numel(), len(inputs) // _LEAST_ROWS)
    count = math.gcd(len(inputs), next_power_of_two(max(len(inputs) // _MOST_ROWS, to_fill_the_card)))
    shares = plan.new((count, *total.shape), torch.float32)
    gradient, inputs = gradient.unflatten(0, (count, -1)), inputs.unflatten(0, (count, -1))
    portable.multiply(plan, gradient.mT, inputs, shares, arithmetic, 1.0)
    return add_shares(plan, [(shares, total)])


def _is_process_tf32(plan: Plan, arithmetic: str) -> bool:
    """cuBLAS takes TF32 from the process's flags, which are part of a plan's key."""
    return arithmetic == "tf32" and tf32_is_allowed(plan.facts.device)
