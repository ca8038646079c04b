"""Matrix products: cuBLAS's, unless ours is faster or cuBLAS would not keep to the call's arithmetic."""

from torch import Tensor

from trinorm.blocks.triton import product as portable
from trinorm.runtime.arithmetic import cublas_keeps_to, tf32_is_allowed
from trinorm.runtime.plan.record import Plan


def multiply(plan: Plan, left: Tensor, right: Tensor, out: Tensor, arithmetic: str, scale: float = 1.0) -> None:
    """`out = scale * left @ right`, for three-dimensional tensors. Either factor may be a transposed view."""
    if plan.backend == "hopper" and out.dtype.itemsize == 2:
        from trinorm.blocks.hopper import product as hopper

        if hopper.suits(left, right, out):
            return hopper.multiply(plan, left, right, out, arithmetic, scale)
    if not (cublas_keeps_to(arithmetic) or is_process_tf32(plan, arithmetic)):
        return portable.multiply(plan, left, right, out, arithmetic, scale)
    return plan.call(lambda left, right, out: out.baddbmm_(left, right, beta=0, alpha=scale), left, right, out)


def is_process_tf32(plan: Plan, arithmetic: str) -> bool:
    """cuBLAS takes TF32 from the process's flags, which are part of a plan's key."""
    return arithmetic == "tf32" and tf32_is_allowed(plan.facts.device)
