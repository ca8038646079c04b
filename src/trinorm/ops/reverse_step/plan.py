"""One launch, in which a program has a sample to itself, so no sum depends on the order in which programs run."""

import torch

from trinorm.ops.reverse_step.reference import SQUARINGS, Options
from trinorm.ops.reverse_step.triton.step import reverse_step_kernel
from trinorm.runtime.plan.record import Plan, Tensors


def forward(plan: Plan, given: Tensors, results: Tensors, options: Options) -> None:
    plan.require(plan.backend == "triton", "it has portable kernels only")
    is_double = any(each is not None and each.dtype == torch.float64 for each in given.values())
    plan.require(not is_double, "the kernels take no float64")
    samples, atoms, _ = given["x"].shape
    plan.launch(
        reverse_step_kernel,
        (samples,),
        *map(plan.dense, given.values()),
        results["y"],
        atoms=atoms,
        ALIGNS=options.aligns and given["update"] is not None,
        SQUARINGS=SQUARINGS,
        BLOCK=1024,
        num_warps=8,
    )
