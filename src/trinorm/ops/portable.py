"""What the operations without Hopper kernels ask of a call."""

import torch

from trinorm.runtime.plan.record import Plan, Tensors


def require_kernels(plan: Plan, given: Tensors, *, on_hopper: bool = False) -> None:
    """One that has many rows to `project` serves `on_hopper` too, with that step's kernel."""
    plan.require(plan.backend == "triton" or on_hopper, "it has portable kernels only")
    is_double = any(each is not None and each.dtype == torch.float64 for each in given.values())
    plan.require(not is_double, "the kernels take no float64")
