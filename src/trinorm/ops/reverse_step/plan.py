"""One launch, in which a program has a sample to itself, so no sum depends on the order in which programs run."""

from trinorm.ops.portable import require_kernels
from trinorm.ops.reverse_step.reference import SQUARINGS, Options
from trinorm.ops.reverse_step.triton.step import reverse_step_kernel
from trinorm.runtime.plan.record import Plan, Tensors


def forward(plan: Plan, given: Tensors, results: Tensors, options: Options) -> None:
    require_kernels(plan, given)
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
